"""Two sides of scripted ranks take turns on one fake clock."""

from dataclasses import dataclass
from itertools import groupby
from types import SimpleNamespace

import pytest

from pytest_gpubench.analysis.stats.stopping import PAIRED_LIMITS
from pytest_gpubench.launch.supervise import turns
from pytest_gpubench.launch.supervise.turn_pacer import TurnPacer
from pytest_gpubench.protocol.messages import Progress
from tests.launch import scripted
from tests.launch.scripted import ScriptedRanks, dies, hangs, passes, raised, says


class Side(ScriptedRanks):
    def __init__(self, replicas, time):
        self._time = time
        super().__init__(replicas, kernel_killed=False)

    now = property(lambda self: self._time.now, lambda self, now: setattr(self._time, "now", now))


@dataclass
class Turns:
    sides: list
    broken: int | None

    @property
    def ratio(self):
        first, second = (side.replicas[0].rate.value for side in self.sides)
        return first / second


def play(*sides, timeout_s=100, steps=None, time=None):
    time = time or SimpleNamespace()
    ranks = [Side(replicas, time) for replicas in sides]
    limits = PAIRED_LIMITS["tiny"]
    supervisors = [scripted.supervise(r, lambda n: TurnPacer(n, limits, steps)) for r in ranks]
    contenders = [turns.Contender(s, r, timeout_s) for s, r in zip(supervisors, ranks, strict=True)]
    for contender in contenders:
        contender.set_up()
    turns.take_turns(contenders, turns.CPU_TURN)
    broken = turns.end(contenders)
    for supervisor in supervisors:
        supervisor.close()
    played = [scripted.played(r, s, timeout_s) for s, r in zip(supervisors, ranks, strict=True)]
    return Turns(played, contenders.index(broken) if broken else None)


def steady(seconds, setup_s=0):
    return passes(setup_s, lambda step: seconds)


def test_all_ranks_and_replicas_of_a_side_have_their_turn_together():
    first = [[steady(0.002), steady(0.003)], [steady(0.001), steady(0.001)]]
    found = play(first, [[steady(0.006)] * 2] * 2)
    ends = sorted(
        (end, at)
        for at, side in enumerate(found.sides)
        for rank in side.ranks.values()
        for end in rank.step_ends
    )
    assert len(list(groupby(side for _, side in ends))) > 20
    assert found.ratio == pytest.approx(2)
    for side in found.sides:
        assert side.conclusion.outcome == "ok"
        assert len(side.ranks[0, 0].step_ends) == len(side.ranks[0, 1].step_ends)
        assert not any(rank.most_orders_ahead for rank in side.ranks.values())


@pytest.mark.parametrize("busy_from_s", [0.05, 0.15, 0.25])
def test_a_neighbour_that_comes_slows_both_sides_alike(busy_from_s):
    time = SimpleNamespace()

    def side(seconds):
        return [[passes(step_s=lambda _: seconds * (2 if time.now > busy_from_s else 1))]]

    assert play(side(0.001), side(0.0011), time=time).ratio == pytest.approx(1.1, rel=0.04)


def test_one_sides_warm_up_is_left_out_of_both():
    warming = passes(step_s=lambda step: 0.004 if step < 25 else 0.002)
    found = play([[warming]], [[steady(0.002)]])
    assert found.ratio == pytest.approx(1)
    assert found.sides[1].replicas[0].rate.warmup_steps >= 25


def test_a_cost_that_comes_every_few_steps_is_measured_in_whole_cycles():
    cycling = passes(step_s=lambda step: 0.006 if step % 5 == 4 else 0.001)
    warming = passes(step_s=lambda step: 0.004 if step < 23 else 0.002)
    assert play([[cycling]], [[warming]]).ratio == pytest.approx(1)


def test_fixed_steps_hold_on_both_sides():
    found = play([[steady(0.001)]], [[steady(0.02)]], steps=7)
    assert [side.replicas[0].rate.measured_steps for side in found.sides] == [7, 7]
    assert all(len(side.ranks[0, 0].step_ends) < 30 for side in found.sides)


def test_a_wait_is_not_charged_to_the_timeout():
    found = play([[steady(0.2, setup_s=5)]], [[steady(0.2, setup_s=5)]], timeout_s=9)
    assert [side.conclusion.outcome for side in found.sides] == ["ok", "ok"]
    assert found.sides[0].ended_at > 14


@pytest.mark.parametrize("at", [0, 1])
@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        (dies(-11), "crashed"),
        (says(raised()), "error"),
        (says(scripted.SKIPPED), "skipped"),
        (hangs(), "timeout"),
        (hangs(step=9), "timeout"),
    ],
)
def test_a_side_that_does_not_pass_ends_the_turns_and_the_other_tears_down(script, outcome, at):
    sides = [[[steady(0.002)]]]
    sides.insert(at, [[script]])
    found = play(*sides, timeout_s=5)
    assert (found.broken, found.sides[at].conclusion.outcome) == (at, outcome)
    assert found.sides[1 - at].ranks[0, 0].killed_at is None


@pytest.mark.parametrize(
    ("first_s", "first_items", "gains"),
    [(0.003, 8, False), (0.001, 8, False), (0.009, 8, False), (1e-4, 8, True), (0.003, 24, True)],
)
def test_a_first_step_that_gains_from_the_wait_is_noticed(first_s, first_items, gains):
    pacer, done = TurnPacer(1, PAIRED_LIMITS["tiny"], None), 0
    for _ in range(10):
        until = pacer.turn(0.01).until
        rest = until - done - 1
        seconds, items = [first_s, *[0.003] * rest], [first_items, *[8] * rest]
        pacer.add(0, Progress(ends=[*range(done + 1, until + 1)], seconds=seconds, items=items))
        pacer.decide()
        done = until
    assert pacer.gains_from_waiting() is gains
