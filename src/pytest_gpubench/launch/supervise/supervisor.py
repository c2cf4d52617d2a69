"""Runs the replicas of one case side by side. The one place that decides a case has ended."""

from __future__ import annotations

import os
import selectors
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from pytest_gpubench.launch.supervise.job import GRACE_S, LONG_GRACE_S, Job, Rank
from pytest_gpubench.launch.supervise.ranks import Ranks
from pytest_gpubench.protocol import stacks
from pytest_gpubench.protocol.channel import ChannelClosed

_TICK_S = 0.25


class Supervisor:
    """The event loop of one running case.

    It passes each rank's messages to the rank's `Job`, starts all replicas together, and keeps
    them running until every one may stop. Four times a second it also looks for dead ranks, for
    the timeout, and for a failed job whose grace period is over. It only notes on each `Rank`
    what happened. `conclude` decides afterwards which rank is to blame.

    All waiting is done in `selector`, and all times come from `clock`, so a test can script both.
    """

    def __init__(
        self,
        ranks: Ranks,
        on_tick: Callable[[Sequence[Job]], None],
        clock: Callable[[], float] = time.monotonic,
        selector: selectors.BaseSelector | None = None,
    ) -> None:
        self.jobs: list[Job] = []
        self._processes, self._on_tick, self._clock = ranks, on_tick, clock
        self._selector = selector or selectors.DefaultSelector()
        self._timeout_s = self._left_s = self._next_tick = 0.0

    def adopt(self, job: Job, rank: Rank) -> None:
        """Add a rank to its job, and send the rank its assignment."""
        if not job.ranks:
            self.jobs.append(job)
        job.ranks.append(rank)
        self._selector.register(rank.process.channel.socket, selectors.EVENT_READ, (job, rank))
        if rank.process.output is not None:
            self._selector.register(rank.process.output, selectors.EVENT_READ, (None, rank))
        with suppress(ChannelClosed):
            rank.process.channel.send(rank.assignment)

    def run(self, timeout_s: float) -> None:
        """Returns when every rank has finished or has been killed."""
        self.allow(timeout_s)
        self.listen(lambda: False, self._pace)

    def allow(self, timeout_s: float) -> None:
        """Set the timeout. Only the time in `listen` counts towards it."""
        self._timeout_s = self._left_s = timeout_s
        self._next_tick = self._clock() + _TICK_S

    def listen(self, until: Callable[[], bool], pace: Callable[[], None] = lambda: None) -> None:
        """Serve the ranks until the condition holds, or every job is over."""
        deadline = self._clock() + self._left_s
        while not (until() or all(job.is_over for job in self.jobs)):
            for key, _ in self._selector.select(max(self._next_tick - self._clock(), 0)):
                job, rank = key.data
                if job is None:
                    self._read_output(rank)
                elif not rank.reaped:
                    self._read_messages(job, rank)
            pace()
            now = self._clock()
            if now < self._next_tick:
                continue
            self._next_tick = now + _TICK_S
            if now >= deadline:
                deadline = now + self._time_out(self._timeout_s)
            for job in self.jobs:
                self._find_dead_ranks(job)
                if now >= job.deadline and not job.is_over:
                    self._end_grace(job, now)
            self._on_tick(self.jobs)
        self._left_s = deadline - self._clock()

    def _time_out(self, timeout_s: float) -> float:
        """End the late jobs. Returns the time left for the jobs that only waited for them."""
        running = [job for job in self.jobs if not job.is_over]
        late = [job for job in running if not _waits_for_siblings(job)] or running
        ranks = [rank for job in late for rank in job.ranks if not rank.is_over]
        self._ask_for_stacks(ranks)
        for rank in ranks:
            rank.timed_out = True
        for job in late:
            job.broken = True
            self._end(job)
        has_to_measure = any(job.started_at is None for job in running if job not in late)
        return timeout_s if has_to_measure else GRACE_S

    def _end_grace(self, job: Job, now: float) -> None:
        """End a failed job, or extend its grace period while the cause is not known.

        A rank that is busy may be about to skip too, or to tell why the others lost it.
        """
        if not job.has_culprit:
            silent = [rank for rank in job.ranks if not (rank.is_over or rank.verdict)]
            self._ask_for_stacks(silent)
            patient = now < min(rank.left_at for rank in job.ranks) + LONG_GRACE_S
            if patient and not all(rank.waiting for rank in silent):
                job.deadline = now + GRACE_S
                return
        self._end(job)

    def close(self) -> None:
        """End every process of the case, and read the last of their output."""
        try:
            self._processes.kill_all()
            for rank in self._ranks():
                # Bounded, in case a process that could not be ended is still writing.
                for _ in range(64):
                    if not self._read_output(rank):
                        break
        finally:
            self._selector.close()
            for rank in self._ranks():
                rank.process.channel.socket.close()
                if rank.process.output is not None:
                    os.close(rank.process.output)

    def _pace(self) -> None:
        """Start the replicas together, and answer each finished order with the next or a stop."""
        live = [job for job in self.jobs if not job.broken]
        if all(job.is_ready for job in live):
            for job in live:
                if job.started_at is None:
                    job.start()
                    self._processes.sample_faster()
        for job in live:
            while job.needs_answer():
                job.pacer.decide()
                # Every job is asked, since asking starts its leak watch.
                willing = [other.may_stop() for other in live]
                job.answer(stop=all(willing))

    def _read_messages(self, job: Job, rank: Rank) -> None:
        try:
            while (message := rank.process.channel.poll()) is not None:
                job.hear(rank, message)
        except ChannelClosed:
            self._disconnect(job, rank)

    def _read_output(self, rank: Rank) -> bool:
        if rank.process.output is None:
            return False
        try:
            data = os.read(rank.process.output, 1 << 16)
        except BlockingIOError:
            return False
        if data:
            rank.output.add(data)
        else:
            with suppress(KeyError):
                self._selector.unregister(rank.process.output)
        return bool(data)

    def _find_dead_ranks(self, job: Job) -> None:
        """Notice the ranks that died with their channel open.

        A channel stays open in a child that C code forked, and when a node is lost.
        """
        for rank in job.ranks:
            if not rank.is_over and not self._processes.is_running(rank):
                self._read_messages(job, rank)
                if not rank.is_over:
                    self._disconnect(job, rank)

    def _disconnect(self, job: Job, rank: Rank) -> None:
        job.lose(rank)
        if rank.died:
            self._reap(rank)
        else:
            self._selector.unregister(rank.process.channel.socket)

    def _end(self, job: Job) -> None:
        for rank in job.ranks:
            if not rank.is_over:
                self._reap(rank)

    def _reap(self, rank: Rank) -> None:
        self._selector.unregister(rank.process.channel.socket)
        rank.reaped = True
        self._processes.reap(rank)

    def _ask_for_stacks(self, ranks: Sequence[Rank]) -> None:
        self._processes.ask_for_stacks(ranks)
        for rank in ranks:
            rank.waiting = stacks.is_waiting(rank.stack)

    def _ranks(self) -> Iterator[Rank]:
        return (rank for job in self.jobs for rank in job.ranks)


def _waits_for_siblings(job: Job) -> bool:
    """Whether the job only waits for other replicas: to start, or keeping the load on for them."""
    if job.broken or job.stopped:
        return False
    return job.is_ready if job.started_at is None else job.pacer.finished
