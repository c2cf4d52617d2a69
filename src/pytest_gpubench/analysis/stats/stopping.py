"""When a job has been measured for long enough."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from pytest_gpubench.analysis.stats.estimate import Estimate, estimate
from pytest_gpubench.results.record import Rate, Samples

TARGET_MARGIN = 0.012
# What a short window cannot show, such as a card that heats up, moves recorded GPU series by up to
# this much. So no interval is reported as narrower.
LEAST_MARGIN = 0.01
# For each sample: a steeper trend may be the tail of a long warm-up.
_STEEPEST_SLOPE = 0.0008
_FEWEST_CYCLES = 4
# An optimizer that has not updated twice by then is taken never to do so.
_MOST_STEPS_FOR_UPDATES = 300


@dataclass(frozen=True)
class Limits:
    """The least and the most that a job is measured. `min_steps` holds even past `max_s`."""

    min_steps: int
    min_s: float
    max_steps: int
    max_s: float
    patience_s: float = 0.0
    """The time that a job may take, even past `max_s`, to measure a whole cycle."""
    cold_steps: int = 1
    """Leading steps that are known to be warm-up."""
    rarest_cost: int = 1
    """A cost may come only once in this many steps, so at least as many are measured."""
    update_cycle: int = 1
    """The steps after which the optimizers' updates repeat."""
    awaits_update: bool = False
    """Whether an optimizer has yet to show how often it updates."""


LIMITS = {
    "full": Limits(min_steps=10, min_s=1.0, max_steps=1_000_000, max_s=120.0, patience_s=400.0),
    "tiny": Limits(min_steps=10, min_s=0.2, max_steps=1_000_000, max_s=2.5, patience_s=10.0),
}
# For a gate's pairs, where more processes tell more than more steps of one.
PAIRED_LIMITS = {
    "full": replace(LIMITS["full"], max_s=30.0, patience_s=120.0),
    "tiny": replace(LIMITS["tiny"], min_s=0.1, max_s=0.15, patience_s=2.0),
}


def is_finished(samples: Samples, limits: Limits) -> bool:
    """Whether the rate has settled, or the job has reached its ceiling on steps or time."""
    cold = _cold_samples(samples, limits)
    if samples.steps <= limits.min_steps or len(samples.seconds) <= 2 * cold:
        return False
    is_patient = _is_patient(samples, limits)
    if _at_ceiling(samples, limits) and not is_patient:
        return True
    if _waits_for_update(samples, limits):
        return False
    found = _estimate(samples, limits)
    if found is None:
        return _at_ceiling(samples, limits)
    measured_steps = samples.steps - found.warmup * samples.steps_per_sample
    if is_patient and measured_steps < max(limits.rarest_cost, limits.update_cycle):
        return False
    if _at_ceiling(samples, limits):
        return measured_steps % limits.update_cycle == 0 or samples.steps >= limits.max_steps
    measured_s = sum(samples.seconds[found.warmup :])
    is_enough = measured_steps >= limits.min_steps and measured_s >= limits.min_s
    return is_enough and _is_settled(found, samples)


def is_warm(samples: Samples, limits: Limits) -> bool:
    """Whether a fixed number of measured steps may begin."""
    if len(samples.seconds) < 3 + _cold_samples(samples, limits) or _waits_for_update(
        samples, limits
    ):
        return False
    found = _estimate(samples, limits)
    return found is None or found.warm or _at_ceiling(samples, limits)


def rate_of(samples: Samples, limits: Limits, warmup_steps: int | None = None) -> Rate | None:
    """The rate after the given warm-up, or else after the detected one."""
    warmup = None if warmup_steps is None else warmup_steps // samples.steps_per_sample
    found = _estimate(samples, limits, warmup)
    if found is None:
        return None
    spread = found.spread
    # The margin is one of time for each item, which cannot reach 0 as a rate's lower end could.
    margin = max(spread.margin, LEAST_MARGIN) if spread else None
    left_out = found.warmup * samples.steps_per_sample
    return Rate(
        value=found.rate,
        low=None if margin is None else found.rate / (1 + margin),
        high=None if margin is None or margin >= 1 else found.rate / (1 - margin),
        std=spread.std if spread else None,
        sem=spread.sem if spread else None,
        warmup_steps=left_out,
        measured_steps=samples.steps - left_out,
        settled=_is_settled(found, samples),
        drift=spread.drift if spread else None,
    )


def warmup_beyond(samples: Samples, limits: Limits, steps: int) -> int | None:
    """A warm-up of about `steps`, or None to keep the detected one.

    It is longer than the detected one by whole cycles, and leaves at least half of the samples.
    """
    found, stride = _estimate(samples, limits), samples.steps_per_sample
    if found is None:
        return None
    cycle = math.lcm(found.period, limits.update_cycle // math.gcd(limits.update_cycle, stride))
    cycles = (min(steps // stride, len(samples.seconds) // 2) - found.warmup) // cycle
    return (found.warmup + cycles * cycle) * stride if cycles > 0 else None


def missed_costs(rate: Rate, limits: Limits, is_exact: bool) -> str | None:
    """A note, if the measured steps may lack their share of a cost that comes every few steps.

    `is_exact` is whether the user chose the number of steps.
    """
    steps, cycle = rate.measured_steps, limits.update_cycle
    if limits.awaits_update:
        return (
            "has an optimizer that had not updated twice when measuring ended, so the rate may "
            "lack the updates' time; set --gpubench-steps to a multiple of the steps between them"
        )
    # One update too many or too few is then within the interval.
    if steps % cycle and steps * LEAST_MARGIN < cycle:
        return (
            f"updates every {cycle} steps, and was not measured over whole cycles; set "
            f"--gpubench-steps to a multiple of {cycle}"
        )
    if steps < limits.rarest_cost and not is_exact:
        return (
            f"was too slow for {limits.rarest_cost} measured steps, so the rate may lack a cost "
            "that comes only every so many steps; --gpubench-steps sets the number"
        )
    return None


def _estimate(samples: Samples, limits: Limits, warmup: int | None = None) -> Estimate | None:
    cycle = limits.update_cycle // math.gcd(limits.update_cycle, samples.steps_per_sample)
    return estimate(samples.seconds, samples.items, warmup, _cold_samples(samples, limits), cycle)


def _cold_samples(samples: Samples, limits: Limits) -> int:
    return math.ceil(limits.cold_steps / samples.steps_per_sample)


def _at_ceiling(samples: Samples, limits: Limits) -> bool:
    return samples.steps >= limits.max_steps or _later_half_s(samples) >= limits.max_s / 2


def _is_patient(samples: Samples, limits: Limits) -> bool:
    return _later_half_s(samples) < limits.patience_s / 2


def _waits_for_update(samples: Samples, limits: Limits) -> bool:
    is_early = samples.steps < _MOST_STEPS_FOR_UPDATES
    return limits.awaits_update and is_early and _is_patient(samples, limits)


def _later_half_s(samples: Samples) -> float:
    """Time is judged by the later half, so that a long compilation does not use it up."""
    return sum(samples.seconds[len(samples.seconds) // 2 :])


def _is_settled(found: Estimate, samples: Samples) -> bool:
    spread = found.spread
    return (
        found.warm
        and spread is not None
        and len(samples.seconds) - found.warmup >= _FEWEST_CYCLES * found.period
        and spread.margin <= TARGET_MARGIN
        and spread.slope <= _STEEPEST_SLOPE
        and spread.drift is None
    )
