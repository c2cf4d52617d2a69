"""Makes a rank's pytest the parent's, less everything that selects, distributes or reports.

A rank parses the parent's own command line, so it has the same rootdir, ini file, conftests and
project options. The options of pytest and of installed plugins are then set to their defaults,
whether they came from the command line, `addopts` or `PYTEST_ADDOPTS`. Once the session has
started, and so no plugin can switch itself on any more, the plugins' options get their values back
for the fixtures that read them.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Generator
from typing import Any

import pytest

from pytest_gpubench import internals
from pytest_gpubench.launch.messages import Assignment

# pytest's own options that change what a test does, or how its failure reads.
_INHERITED = {
    "assertmode", "confcutdir", "disable_plugin_autoload", "file_or_dir", "fulltrace",
    "importmode", "inifilename", "log_date_format", "log_format", "log_level", "logger_disable",
    "noconftest", "override_ini", "plugins", "pythonwarnings", "rootdir", "runxfail", "showlocals",
    "tbstyle", "verbose",
}  # fmt: skip
# These write to the cache or the base folder whether or not an option asks them to.
_UNWANTED_PLUGINS = ("lfplugin", "nfplugin", "stepwiseplugin")
# Preloaded plugins cannot have their assertions rewritten, which must not become an error.
_QUIET = "ignore::pytest.PytestAssertRewriteWarning"

# Once in the template, and not again in every rank.
for _module in internals.builtin_plugins():
    importlib.import_module(_module)


def command_line(assignment: Assignment) -> list[str]:
    args = assignment.args
    end = args.index("--") if "--" in args else len(args)
    return [*args[:end], "-W", _QUIET, *args[end:]]


class RankConfig:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._stdout = sys.stdout
        self._builtin: set[str] = set()
        self._defaults: dict[str, Any] = {}
        self._withheld: dict[str, Any] = {}

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        # This plugin is registered after pytest's own and before any other.
        self._builtin = set(internals.option_defaults(parser))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config, parser: pytest.Parser
    ) -> Generator[None, None, None]:
        self._defaults = internals.option_defaults(parser)
        self._reset(early_config.known_args_namespace)
        # Until the session starts, output is a repeat of the parent's. The terminal reporter
        # keeps writing to whatever it finds here.
        sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_cmdline_parse(self) -> Generator[None, pytest.Config, pytest.Config]:
        config = yield
        given = vars(config.option)
        self._withheld = {
            name: given[name] for name in self._defaults.keys() - self._builtin if name in given
        }
        self._reset(config.option)
        config.args = [os.path.relpath(self._assignment.file)]
        return config

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        plugins = session.config.pluginmanager
        for name in _UNWANTED_PLUGINS:
            if plugins.has_plugin(name):
                plugins.unregister(name=name)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self._reset(session.config.option)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        sys.stdout = self._stdout
        vars(session.config.option).update(self._withheld)

    def _reset(self, namespace: argparse.Namespace) -> None:
        vars(namespace).update(
            {name: value for name, value in self._defaults.items() if name not in _INHERITED},
            basetemp=self._assignment.base_temp,
            capture="no",
            log_file=os.devnull,
            no_header=True,
            no_summary=True,
        )
