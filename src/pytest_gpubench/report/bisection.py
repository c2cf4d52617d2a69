"""The commit that `--gpubench-bisect` found, in words."""

from __future__ import annotations

from pytest_gpubench.base.text import abridged, plural
from pytest_gpubench.results.record import Bisection, Commit

_MOST_LISTED = 5


def finding(bisection: Bisection) -> str:
    """One sentence: the commit, the commits that may hide it, or why there is none."""
    if not bisection.suspects:
        return f"No commit was found: {bisection.reason}"
    cost = f"({plural(bisection.comparisons, 'comparison')})"
    *earlier, last = bisection.suspects
    if not earlier:
        return f"First regressed {'at' if last.hash else 'in'} {_name(last)} {cost}"
    listed = ", ".join(abridged([_name(commit) for commit in earlier[::-1]], _MOST_LISTED))
    why = f": {bisection.reason}" if bisection.reason else ""
    return (
        f"First regressed in one of {len(bisection.suspects)} commits {cost}: {_name(last)}, "
        f"or before it {listed}. The earlier ones could not be judged{why}"
    )


def place_of_comparison(bisection: Bisection) -> str:
    """Which two versions the bisection's own comparison is of."""
    last = bisection.suspects[-1]
    place = f"At {last.hash[:12]}" if last.hash else "In the working tree"
    if bisection.fork_point:
        return f"{place}, against the fork point {bisection.fork_point[:12]}"
    return place


def _name(commit: Commit) -> str:
    return f'{commit.hash[:12]} "{commit.subject}"' if commit.hash else "the uncommitted changes"
