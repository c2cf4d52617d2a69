"""Seeded properties of the search for the first bad commit."""

import random

import pytest

from pytest_gpubench.analysis.commit_search import MOST_UNKNOWN, first_bad


def line(count):
    return {str(at): [str(at - 1)] for at in range(count)}


def with_merges(rng, count):
    """Branches that fork anywhere, also at the base, and are all merged in the end."""
    parents, tips = {}, ["base"]
    while len(parents) + len(tips) - 1 < count or len(tips) > 1:
        is_ending = len(parents) + len(tips) - 1 >= count
        rng.shuffle(tips)
        if len(tips) > 1 and (is_ending or rng.random() < 0.15):
            own = [tips.pop(), tips.pop()]
        elif parents and rng.random() < 0.15:
            own = [rng.choice(["base", *parents])]
        else:
            own = [tips.pop()]
        tips.append(str(len(parents)))
        parents[tips[-1]] = own
    return parents


def search(parents, culprit, broken=()):
    bad, tested = {culprit}, []
    for commit, own in parents.items():
        if bad.intersection(own):
            bad.add(commit)

    def test(commit):
        tested.append(commit)
        if commit in broken:
            return "unknown"
        return "bad" if commit in bad else "good"

    suspects = first_bad(parents, test)
    assert len(set(tested)) == len(tested)
    assert suspects[-1] in bad
    return suspects, tested


@pytest.mark.parametrize(("count", "most"), [(1, 0), (2, 1), (64, 6), (65, 7)])
def test_every_commit_of_a_line_is_found_in_the_fewest_tests(count, most):
    for culprit in line(count):
        suspects, tested = search(line(count), culprit)
        assert suspects == [culprit]
        assert len(tested) <= most


def test_any_of_64_commits_with_merges_is_found_in_eight_tests():
    rng = random.Random(1)
    for _ in range(20):
        parents = with_merges(rng, 64)
        for culprit in parents:
            suspects, tested = search(parents, culprit)
            assert suspects == [culprit]
            assert len(tested) <= 8


def test_commits_that_cannot_run_never_clear_the_culprit():
    rng = random.Random(2)
    for _ in range(300):
        parents = with_merges(rng, 40)
        culprit, broken = rng.choice(list(parents)), rng.sample(list(parents), 8)
        suspects, _ = search(parents, culprit, broken)
        assert culprit in suspects
        assert set(suspects[:-1]) <= set(broken)


def test_a_long_broken_stretch_away_from_the_culprit_costs_few_tests():
    suspects, tested = search(line(64), "55", broken=set(map(str, range(15, 45))))
    assert suspects == ["55"]
    assert len(tested) <= 9


def test_the_range_is_the_broken_commits_before_the_first_bad_one_that_runs():
    assert search(line(64), "31", broken={"30", "31"})[0] == ["30", "31", "32"]


def test_the_search_gives_up_where_nothing_runs():
    suspects, tested = search(line(1000), "500", broken=set(line(1000)))
    assert (len(suspects), len(tested)) == (1000, MOST_UNKNOWN)
