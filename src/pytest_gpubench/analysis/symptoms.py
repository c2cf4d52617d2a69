"""Whether a commit shows the same regression as the working tree, and not just any."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_gpubench.analysis import metric_values, verdict
from pytest_gpubench.analysis.commit_search import Finding
from pytest_gpubench.analysis.work_counts import COST
from pytest_gpubench.results.record import NOT_PREDICTABLE, CaseResult, Comparison

FAILING = ("regressed", "missing")


@dataclass(frozen=True)
class State:
    """What comes of running a case, apart from its figures."""

    outcome: str
    detail: str = ""
    """The kind of failure, or the unit of a case that passes."""
    words: str = field(default="", compare=False)


GONE = State("gone", words=verdict.GONE)
CANNOT_RUN_HERE = State("skipped", words="it cannot run on this machine")


def state_of(case: CaseResult) -> State:
    if case.outcome == "skipped":
        reason = case.reason or ""
        if reason.startswith(NOT_PREDICTABLE):
            return State("skipped", NOT_PREDICTABLE, f"it is {reason}")
        return GONE if reason == verdict.GONE else State("skipped", words=f"it skips: {reason}")
    if case.outcome != "ok":
        kind = next((each.failure.kind for each in case.replicas if each.failure), "")
        return State(case.outcome, kind, f"it ends in {case.outcome} ({kind or 'no cause'})")
    lacking = metric_values.why_lacking(case) if verdict.measurement_of(case) else None
    if lacking:
        return State("error", metric_values.LACKING, lacking)
    return State("ok", case.unit, f"it counts {case.unit}")


def of_states(symptom: State, before: State, after: State) -> Finding:
    """Judge a commit by its state. `before` is that of the commit that it is compared with."""
    if after == before:
        return "good"
    if after == symptom:
        return "bad" if before.outcome == "ok" else "unknown"
    return "good" if after.outcome == "ok" else "unknown"


def of_figures(symptom: Comparison, found: Comparison) -> Finding:
    """Judge a commit by the figures that failed in `symptom`, the working tree's comparison."""
    failing = {name: said for name, said in _verdicts(symptom).items() if said in FAILING}
    verdicts = _verdicts(found)
    if found.verdict in FAILING and any(verdicts.get(n) == said for n, said in failing.items()):
        return "bad"
    if found.work:
        # Counts are exact, so what has not regressed is good.
        return "good"
    cleared = all(verdicts.get(name) in ("unchanged", "improved") for name in failing)
    return "good" if cleared else "unknown"


def _verdicts(comparison: Comparison) -> dict[tuple[str, ...], str]:
    changes = {"time": comparison.time, "memory": comparison.memory}
    # The cost has the whole comparison's verdict, so it would match any regression.
    counts = {name: change for name, change in comparison.work.items() if name != COST}
    return {
        **{(name,): change.verdict for name, change in changes.items() if change},
        **{("work", name): change.verdict for name, change in counts.items()},
        **{("metric", each.name, each.statistic): each.verdict for each in comparison.metrics},
    }
