"""Stored runs as the baseline of a gate: which they are, and whether they may be compared."""

from __future__ import annotations

import glob
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from pytest_gpubench.errors import UserError
from pytest_gpubench.results import differences, store, verdict
from pytest_gpubench.results.record import (
    CaseResult,
    Comparison,
    Hardware,
    Host,
    Measurement,
    Run,
    Settings,
)

# These choose or weigh cases, or are refused.
_NOT_LISTED = ("size", "gpus", "replicas", "batch_sizes", "weights")


@dataclass(frozen=True)
class Present:
    """The run that is to be compared with a baseline."""

    hardware: Hardware
    settings: Settings
    host: Host
    replicas: Callable[[CaseResult], int]
    """How many it gives a case of the baseline; 0 if it does not run that case."""


def key_of(case_id: str) -> str:
    """A case's identity less its size, which may differ if that was asked for."""
    return case_id.rpartition("@")[0]


def files_named(name: str) -> list[Path]:
    """A file, the runs in a folder, or those that a pattern matches."""
    path = Path(name)
    if path.is_dir():
        found = store.newest_first(path)[::-1]
    elif path.exists() or not glob.has_magic(name):
        return [path]
    else:
        found = sorted(map(Path, glob.glob(name)))  # noqa: PTH207
    if not found:
        raise UserError(f"there is no run in {name}")
    return found


def latest(folder: Path, count: int, fits: Callable[[Run], bool]) -> list[Path]:
    """The newest runs that fit, oldest first.

    A run that failed its gate is passed over, or running the gate twice would clear a regression.
    """

    def is_usable(path: Path) -> bool:
        with suppress(UserError):
            run = store.read_run(path)
            failed = run.gate is not None and verdict.gate_fails(run.cases, run.gate)
            measured = any(map(verdict.measurement_of, run.cases))
            return run.complete and measured and not failed and fits(run)
        return False

    return list(islice(filter(is_usable, store.newest_first(folder)), count))[::-1]


def read_measured(path: Path) -> Run:
    run = store.read_run(path)
    if run.settings.smoke:
        raise UserError(f"{path} was run with --benchmark-disable, and measured nothing")
    return run


class Baseline:
    """One run or several. The latest that has a case says whether that case passed."""

    def __init__(self, paths: Sequence[Path]) -> None:
        runs = ((path, read_measured(path)) for path in dict.fromkeys(paths))
        self._runs = sorted(runs, key=lambda pair: pair[1].started_at)
        self.latest = self._runs[-1][1]
        self.cases: dict[str, CaseResult] = {}
        self._history: dict[str, list[CaseResult]] = {}
        for _, run in self._runs:
            for case in run.cases:
                self.cases[key_of(case.id)] = case
                self._history.setdefault(key_of(case.id), []).append(case)
        if not any(map(self.passed, self.cases)):
            raise UserError(f"no case passed in {self._runs[-1][0]}, so it cannot be a baseline")

    @property
    def label(self) -> str:
        path, git = self._runs[-1][0], self.latest.host.git
        commit = f", commit {git.commit[:12]}{' with changes' * git.dirty}" if git else ""
        newest = f"{path.name} ({self.latest.started_at}{commit})"
        return newest if len(self._runs) == 1 else f"{len(self._runs)} runs, the latest {newest}"

    def passed(self, key: str) -> bool:
        return key in self.cases and verdict.measurement_of(self.cases[key]) is not None

    def compare(
        self, case: CaseResult, measured: Sequence[Measurement], rules: verdict.Rules
    ) -> Comparison:
        """For a case that has passed now."""
        key = key_of(case.id)
        history = self._history.get(key, [])
        # A copy of a run, or one that resumed it, is no second measurement.
        runs = dict.fromkeys(verdict.measurements_of(c) for c in history if c.unit == case.unit)
        if self.passed(key) and (other := verdict.of_other_unit(self.cases[key], case)):
            return other
        if not any(runs):
            reason = f"it ended in {history[-1].outcome} in the baseline" if history else None
            return Comparison(verdict="new", reason=reason)
        return verdict.of_runs([run for run in runs if run], measured, rules.of(case))

    def mismatches(self, now: Present) -> Iterator[tuple[Path, str]]:
        return ((path, found) for path, run in self._runs for found in mismatches(run, now))

    def differences(self, hardware: Hardware, settings: Settings, host: Host) -> list[str]:
        """What may explain a change."""

        def listed(settings: Settings, host: Host) -> dict[str, object]:
            values = differences.settings(settings, host)
            return {name: value for name, value in values.items() if name not in _NOT_LISTED}

        found = []
        for _, run in reversed(self._runs):
            found += differences.of_software((run.hardware, run.host), (hardware, host))
            found += differences.changes(listed(run.settings, run.host), listed(settings, host))
        return list(dict.fromkeys(found))


def mismatches(run: Run, now: Present) -> list[str]:
    """What forbids a comparison."""
    before = {**differences.machine(run.hardware, run.host), "size": run.settings.size}
    after = {**differences.machine(now.hardware, now.host), "size": now.settings.size}
    counts = ((len(case.replicas), now.replicas(case)) for case in run.cases if case.replicas)
    replicas = (f"replicas {old} -> {new}" for old, new in counts if new not in (0, old))
    return [*differences.changes(before, after), *dict.fromkeys(replicas)]


def allowed(found: Iterator[tuple[Path, str]], allow: bool, flag: str) -> list[str]:
    """The mismatches, if they were asked for."""
    pairs = list(found)
    if pairs and not allow:
        path = pairs[0][0]
        listed = "; ".join(dict.fromkeys(text for other, text in pairs if other == path))
        raise UserError(
            f"{path} cannot be compared with this run: {listed}. "
            f"Measure a baseline like this run, or add {flag}"
        )
    return list(dict.fromkeys(text for _, text in pairs))
