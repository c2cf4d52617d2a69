"""Runs the replicas of one case side by side. The one place that decides a case has ended."""

from __future__ import annotations

import os
import selectors
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import psutil

from pytest_gpubench.launch.channel import ChannelClosed
from pytest_gpubench.launch.job import GRACE_S, Job, Rank
from pytest_gpubench.launch.messages import STACK_SIGNAL
from pytest_gpubench.launch.template import Template, TemplateLost

_TICK_S = 0.25
# A rank writes its stacks from the signal handler itself, so this only has to cover scheduling.
_STACK_WAIT_S = 0.3


class Supervisor:
    """It signals only ranks that it has not had reaped, whose pids nobody else can have."""

    def __init__(
        self,
        template: Template,
        on_start: Callable[[], None],
        on_tick: Callable[[Sequence[Job]], None],
    ) -> None:
        self.jobs: list[Job] = []
        self._template, self._on_start, self._on_tick = template, on_start, on_tick
        self._selector = selectors.DefaultSelector()

    def adopt(self, job: Job, rank: Rank) -> None:
        if not job.ranks:
            self.jobs.append(job)
        job.ranks.append(rank)
        self._selector.register(rank.process.channel.socket, selectors.EVENT_READ, (job, rank))
        self._selector.register(rank.process.output, selectors.EVENT_READ, (None, rank))
        with suppress(ChannelClosed):
            rank.process.channel.send(rank.assignment)

    def run(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        next_tick = time.monotonic() + _TICK_S
        overdue = False
        while not all(job.is_over for job in self.jobs):
            for key, _ in self._selector.select(max(next_tick - time.monotonic(), 0)):
                job, rank = key.data
                if job is None:
                    self._read_output(rank)
                elif not rank.reaped:
                    self._read_messages(job, rank)
            self._pace()
            if (now := time.monotonic()) < next_tick:
                continue
            next_tick = now + _TICK_S
            if now >= deadline:
                # A replica that is only keeping the load on for a hung one has its result.
                self._time_out([job for job in self.jobs if overdue or not _keeps_load(job)])
                deadline, overdue = now + GRACE_S, True
            for job in self.jobs:
                self._check_pulse(job)
                if now >= job.deadline:
                    self._end(job)
            self._on_tick(self.jobs)

    def _time_out(self, jobs: Sequence[Job]) -> None:
        late = [rank for job in jobs for rank in job.ranks if not rank.is_over]
        for rank in late:
            rank.timed_out = True
            with suppress(ProcessLookupError):
                os.kill(rank.process.pid, STACK_SIGNAL)
        if late:
            time.sleep(_STACK_WAIT_S)
        for job in jobs:
            job.broken = True
            self._end(job)

    def close(self) -> None:
        """End every process of the case, and read the last of their output."""
        try:
            with suppress(TemplateLost):
                self._template.sweep()
            for rank in self._ranks():
                # Bounded, in case a process that could not be ended is still writing.
                for _ in range(64):
                    if not self._read_output(rank):
                        break
        finally:
            self._selector.close()
            for rank in self._ranks():
                rank.process.channel.socket.close()
                os.close(rank.process.output)

    def _pace(self) -> None:
        live = [job for job in self.jobs if not job.broken]
        if all(job.is_ready for job in live):
            for job in live:
                if job.started_at is None:
                    job.start()
                    self._on_start()
        for job in live:
            while job.needs_answer():
                job.pacer.decide()
                job.answer(stop=all(other.pacer.finished for other in live))

    def _read_messages(self, job: Job, rank: Rank) -> None:
        try:
            while (message := rank.process.channel.poll()) is not None:
                job.hear(rank, message)
        except ChannelClosed:
            self._bury(job, rank)

    def _read_output(self, rank: Rank) -> bool:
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

    def _check_pulse(self, job: Job) -> None:
        """A child that C code forked can keep a dead rank's channel open."""
        for rank in job.ranks:
            if not rank.is_over and not _is_alive(rank.process.pid):
                self._read_messages(job, rank)
                if not rank.is_over:
                    self._bury(job, rank)

    def _bury(self, job: Job, rank: Rank) -> None:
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
        rank.exit_code = self._template.reap(rank.process.pid)

    def _ranks(self) -> Iterator[Rank]:
        return (rank for job in self.jobs for rank in job.ranks)


def _keeps_load(job: Job) -> bool:
    return job.pacer.finished and not job.stopped and not job.broken


def _is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
