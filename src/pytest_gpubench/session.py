"""Gathers the cases' records into a run, settles the exit code, and reports.

This is registered in every pytest session, so until a record arrives it imports little, prints
nothing and writes nothing.
"""

from __future__ import annotations

import os
from collections.abc import Generator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpubench import internals
from pytest_gpubench.errors import UserError
from pytest_gpubench.options import Options, check_junit_path

if TYPE_CHECKING:
    from pytest_gpubench.ledger import Ledger
    from pytest_gpubench.results.record import Run

_REFUSAL = "gpubench_refusal"
_REFUSED = pytest.StashKey[bool]()


def run_id(config: pytest.Config) -> str:
    """The same in all of a run's xdist workers."""
    worker = getattr(config, "workerinput", None)
    return str(worker["testrunuid"] if worker else os.getpid())


def refuse(session: pytest.Session, message: str) -> None:
    """End the run with one line. A worker cannot raise: xdist would call that a crash."""
    output = getattr(session.config, "workeroutput", None)
    if output is None:
        session.config.stash[_REFUSED] = True
        raise pytest.UsageError(message)
    output[_REFUSAL] = message


class Session:
    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._config, self._options = config, options
        self._started_at = datetime.now(UTC).isoformat(timespec="seconds")
        self._ledger: Ledger | None = None
        self._run: Run | None = None
        self._failed_cases = 0
        self._errors: list[str] = []

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        refusal = getattr(node, "workeroutput", {}).get(_REFUSAL)
        if refusal and refusal not in self._errors:
            self._errors.append(refusal)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Removed, since the terminal reporter keeps every report until the end.
        if entry := vars(report).pop("gpubench", None):
            from pytest_gpubench.ledger import Ledger

            self._ledger = self._ledger or Ledger(self._config, self._options, self._started_at)
            self._ledger.add(entry)
            self._failed_cases += report.failed

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """The innermost wrapper: after others have set the exit code, and before the summary."""
        if self._errors or _REFUSED in self._config.stash:
            try:
                check_junit_path(self._config)
            except UserError:
                internals.discard_junit(self._config)
        yield
        if self._errors:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        if self._ledger is None:
            return
        only_cases_failed = (
            session.exitstatus == pytest.ExitCode.TESTS_FAILED
            and session.testsfailed == self._failed_cases
            and not (session.shouldfail or session.shouldstop)
        )
        if only_cases_failed and self._ledger.failures_are_tolerated():
            session.exitstatus = pytest.ExitCode.OK
        try:
            self._ledger.write(self._ledger.run(session.exitstatus))
        except UserError as error:
            self._errors.append(str(error))
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
        self._run = self._ledger.run(session.exitstatus)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._run:
            from pytest_gpubench.report.terminal import summary

            terminalreporter.section("gpubench")
            for line in summary(self._run, self._config.get_terminal_writer().fullwidth):
                terminalreporter.line(line.text, **dict.fromkeys(line.style, True))
        for error in self._errors:
            terminalreporter.line(f"ERROR: {error}", red=True)
