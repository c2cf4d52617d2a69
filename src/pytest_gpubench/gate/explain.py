"""Finds the causes of a timed regression, by profiling each side once more in fresh processes."""

from __future__ import annotations

from collections.abc import Callable

from pytest_gpubench.analysis import profile_causes
from pytest_gpubench.analysis.profile_causes import Slowdown
from pytest_gpubench.base.errors import UserError
from pytest_gpubench.cases.mode import Mode
from pytest_gpubench.forkserver.client import ForkServerLost
from pytest_gpubench.launch.supervise.conclusion import Conclusion
from pytest_gpubench.results.record import Cause, Comparison

# A slowdown of 10% needs this long to stand out among the samples. Twice that needs a quarter.
_SAMPLING_S = 0.5
_SHORTEST_S, _LONGEST_S = 0.02, 1.0


def causes_of(
    found: Comparison, run_base: Callable[[Mode], Conclusion], run_new: Callable[[Mode], Conclusion]
) -> tuple[Cause, ...]:
    """The causes of more time or memory. A profile that fails is only mentioned."""
    time = found.time if found.time and found.time.verdict == "regressed" else None
    memory = found.memory if found.memory and found.memory.verdict == "regressed" else None
    if not (time or memory):
        return ()
    sampling_s = min(_SAMPLING_S * (0.1 / time.value) ** 2, _LONGEST_S) if time else 0
    mode = Mode(purpose="profile", sampling_s=max(sampling_s, _SHORTEST_S))
    try:
        base, new = run_base(mode), run_new(mode)
    except (UserError, ForkServerLost) as error:
        return _failed(str(error))
    if not (base.profile and new.profile and base.outcome == new.outcome == "ok"):
        return _failed(new.message or base.message)
    causes: tuple[Cause, ...] = ()
    if time and found.new:
        new_s = _items_a_step(new) / found.new.perf
        slowdown = Slowdown(
            new_s / (1 + time.value), new_s, _items_a_step(new) / _items_a_step(base)
        )
        causes += profile_causes.of_time(base.profile, new.profile, slowdown)
    if memory:
        causes += profile_causes.of_memory(base.profile, new.profile, memory.value * 2**20)
    return causes


def _items_a_step(passed: Conclusion) -> float:
    replica = passed.result.replicas[0]
    assert replica.rate, "a replica that passed has a rate"
    first = replica.rate.warmup_steps // replica.samples.steps_per_sample
    return sum(replica.samples.items[first:]) / replica.rate.measured_steps


def _failed(message: str) -> tuple[Cause, ...]:
    why = message.partition("\n")[0].rstrip(".") or "a side gave no profile"
    return (Cause(text=f"The cause is unknown, since profiling failed: {why}."),)
