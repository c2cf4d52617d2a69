"""Paces a job that takes turns with the other side of a gate."""

from __future__ import annotations

import math
from bisect import bisect_right
from statistics import median, quantiles

from pytest_gpubench.analysis.stats import stopping
from pytest_gpubench.launch.supervise.pacer import Pacer
from pytest_gpubench.protocol.messages import Order
from pytest_gpubench.results.record import Samples

# How far a turn's first step may exceed the upper quartile of the others. One that counts a wait
# as long as its turn has three times their items, or more.
_MOST_ITEMS = 2.0
# A busy machine interrupts the first step least, which alone can make it three times as fast.
_MOST_SPEED = 4.0


class TurnPacer(Pacer):
    """Gives one order for each turn, so that both sides' rates come from the same turns.

    Unless the user has fixed the number of steps, a job that has enough samples adds more until
    `close`.
    """

    def __init__(self, ranks: int, limits: stopping.Limits, exact_steps: int | None) -> None:
        super().__init__(ranks, limits, exact_steps)
        self._has_enough = False
        self._starts: list[int] = []
        """The steps that were done before each turn."""

    @property
    def has_enough(self) -> bool:
        return self._has_enough or self.finished

    @property
    def step_s(self) -> float:
        """The time of a recent step, or 0 before the first."""
        return self._step_s if self._step_s < math.inf else 0.0

    def turn(self, seconds: float) -> Order:
        self._starts.append(self._order.until)
        return self._order_of(round(seconds / self._step_s))

    def first_warm_turn(self) -> int:
        """The turn, counted from 0, in which this job's warm-up ends."""
        rate = self.rate()
        return bisect_right(self._starts, rate.warmup_steps) - 1 if rate else 0

    def close(self, first_turn: int) -> None:
        """Fix the samples, and measure from this turn on. Fixed steps stay as they are."""
        if not self.finished:
            self._final = self.samples()
            steps = self._starts[first_turn]
            self._warmup_steps = stopping.warmup_beyond(self._final, self._limits, steps)

    def gains_from_waiting(self) -> bool:
        """Whether a turn's first step is far faster than the others, so the rate is too high.

        A benchmark may count by the clock, or take batches that arrived during its wait.
        """
        samples = self.samples()
        firsts = {start // samples.steps_per_sample for start in self._starts}
        timed = [at for at, seconds in enumerate(samples.seconds) if at and seconds]

        def stands_out(values: dict[int, float], factor: float) -> bool:
            first = [value for at, value in values.items() if at in firsts]
            rest = [value for at, value in values.items() if at not in firsts]
            return bool(first) and len(rest) > 1 and median(first) > factor * quantiles(rest)[2]

        items = {at: samples.items[at] for at in timed}
        rates = {at: samples.items[at] / samples.seconds[at] for at in timed}
        return stands_out(items, _MOST_ITEMS) or stands_out(rates, _MOST_SPEED)

    def _note_enough(self, samples: Samples) -> None:
        self._has_enough = True
