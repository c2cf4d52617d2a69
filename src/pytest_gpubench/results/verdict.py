"""The gate's verdict on a case, and when it has measured enough to give one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from msgspec.structs import replace

from pytest_gpubench.results import shift
from pytest_gpubench.results.record import (
    CaseResult,
    Change,
    Comparison,
    Gate,
    Measurement,
    Verdict,
)
from pytest_gpubench.results.score import row_of
from pytest_gpubench.results.shift import Shift

# Processes can fall into a fast and a slow kind, and a few in a row can be of one kind by chance.
FEWEST_TO_FAIL = 6
_MOST_FORESEEN = 500
# The spread between processes that is assumed until it is measured: that of a process's own
# steps, within these limits.
_LEAST_SPREAD, _MOST_SPREAD = 0.007, 0.04
_MEMORY_SPREAD_MIB = 1.0
# Resident memory moves by a few MiB by itself.
_LEAST_GROWTH_MIB = 8.0
_LARGEST_LOG = 30.0

GONE = "it is no longer collected"
Mode = Literal["paired", "stored"]
_BEYOND_REACH = {
    "paired": "it is too close to the tolerance for this much noise: "
    "use a quieter machine, or change the tolerance",
    "stored": "the baseline is too uncertain to tell: add runs to it, or use --gpubench-against",
}
_Read = Callable[[Measurement], float]


@dataclass(frozen=True)
class Rules:
    """Tolerances are in percent."""

    tolerance: float
    memory_tolerance: float
    cases: int
    """How many the gate compares."""

    def of(self, case: CaseResult) -> Rules:
        return Rules(
            self.tolerance if case.tolerance is None else case.tolerance,
            self.memory_tolerance if case.memory_tolerance is None else case.memory_tolerance,
            self.cases,
        )


def measurement_of(case: CaseResult) -> Measurement | None:
    row = row_of(case)
    if case.outcome != "ok" or not row.perf or not 0 < row.perf < math.inf:
        return None
    return Measurement(perf=row.perf, sem=row.sem, std=row.std, peak_memory_mib=row.peak_memory_mib)


def measurements_of(case: CaseResult) -> tuple[Measurement, ...]:
    """The one that raised a suspicion is left out: it was picked for being slow."""
    first = measurement_of(case)
    return case.repeats or (first,) if first else ()


def of_pairs(base: Sequence[Measurement], new: Sequence[Measurement], rules: Rules) -> Comparison:
    def shift_in(read: _Read, _: float) -> Shift:
        return shift.of_pairs([read(n) - read(b) for b, n in zip(base, new, strict=True)])

    return _compare([base], new, shift_in, rules)


def of_runs(
    base: Sequence[Sequence[Measurement]], new: Sequence[Measurement], rules: Rules
) -> Comparison:
    def shift_in(read: _Read, assumed: float) -> Shift:
        return shift.of_runs([[*map(read, run)] for run in base], [*map(read, new)], assumed)

    return _compare(base, new, shift_in, rules)


def of_unmeasured(case: CaseResult, passed_before: bool) -> Comparison | None:
    """For a case that has no figure now. With none in the baseline either, there is no verdict."""
    if not passed_before:
        return None
    if case.outcome == "skipped":
        return Comparison(verdict="missing", reason=case.reason or "it skipped")
    return Comparison(verdict="regressed", reason=f"it passed, and now ends in {case.outcome}")


def of_other_unit(before: CaseResult, case: CaseResult) -> Comparison | None:
    if before.unit == case.unit:
        return None
    return Comparison(verdict="missing", reason=f"it counted {before.unit}, and now {case.unit}")


def blank_of(case: CaseResult) -> CaseResult:
    """The record of a baseline's case in a run that no longer has it."""
    unmeasured = replace(case, replicas=(), notes=(), sources={}, repeats=(), duration_s=0.0)
    return replace(unmeasured, outcome="skipped", reason=GONE, comparison=None)


def advised(comparison: Comparison, mode: Mode, each_s: float | None = None) -> Comparison:
    """With what would settle it, if it is inconclusive. A measurement took `each_s`."""
    changes = (comparison.time, comparison.memory)
    needed = [change.needed for change in changes if change and change.verdict == "inconclusive"]
    if comparison.verdict != "inconclusive" or not needed:
        return comparison
    count = max(n or 0 for n in needed)
    if not all(needed):
        reason = _BEYOND_REACH[mode]
    elif each_s is None:
        reason = f"about {count} measurements should settle it, which --gpubench-compare takes"
    else:
        noun = "pairs" if mode == "paired" else "measurements"
        budget_s = 10 * math.ceil(count * each_s * 1.2 / 10)
        reason = f"about {count} {noun} should settle it: try --gpubench-budget={budget_s}"
    return replace(comparison, reason=reason)


def wants_more(comparison: Comparison, paired: bool, over_budget: bool) -> bool:
    """Whether to measure once more."""
    count = comparison.new_count
    changes = [change for change in (comparison.time, comparison.memory) if change]
    if count < FEWEST_TO_FAIL and any(change.value > change.tolerance for change in changes):
        return True
    if over_budget:
        return False
    if count > 1 and not shift.is_look(count):
        return True
    if comparison.verdict == "regressed":
        return False
    open_changes = [change for change in changes if change.verdict == "inconclusive"]
    if not paired:
        # What a stored baseline leaves unknown, no measurement of this side can tell.
        return any(change.needed for change in open_changes)
    time = comparison.time
    looks_faster = bool(time and time.verdict == "unchanged" and -time.value > time.tolerance)
    return bool(open_changes) or looks_faster


def fails(comparison: Comparison | None, gate: Gate | None) -> bool:
    if comparison is None or gate is None:
        return False
    strict = gate.fail_inconclusive and comparison.verdict == "inconclusive"
    return strict or comparison.verdict in ("regressed", "missing")


def compared_nothing(cases: Sequence[CaseResult], gate: Gate) -> bool:
    """And has no other reason to fail."""
    return not any(c.comparison and (c.comparison.time or fails(c.comparison, gate)) for c in cases)


def gate_fails(cases: Sequence[CaseResult], gate: Gate) -> bool:
    return compared_nothing(cases, gate) or any(fails(case.comparison, gate) for case in cases)


def _compare(
    base: Sequence[Sequence[Measurement]],
    new: Sequence[Measurement],
    shift_in: Callable[[_Read, float], Shift],
    rules: Rules,
) -> Comparison:
    both = [*(measured for run in base for measured in run), *new]
    before, after = _typical([_typical(run) for run in base]), _typical(new)
    own_spreads = (max(2 * (m.sem or 0), min(m.std or _MOST_SPREAD, _MOST_SPREAD)) for m in both)
    assumed = max(shift.typical([*own_spreads]), _LEAST_SPREAD)
    logarithmic = _change(shift_in(_log_time, assumed), math.log1p(rules.tolerance / 100), rules)
    time = replace(
        logarithmic,
        value=_fraction(logarithmic.value),
        low=_fraction(logarithmic.low),
        high=_fraction(logarithmic.high),
        tolerance=rules.tolerance / 100,
    )
    memory = None
    if before.peak_memory_mib is not None and after.peak_memory_mib is not None:
        allowed = max(before.peak_memory_mib * rules.memory_tolerance / 100, _LEAST_GROWTH_MIB)
        memory = _change(shift_in(_peak, _MEMORY_SPREAD_MIB), allowed, rules)
    verdict = time.verdict
    if memory and memory.verdict in ("regressed", "inconclusive") and verdict != "regressed":
        verdict = memory.verdict
    return Comparison(
        verdict=verdict,
        time=time,
        memory=memory,
        base=before,
        new=after,
        base_count=len(both) - len(new),
        new_count=len(new),
    )


def _change(found: Shift, tolerance: float, rules: Rules) -> Change:
    def verdict_of(candidate: Shift) -> Verdict:
        low, high = candidate.bounds(rules.cases)
        if low > 0 and candidate.value > tolerance:
            return "regressed"
        if high < 0 and candidate.value < -tolerance:
            return "improved"
        return "unchanged" if high <= tolerance else "inconclusive"

    verdict, needed = verdict_of(found), None
    if verdict == "inconclusive":
        later = (n for n in takewhile(_MOST_FORESEEN.__ge__, shift.looks()) if n > found.count)
        needed = next((n for n in later if verdict_of(found.after(n)) != verdict), None)
    low, high = found.bounds(rules.cases)
    return Change(
        verdict=verdict, value=found.value, low=low, high=high, tolerance=tolerance, needed=needed
    )


def _typical(measured: Sequence[Measurement]) -> Measurement:
    peaks = [m.peak_memory_mib for m in measured if m.peak_memory_mib is not None]
    return Measurement(
        perf=math.exp(-shift.typical([*map(_log_time, measured)])),
        peak_memory_mib=shift.typical(peaks) if len(peaks) == len(measured) else None,
    )


def _log_time(measured: Measurement) -> float:
    return -math.log(measured.perf)


def _peak(measured: Measurement) -> float:
    return measured.peak_memory_mib or 0.0


def _fraction(logarithm: float) -> float:
    return math.expm1(min(max(logarithm, -_LARGEST_LOG), _LARGEST_LOG))
