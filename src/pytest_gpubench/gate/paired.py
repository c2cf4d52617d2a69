"""Times two versions of a case in alternating fresh processes."""

from __future__ import annotations

import time
from itertools import count

from msgspec.structs import replace

from pytest_gpubench.analysis import sequence, verdict
from pytest_gpubench.analysis.stats import shift
from pytest_gpubench.analysis.stats.stopping import PAIRED_LIMITS
from pytest_gpubench.gate.judge import Judged
from pytest_gpubench.gate.side import Version
from pytest_gpubench.launch.executor import Executor, Lease
from pytest_gpubench.launch.supervise.conclusion import Conclusion
from pytest_gpubench.results.record import Comparison, Measurement


def compare(
    executor: Executor, lease: Lease, base: Version, new: Version, rules: verdict.Rules
) -> Judged:
    plan, started = executor.plan, time.monotonic()
    limits = PAIRED_LIMITS[plan.sweep.size]
    budget = sequence.budget_of(plan.options.budget, plan.sweep.size)
    before: list[Measurement] = []
    after: list[tuple[Measurement, Conclusion]] = []
    comparison = Comparison(verdict="new")
    # New, base, base, new: a steady drift of the machine then falls on both sides alike.
    for turn in count():
        lease.live.stage = f"pair {turn // 2 + 1}"
        side = new if turn % 4 in (0, 3) else base
        # Watching files slows Python a little, so only one pair does it, and on both sides.
        watched = side.origin.watched if side.origin.is_base else base.origin.watched
        origin = replace(side.origin, watched=watched if turn < 2 else ())
        conclusion = executor.measure(side.target, lease, origin, limits)
        side.review(conclusion)
        measured = verdict.measurement_of(conclusion.result)
        if side is new:
            if measured is None:
                return Judged(conclusion)
            after.append((measured, conclusion))
        elif measured is None:
            comparison = _cut_short(comparison, conclusion, len(before))
            break
        else:
            before.append(measured)
        if len(before) == len(after) >= shift.FEWEST:
            spent_s = time.monotonic() - started
            comparison = verdict.of_pairs(before, [each for each, _ in after], rules)
            if not sequence.wants_pair(comparison, spent_s, budget):
                comparison = sequence.advised(comparison, True, spent_s / len(after))
                break
    _, typical = sorted(after, key=lambda pair: pair[0].perf)[len(after) // 2]
    typical.update(duration_s=time.monotonic() - started)
    return Judged(typical, comparison, tuple(each for each, _ in after))


def _cut_short(so_far: Comparison, base: Conclusion, passes: int) -> Comparison:
    """The verdict where the base did not pass. Not `new`: the base's copy may be at fault."""
    cause = base.message.partition("\n")[0]
    if base.outcome == "skipped" and not passes:
        return Comparison(verdict="new", reason=f"the base skips it: {cause}")
    what = "passed, and then did not pass" if passes else "did not pass"
    return replace(so_far, verdict="inconclusive", reason=f"the base {what}: {cause}")
