"""Runs the two sides of a gate together, in short turns, so that both meet the same noise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_gpubench.launch.supervise.job import Job
from pytest_gpubench.launch.supervise.ranks import Pausable
from pytest_gpubench.launch.supervise.supervisor import Supervisor
from pytest_gpubench.launch.supervise.turn_pacer import TurnPacer


@dataclass(frozen=True)
class TurnLength:
    """The least length of a turn. Both sides get the time that the slower one needs for `steps`."""

    seconds: float
    steps: int


CPU_TURN = TurnLength(seconds=0.01, steps=2)
# A turn starts with an empty queue, as every step does after a new wait for the device. Short
# turns would hide that regression.
GPU_TURN = TurnLength(seconds=0.25, steps=10)


class Contender:
    """One side's jobs. Its processes are stopped, and its timeout rests, while the other runs."""

    def __init__(self, supervisor: Supervisor, processes: Pausable, timeout_s: float) -> None:
        self._supervisor, self._processes = supervisor, processes
        self._jobs: Sequence[Job] = supervisor.jobs
        self.pacers = [job.pacer for job in self._jobs if isinstance(job.pacer, TurnPacer)]
        supervisor.allow(timeout_s)

    @property
    def is_broken(self) -> bool:
        return any(job.broken or job.is_over for job in self._jobs)

    def set_up(self) -> None:
        self._supervisor.listen(lambda: self.is_broken or all(j.is_ready for j in self._jobs))
        self._processes.pause()

    def take_turn(self, seconds: float) -> None:
        # The orders first, so that no worker gets a head start on its rank.
        for job, pacer in zip(self._jobs, self.pacers, strict=True):
            job.give_turn(pacer.turn(seconds))
        self._processes.resume()
        self._supervisor.listen(lambda: self.is_broken or all(j.needs_answer() for j in self._jobs))
        self._processes.pause()

    def end(self, is_measured: bool) -> None:
        """Let the ranks leave their loop and tear down. Unmeasured ones leave it by an error."""
        self._processes.resume()
        for job in self._jobs:
            if is_measured:
                job.answer(stop=True)
            else:
                job.abandon()
        self._supervisor.listen(lambda: False)


def take_turns(sides: Sequence[Contender], length: TurnLength) -> None:
    """Measure sides that are set up, until every job has enough or one has failed."""
    pacers = [pacer for side in sides for pacer in side.pacers]
    while not all(pacer.has_enough for pacer in pacers):
        seconds = max(length.seconds, length.steps * max(pacer.step_s for pacer in pacers))
        for side in sides:
            if any(each.is_broken for each in sides):
                return
            # With a fixed number of steps, one side may be done long before the other.
            if not all(pacer.finished for pacer in side.pacers):
                side.take_turn(seconds)
        for pacer in pacers:
            pacer.decide()
    first_turn = max(pacer.first_warm_turn() for pacer in pacers)
    for pacer in pacers:
        pacer.close(first_turn)


def end(sides: Sequence[Contender]) -> Contender | None:
    """End the sides one after the other. Returns the side that cut the turns short, if any."""
    broken = next((side for side in sides if side.is_broken), None)
    for side in sides:
        side.end(is_measured=broken is None)
    return broken
