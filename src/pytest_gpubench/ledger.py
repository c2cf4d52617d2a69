"""The run so far, in the process that reports. Each case is stored as it ends."""

from __future__ import annotations

from pathlib import Path

import msgspec
from msgspec.structs import replace

from pytest_gpubench.errors import UserError
from pytest_gpubench.host import describe_host
from pytest_gpubench.options import Options
from pytest_gpubench.results import store
from pytest_gpubench.results.files import write_whole
from pytest_gpubench.results.record import CaseResult, Entry, Run
from pytest_gpubench.results.score import row_of
from pytest_gpubench.results.weights import matches


class Ledger:
    def __init__(
        self, root: Path, options: Options, started_at: str, first: str, resumed: Path | None
    ) -> None:
        """`first` is any entry of the run, for its hardware and settings."""
        entry = msgspec.json.decode(first, type=Entry)
        self._options = options
        self._head = Run(
            started_at=started_at,
            resumed_from=resumed.stem if resumed else None,
            exit_code=None,
            settings=entry.settings,
            hardware=entry.hardware,
            host=describe_host(root, options.environ),
            cases=(),
        )
        earlier = store.read_run(resumed).cases if resumed else ()
        self._journal = store.Journal(store.folder_of(root), replace(self._head, cases=earlier))
        # By id: the place in the collection, and the result as JSON, which is far smaller.
        self._cases = {case.id: (-1, msgspec.json.encode(case)) for case in earlier}

    def add(self, encoded: str) -> None:
        entry = msgspec.json.decode(encoded, type=Entry)
        self._cases[entry.case.id] = entry.position, msgspec.json.encode(entry.case)
        self._journal.add(entry.case)

    def failures(self) -> tuple[int, bool]:
        """How many replicas failed unexpectedly, and whether the options tolerate that."""
        cases = self._results()
        failed = sum(row_of(case).fail for case in cases if not case.expected_failure)
        total = sum(len(case.replicas) for case in cases)
        return failed, 100 * failed <= self._options.max_failure_rate * total

    def run(self, exit_code: int, complete: bool) -> Run:
        cases = self._results()
        notes = tuple(
            f"--gpubench-weights: {pattern!r} matches no case of this run."
            for pattern, _ in self._options.weights
            if not any(matches(pattern, case.name) for case in cases)
        )
        return replace(
            self._head, exit_code=int(exit_code), complete=complete, cases=cases, notes=notes
        )

    def write_reports(self, run: Run) -> None:
        if path := self._options.json:
            try:
                write_whole(path, msgspec.json.encode(run) + b"\n")
            except OSError as error:
                message = f"--gpubench-json: cannot write {path}: {error.strerror}"
                raise UserError(message) from error

    def store(self, run: Run) -> Run:
        """Gives the run back, with a note if it could not be stored."""
        self._journal.finish(run)
        problem = self._journal.problem
        return replace(run, notes=(*run.notes, problem)) if problem else run

    def _results(self) -> tuple[CaseResult, ...]:
        """In the order of collection, whichever worker finished first."""
        ordered = sorted(self._cases.values(), key=lambda pair: pair[0])
        return tuple(msgspec.json.decode(encoded, type=CaseResult) for _, encoded in ordered)
