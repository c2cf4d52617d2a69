"""The verdict of the gate on counted work. docs/counted-gate.md states the rules."""

from __future__ import annotations

from collections.abc import Mapping

from pytest_gpubench.analysis.verdict import Rules
from pytest_gpubench.analysis.work_causes import causes_of
from pytest_gpubench.analysis.work_counts import COST, COUNTS, PAID, Count, cost
from pytest_gpubench.results.record import NOT_PREDICTABLE, Comparison, Counts, Work, WorkChange

# Means over steps, and sums in another order, differ in their last digits.
_ROUNDING = 1e-9
_OF_COMPILED_CODE = ("graph_breaks", "recompilations")


def compare(base: Work, new: Work, rules: Rules) -> Comparison:
    if _is_idle(new.total):
        if _is_idle(base.total):
            return Comparison(verdict="uncounted", reason="its step gives the device no work")
        return Comparison(verdict="missing", reason="its step no longer gives the device any work")
    if _is_idle(base.total):
        return Comparison(verdict="new", reason="the base's step gives the device no work")
    per_item = base.items / new.items if base.items and new.items else 1.0
    scales = {name: count.scale(per_item) for name, count in COUNTS.items()}
    changes = {
        name: _change(COUNTS[name], base.total, new.total, scales[name], rules)
        for name in _judged(base.total, new.total)
    }
    before, after = cost(base.total), cost(new.total) * per_item
    saving = 1 - after / before if before else 0.0
    for name, change in changes.items():
        if change.verdict == "regressed" and _is_paid(name, change, saving):
            changes[name] = WorkChange(verdict=PAID, base=change.base, new=change.new)
    verdict = _verdict(changes, is_cheaper=saving > rules.tolerance / 100)
    regressed = {name: scales[name] for name, c in changes.items() if c.verdict == "regressed"}
    reason = None
    if per_item != 1 and verdict != "unchanged":
        reason = f"judged for each item, since a step had {base.items:g} and now has {new.items:g}"
    return Comparison(
        verdict=verdict,
        reason=reason,
        work={**changes, COST: WorkChange(verdict=verdict, base=before, new=after)},
        causes=causes_of(base, new, regressed),
    )


def without_base(outcome: str, cause: str) -> Comparison:
    """The verdict on a counted case whose version in the baseline was not counted."""
    if cause.startswith(NOT_PREDICTABLE):
        return Comparison(verdict="uncounted", reason=f"the base is {cause}")
    if outcome == "skipped":
        return Comparison(verdict="new", reason=f"the base skips it: {cause}")
    return Comparison(verdict="uncounted", reason=f"the base did not pass: {cause}")


def _is_idle(counts: Counts) -> bool:
    return not (counts.launches or counts.fused_operators or counts.copies or counts.collectives)


def _judged(base: Counts, new: Counts) -> list[str]:
    """The names of the counts that apply. Breaks in newly compiled code lose nothing."""
    left_out: list[str] = []
    if not base.has_compiled_code:
        left_out += _OF_COMPILED_CODE
    if not (base.has_compiled_code or new.has_compiled_code):
        left_out.append("uncompiled_launches")
    return [name for name in COUNTS if name not in left_out]


def _change(count: Count, base: Counts, new: Counts, scale: float, rules: Rules) -> WorkChange:
    before, after = count.of(base), count.of(new) * scale
    percent = {"any": 0.0, "traded": rules.tolerance, "memory": rules.memory_tolerance}[count.rule]
    whole = (count.share_of or count.of)(base)
    allowed = max(whole * (percent / 100 + _ROUNDING), count.least)
    if after - before > allowed:
        verdict = "regressed"
    elif before - after > allowed:
        verdict = "improved"
    else:
        verdict = "unchanged"
    return WorkChange(verdict=verdict, base=before, new=after)


def _is_paid(name: str, change: WorkChange, saving: float) -> bool:
    """Whether a saving of this share of the step's cost makes up for a count's growth."""
    if name == "memory":
        return change.new <= change.base * (1 + saving)
    return COUNTS[name].rule == "traded" and saving > _ROUNDING


def _verdict(changes: Mapping[str, WorkChange], is_cheaper: bool) -> str:
    verdicts = {change.verdict for change in changes.values()}
    if "regressed" in verdicts:
        return "regressed"
    is_better = is_cheaper if PAID in verdicts else "improved" in verdicts
    return "improved" if is_better else "unchanged"
