"""The counts of one line in one step, and their means over steps."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from pytest_gpubench.results.record import Counts, LineWork, SourceLine


@dataclass
class Tally:
    counts: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By the name of a field of `Counts`."""
    flop: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    operators: Counter[str] = field(default_factory=Counter)
    reasons: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, amount: float, reason: str | None = None) -> None:
        if amount:
            self.counts[name] += amount
            if reason:
                self.reasons[name] = reason


def summed(tallies: Iterable[Tally]) -> Tally:
    total = Tally()
    for tally in tallies:
        for name, amount in tally.counts.items():
            total.counts[name] += amount
        for arithmetic, flop in tally.flop.items():
            total.flop[arithmetic] += flop
        total.operators.update(tally.operators)
        total.reasons.update(tally.reasons)
    return total


def counts_of(of_steps: Tally, steps: int, of_run: Tally) -> Counts:
    """The means of what was counted in `steps` steps, with what is counted once for the run."""
    means = {name: amount / steps for name, amount in of_steps.counts.items()}
    flop = {arithmetic: flop / steps for arithmetic, flop in of_steps.flop.items()}
    return Counts(flop=flop, **means, **of_run.counts)


def line_work(source: SourceLine, of_steps: Tally, steps: int, of_run: Tally) -> LineWork:
    return LineWork(
        source=source,
        counts=counts_of(of_steps, steps, of_run),
        operators={name: count / steps for name, count in of_steps.operators.items()},
        reasons=of_steps.reasons | of_run.reasons,
    )
