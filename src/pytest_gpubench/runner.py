"""Runs a collected case in its ranks, in place of the test function."""

from __future__ import annotations

import getpass
import os
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import pytest
from msgspec.structs import replace

from pytest_gpubench import outcome
from pytest_gpubench.cases import Case, case_of
from pytest_gpubench.devices import leases
from pytest_gpubench.errors import UserError
from pytest_gpubench.launch.conclusion import Conclusion
from pytest_gpubench.launch.launcher import Launcher
from pytest_gpubench.launch.template import Template, TemplateLost
from pytest_gpubench.live import Live
from pytest_gpubench.plan import Plan, identity_of, name_of
from pytest_gpubench.report.junit import properties_of
from pytest_gpubench.results.record import CaseResult, Entry
from pytest_gpubench.results.sources import fingerprints
from pytest_gpubench.session import run_id

_CONCLUSION = pytest.StashKey[Conclusion]()
_PLUGIN_TIMEOUT_S = pytest.StashKey[float]()


class Runner:
    def __init__(self, config: pytest.Config, plan: Plan) -> None:
        self.positions: dict[str, int] = {}
        """Each item's place in the collection, by node id."""
        self.kept: dict[str, CaseResult] = {}
        """By id, the cases that passed in the run that this one resumes."""
        self._config, self._plan = config, plan
        self._hardware = plan.hardware
        self._template: Template | None = None

    def start(self) -> Template:
        """The template, started if need be. Raises UserError if torch cannot use the devices."""
        if self._template and self._template.is_alive():
            return self._template
        self.pytest_sessionfinish()
        plan = self._plan
        try:
            self._template = new_template(self._config, plan)
            libraries = self._template.warm_up()
        except (TemplateLost, OSError) as error:
            raise UserError(f"cannot start ranks: {' '.join(str(error).split())}") from error
        notes = (*plan.hardware.notes, *self._template.notes)
        self._hardware = replace(plan.hardware, libraries=libraries, notes=notes)
        return self._template

    def pytest_sessionfinish(self) -> None:
        if self._template:
            self._template.close()
            self._template = None

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        """Keep pytest-timeout's time here: a wait for a device is then not held against a case."""
        if case_of(item) is None:
            return None
        item.stash[_PLUGIN_TIMEOUT_S] = settings.timeout
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if isinstance(item, pytest.Function) and case_of(item):
            # Its fixtures are set up in its ranks.
            item.fixturenames = []
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        if (case := case_of(pyfuncitem)) is None:
            return None
        if kept := self.kept.get(identity_of(pyfuncitem, self._plan.sweep.size)):
            conclusion = Conclusion(
                "ok",
                list(kept.replicas),
                duration_s=kept.duration_s,
                notes=list(kept.notes),
                sources=set(kept.sources),
            )
        else:
            try:
                conclusion = self._run(pyfuncitem, case)
            except (UserError, TemplateLost, OSError) as error:
                conclusion = Conclusion("error", message=f"{name_of(pyfuncitem)} failed: {error}")
        pyfuncitem.stash[_CONCLUSION] = conclusion
        outcome.act_out(pyfuncitem, conclusion)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        case = case_of(item)
        if case is None or not isinstance(item, pytest.Function) or report.when == "teardown":
            return report
        if self._config.getoption("setuponly", False):
            return report
        if conclusion := item.stash.get(_CONCLUSION, None):
            del item.stash[_CONCLUSION]
            outcome.amend(report, item, conclusion)
        files = [str(item.path), *(conclusion.sources if conclusion else ())]
        sources = fingerprints(files, self._config.rootpath, used_since=report.start)
        blank = self._plan.blank_result(item, case, sources)
        replicas = self._plan.replicas_of(case)
        if report.when == "setup" and report.passed:
            # Recorded only if nothing more is heard of the case.
            message = f"{blank.name} crashed: its xdist worker died"
            result = outcome.failed_outside_ranks(blank, replicas, "crashed", message)
        else:
            result = outcome.result_of(blank, replicas, report, conclusion)
            # The JUnit writer reads these from the teardown report, which is made from the item.
            item.user_properties[:] = [
                *(pair for pair in item.user_properties if not pair[0].startswith("gpubench.")),
                *properties_of(result, self._hardware),
            ]
            report.user_properties = list(item.user_properties)
        position = self.positions.get(item.nodeid, 0)
        entry = Entry(position, result, self._hardware, self._plan.settings)
        vars(report)["gpubench"] = msgspec.json.encode(entry).decode()
        return report

    def _run(self, item: pytest.Function, case: Case) -> Conclusion:
        template = self.start()
        template.preload(case.marker.requires)
        timeout_s = case.marker.timeout_s or self._plan.options.timeout
        timeout_s = min(timeout_s, item.stash.get(_PLUGIN_TIMEOUT_S, timeout_s))
        name, count = name_of(item), case.gpus * self._plan.replicas_of(case)
        devices = {device.uuid: device for device in self._hardware.devices}
        ticket = leases.Ticket(_user(), os.getpid(), run_id(self._config)[:8], name, tuple(devices))
        with (
            Live(self._config, ticket, case.marker.unit, devices) as live,
            leases.lease(self._lease_folder(template), ticket, count, live.waiting) as uuids,
        ):
            try:
                launcher = Launcher(item, case, self._plan, template)
                return launcher.run([devices[uuid] for uuid in uuids], timeout_s, live)
            finally:
                if template.broken:
                    # Its ranks must be gone before their devices are given up.
                    self.pytest_sessionfinish()

    def _lease_folder(self, template: Template) -> Path:
        """GPUs belong to the machine. CPU devices belong to the run, with all of its workers."""
        if self._plan.backend.name != "cpu":
            return leases.machine_folder()
        if not hasattr(self._config, "workerinput"):
            return template.scratch / "leases"
        if base := self._config.getoption("basetemp", None):
            return Path(base).parent / "gpubench-leases"
        return leases.machine_folder() / run_id(self._config)[:8]


def new_template(config: pytest.Config, plan: Plan) -> Template:
    plugins = (getattr(p, "__name__", "") for p, _ in config.pluginmanager.list_plugin_distinfo())
    devices, folder = plan.hardware.devices, config.invocation_params.dir
    return Template(plan.backend, devices, plan.threads, folder, run_id(config), plugins)


def _user() -> str:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return f"uid {os.getuid()}"
