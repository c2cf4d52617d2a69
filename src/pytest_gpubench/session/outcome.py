"""Makes a case's test report and its record say the same."""

from __future__ import annotations

import builtins
import warnings

import pytest
from msgspec.structs import replace

from pytest_gpubench.base.encoding import storable
from pytest_gpubench.base.secrets import redact
from pytest_gpubench.base.text import inert
from pytest_gpubench.launch.supervise.conclusion import Conclusion
from pytest_gpubench.protocol.messages import Caught
from pytest_gpubench.results.record import CaseResult, CaseSpec, Failure, Outcome, Replica


def replay(item: pytest.Function, conclusion: Conclusion) -> None:
    """Do in this process what the test did in its ranks: print, warn, and skip or fail."""
    item.add_report_section("call", "stdout", inert(conclusion.output))
    item.user_properties += [(storable(redact(key)), value) for key, value in conclusion.properties]
    for caught in conclusion.warnings:
        _warn_again(caught)
    if conclusion.xfail_reason is not None:
        pytest.xfail(inert(conclusion.xfail_reason))
    if conclusion.outcome == "skipped":
        pytest.skip(inert(redact(conclusion.message)))
    if conclusion.outcome != "ok":
        pytest.fail(inert(redact(conclusion.message)), pytrace=False)


def amend(report: pytest.TestReport, item: pytest.Item, conclusion: Conclusion) -> None:
    """Correct a report with what only the ranks knew: xfail, a skip's place, the traceback."""
    if conclusion.unexpected:
        # The rank has weighed the xfail marks against the real exception.
        report.outcome = "failed"
        vars(report).pop("wasxfail", None)
    if isinstance(report.longrepr, tuple):
        report.longrepr = (str(item.path), (item.location[1] or 0) + 1, report.longrepr[2])
    elif conclusion.details:
        add_section = getattr(report.longrepr, "addsection", None)
        if add_section:
            add_section("In the rank", inert(conclusion.details))


def fail(report: pytest.TestReport, message: str) -> None:
    """Fail a report, with no traceback, whatever the test's marks expect."""
    report.outcome, report.longrepr = "failed", inert(redact(message))
    vars(report).pop("wasxfail", None)


def add_to_failure(report: pytest.TestReport, message: str) -> None:
    """Add to a failed report's text, and to the short message that JUnit shows."""
    text = inert(redact(message))
    crash = getattr(report.longrepr, "reprcrash", None)
    add_section = getattr(report.longrepr, "addsection", None)
    if crash and add_section:
        crash.message += f"\n{text}"
        add_section("Bisection", text)
    else:
        report.longrepr = f"{report.longreprtext}\n{text}"


def result_of(
    case: CaseSpec, replicas: int, report: pytest.TestReport, conclusion: Conclusion | None
) -> CaseResult:
    """The result to record. It agrees with the report, whichever plugin changed that last.

    `case` is as this run declares it. A resumed result may have had another weight, for example.
    """
    xfail_reason = getattr(report, "wasxfail", None) if report.skipped else None
    conclusion = conclusion or Conclusion(case.result("skipped" if report.skipped else "error"))
    result = conclusion.result
    if result.outcome == "skipped" and report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else xfail_reason
        return case.result("skipped", reason=redact(reason or "").removeprefix("Skipped: "))
    ran = result.replicas or result.prediction
    if not ran or (report.failed and result.outcome == "ok"):
        message = conclusion.message or report.longreprtext or "the case did not run"
        result = failed_outside_ranks(result, replicas, "error", redact(message)[-2000:])
    is_fitted = result.batch_size != case.batch_size and not case.auto_batch
    as_run = replace(
        case,
        batch_size=result.batch_size,
        declared_batch_size=case.batch_size if is_fitted else None,
    )
    is_expected = xfail_reason is not None
    return replace(
        result, **as_run.spec_fields(), reason=xfail_reason, expected_failure=is_expected
    )


def failed_outside_ranks(
    result: CaseResult, replicas: int, outcome: Outcome, message: str, kind: str = "Error"
) -> CaseResult:
    failure = Failure(rank=0, kind=kind, message=message)
    replica = Replica(devices=(), outcome=outcome, failure=failure)
    return replace(result, outcome=outcome, replicas=(replica,) * max(replicas, 1))


def _warn_again(caught: Caught) -> None:
    """Show a rank's warning in the summary. The rank has applied the filters already."""
    category, message = getattr(builtins, caught.category, None), redact(caught.message)
    if not (isinstance(category, type) and issubclass(category, Warning)):
        category, message = UserWarning, f"{caught.category}: {message}"
    warnings.showwarning(inert(message), category, caught.file, caught.line)
