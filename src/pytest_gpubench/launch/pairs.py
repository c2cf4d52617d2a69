"""Starts both sides of a gate on the same devices, and measures them in turns."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

from pytest_gpubench.analysis.stats.stopping import Limits
from pytest_gpubench.launch.supervise import turns
from pytest_gpubench.launch.supervise.conclusion import Conclusion
from pytest_gpubench.launch.supervise.launcher import Launcher
from pytest_gpubench.launch.supervise.local_ranks import LocalRanks
from pytest_gpubench.launch.supervise.status_line import StatusLine
from pytest_gpubench.launch.supervise.turns import Contender


@dataclass(frozen=True)
class Pair:
    conclusions: Sequence[Conclusion]
    """In the order of the sides."""
    problem: str | None
    """Why the conclusions say nothing about the sides' code."""


def run(
    sides: Sequence[tuple[Launcher, AbstractContextManager[LocalRanks]]],
    limits: Limits,
    live: StatusLine,
    on_cards: bool,
) -> Pair:
    """Measure the sides in turns. On return or error, every process of both has ended."""
    started, contenders = [], []
    # Closing one side ends all that its fork server has started, so both close at the end.
    with ExitStack() as stack:
        for launcher, opener in sides:
            ranks = stack.enter_context(opener)
            supervisor = stack.enter_context(launcher.started(ranks, limits, live))
            started.append((launcher, ranks, supervisor))
            contenders.append(Contender(supervisor, ranks, launcher.timeout_s))
            # A setup may choose kernels by timing them, so it has a card to itself.
            if on_cards:
                contenders[-1].set_up()
        for contender in contenders:
            contender.set_up()
        turns.take_turns(contenders, turns.GPU_TURN if on_cards else turns.CPU_TURN)
        broken = turns.end(contenders)
    conclusions = [launcher.concluded(ranks, done) for launcher, ranks, done in started]
    suspects = [conclusions[contenders.index(broken)]] if broken else conclusions
    for conclusion in suspects:
        if conclusion.outcome != "ok":
            cause = conclusion.message.partition("\n")[0]
            return Pair(conclusions, f"a side did not pass beside the other ({cause})")
    if any(pacer.gains_from_waiting() for each in contenders for pacer in each.pacers):
        return Pair(conclusions, "its steps are faster after a wait")
    return Pair(conclusions, None)
