"""The gate's verdict on one figure: the time, the peak memory or a metric."""

from __future__ import annotations

import math

from pytest_gpubench.analysis.stats import shift
from pytest_gpubench.analysis.stats.shift import Shift
from pytest_gpubench.results.record import Change, Verdict

# No more measurements than this are advised.
_MOST_NEEDED = 500
_LARGEST_LOG = 30.0


def change_of(found: Shift, tolerance: float, cases: int) -> Change:
    """Judge a shift that is worse above 0. `cases` share the risk of a false failure."""

    def verdict_of(candidate: Shift) -> Verdict:
        low, high = candidate.bounds(cases)
        if low > 0 and candidate.value > tolerance:
            return "regressed"
        if high < 0 and candidate.value < -tolerance:
            return "improved"
        return "unchanged" if high <= tolerance else "inconclusive"

    verdict, needed = verdict_of(found), None
    if verdict == "inconclusive":
        later = (n for n in shift.looks_up_to(_MOST_NEEDED) if n > found.count)
        needed = next((n for n in later if verdict_of(found.after(n)) != verdict), None)
    low, high = found.bounds(cases)
    return Change(
        verdict=verdict, value=found.value, low=low, high=high, tolerance=tolerance, needed=needed
    )


def fraction_of(logarithm: float) -> float:
    """The relative change that a change in a logarithm stands for."""
    return math.expm1(min(max(logarithm, -_LARGEST_LOG), _LARGEST_LOG))
