"""The run so far, in the process that reports."""

from __future__ import annotations

import msgspec
import pytest

from pytest_gpubench.errors import UserError
from pytest_gpubench.host import describe_host
from pytest_gpubench.options import Options
from pytest_gpubench.results.files import write_whole
from pytest_gpubench.results.record import CaseResult, Entry, Run
from pytest_gpubench.results.score import row_of
from pytest_gpubench.results.weights import matches


class Ledger:
    def __init__(self, config: pytest.Config, options: Options, started_at: str) -> None:
        self._options, self._started_at = options, started_at
        self._host = describe_host(config.rootpath)
        self._entries: dict[str, Entry] = {}

    def add(self, encoded: str) -> None:
        entry = msgspec.json.decode(encoded, type=Entry)
        self._entries[entry.case.id] = entry

    def failures_are_tolerated(self) -> bool:
        cases = self._cases()
        failed = sum(row_of(case).fail for case in cases if not case.expected_failure)
        total = sum(len(case.replicas) for case in cases)
        return 0 < 100 * failed <= self._options.max_failure_rate * total

    def run(self, exit_code: int | None) -> Run:
        # A case that was skipped before the template started knows no library's version.
        fullest = max(self._entries.values(), key=lambda entry: len(entry.hardware.libraries))
        cases = self._cases()
        return Run(
            started_at=self._started_at,
            exit_code=None if exit_code is None else int(exit_code),
            settings=fullest.settings,
            hardware=fullest.hardware,
            host=self._host,
            cases=cases,
            notes=tuple(
                f"--gpubench-weights: {pattern!r} matches no case of this run."
                for pattern, _ in self._options.weights
                if not any(matches(pattern, case.name) for case in cases)
            ),
        )

    def write(self, run: Run) -> None:
        if path := self._options.json:
            try:
                write_whole(path, msgspec.json.encode(run) + b"\n")
            except OSError as error:
                raise UserError(
                    f"--gpubench-json: cannot write {path}: {error.strerror}"
                ) from error

    def _cases(self) -> tuple[CaseResult, ...]:
        """In the order of collection, whichever worker finished first."""
        entries = sorted(self._entries.values(), key=lambda entry: entry.position)
        return tuple(entry.case for entry in entries)
