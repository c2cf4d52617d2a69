"""A commit as the base: a copy of it, and how a rank is moved from the working tree into that."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import pytest
from msgspec import Struct
from msgspec.structs import replace

from pytest_gpubench.base.loaded_modules import editable_packages
from pytest_gpubench.config.shared import GIVEN_VARIABLES
from pytest_gpubench.gate import git, variables
from pytest_gpubench.gate.provenance import Provenance, changed_files
from pytest_gpubench.gate.relocation import Relocation
from pytest_gpubench.launch.executor import Executor
from pytest_gpubench.protocol.messages import Origin
from pytest_gpubench.protocol.variables import Changes


class Checkout(Struct, tag=True, kw_only=True, dict=True):
    label: str
    commit: str
    tree: str
    folder: str
    """The copy of the commit. `tree` and `folder` are real paths, with links resolved."""
    changed: tuple[str, ...]
    """The working tree's files that are not as in the commit."""
    given_variables: list[tuple[bytes, bytes]]
    """The run's environment before any conftest was loaded."""

    def origin(self, own: Origin, config: pytest.Config) -> Origin:
        args = [self._argument(arg, config) for arg in own.args]
        if config.inipath and self._relocation.path(str(config.inipath)) == str(config.inipath):
            # From the copy, pytest cannot find a file above the repository.
            args[:0] = ["-c", str(config.inipath), f"--rootdir={self.folder}"]
        path = [self._entry(entry, own.folder) for entry in own.sys_path]
        # For the interpreters that a benchmark starts itself.
        inherited = [entry for entry in path if Path(entry).is_relative_to(self.folder)]
        links = self._link_editables()
        if links:
            path.append(links)
            inherited.append(links)
        given = os.getenv("PYTHONPATH", "").split(os.pathsep)
        inherited += [self._relocation.path(entry) for entry in given if entry]
        folder = self._relocation.path(own.folder)
        Path(folder).mkdir(parents=True, exist_ok=True)
        environ = {os.fsdecode(name): os.fsdecode(value) for name, value in self.given_variables}
        return Origin(
            args=args,
            sys_path=path,
            folder=folder,
            variables={
                **variables.at_start(environ, self._relocation),
                "PYTHONPATH": os.pathsep.join(dict.fromkeys(inherited)),
                "PWD": folder,
            },
            redirect=(self.tree, self.folder),
            is_base=True,
            watched=self.changed,
            switched_off=own.switched_off,
            settled=own.settled,
        )

    def after_collection(self, origin: Origin, set_by_base: Changes) -> Origin:
        """The origin for ranks, which inherit the variables that the base's collection has set."""
        changes = origin.variables | variables.of_project(set_by_base)
        # The run's fork server has imported torch under the working tree's variables.
        needs_own_server = variables.may_affect_imports(changes, self._relocation, self.changed)
        python = sys.executable if needs_own_server else None
        return replace(origin, variables=changes, python=python)

    def place_of(self, text: str, config: pytest.Config) -> str:
        """An argument as the base needs it. Only a path that would miss the copy is rewritten."""
        start = str(config.invocation_params.dir)
        path = os.path.normpath(Path(start, text))
        as_written = os.path.normpath(Path(self._relocation.path(start), text))
        moved = self._relocation.path(path)
        return moved if os.path.lexists(path) and moved != as_written else text

    def wrong_code(self, modules: Mapping[str, str], whole: bool) -> str | None:
        return self._provenance.problem(modules, whole)

    def differences(self, executor: Executor) -> list[str]:
        """There are no differences, since both sides have the run's own environment."""
        return []

    @cached_property
    def _relocation(self) -> Relocation:
        return Relocation(Path(self.tree), Path(self.folder))

    @cached_property
    def _provenance(self) -> Provenance:
        return Provenance(Path(self.tree), Path(self.folder))

    def _entry(self, entry: str, start: str) -> str:
        """An entry of `sys.path`, moved. setuptools' key for namespace packages is no path."""
        return (
            entry
            if entry.endswith("__path_hook__")
            else self._relocation.path(str(Path(start, entry)))
        )

    def _link_editables(self) -> str | None:
        """A folder that has the base's packages under the names that an install's finder gives."""
        links = Path(f"{self.folder}-editable")
        for name, place in editable_packages().items():
            moved = self._relocation.path(place)
            if moved != place and "." not in name:
                suffix = "" if Path(moved).is_dir() else ".py"
                links.mkdir(exist_ok=True)
                with suppress(FileExistsError):
                    (links / f"{name}{suffix}").symlink_to(f"{moved}{suffix}")
        return str(links) if links.is_dir() else None

    def _argument(self, arg: str, config: pytest.Config) -> str:
        option, equals, value = arg.partition("=") if arg.startswith("-") else ("", "", arg)
        path, colons, names = value.partition("::")
        placed = self.place_of(path, config) if path else path
        if placed == path:
            return self._relocation.text(arg)
        return f"{option}{equals}{placed}{colons}{names}"


def check_out(tree: Path, commit: str, folder: Path, label: str, config: pytest.Config) -> Checkout:
    """Copy the commit to `folder`. Paths in the copy's ini file are moved there too."""
    git.export(tree, commit, folder)
    changed, relocation = changed_files(tree, folder), Relocation(tree, folder)
    if config.inipath:
        ini_file = Path(relocation.path(str(config.inipath))).resolve()
        if ini_file.is_relative_to(folder) and ini_file.is_file():
            text = relocation.text(os.fsdecode(ini_file.read_bytes()))
            ini_file.write_bytes(os.fsencode(text))
    return Checkout(
        label=label,
        commit=commit,
        tree=str(tree),
        folder=str(folder),
        changed=changed,
        given_variables=list(config.stash.get(GIVEN_VARIABLES, os.environb).items()),
    )
