"""Bisection over a graph of commits: which to test next, and which are left to blame."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

Finding = Literal["good", "bad", "unknown"]

MOST_UNKNOWN = 12
"""The search gives up after this many commits that could not be judged."""


def first_bad(parents: Mapping[str, Sequence[str]], test: Callable[[str], Finding]) -> list[str]:
    """The commits that may be the first bad one, oldest first. The last of them is bad.

    `parents` lists each commit after its parents, and ends with one that is known to be bad.
    A parent that it does not list is good. There are several suspects only if `test` could not
    judge some commits. No commit is tested twice.
    """
    commits = list(parents)
    ancestry = _ancestry(parents)
    bad = len(commits) - 1
    suspects, unknown = ancestry[bad], set[int]()
    while len(unknown) < MOST_UNKNOWN:
        at = _next(ancestry, suspects, bad, unknown)
        if at is None:
            break
        finding = test(commits[at])
        if finding == "bad":
            bad, suspects = at, suspects & ancestry[at]
        elif finding == "good":
            suspects &= ~ancestry[at]
        else:
            unknown.add(at)
    return [commit for at, commit in enumerate(commits) if suspects >> at & 1]


def _ancestry(parents: Mapping[str, Sequence[str]]) -> list[int]:
    """For each commit, a bit for itself and for each of its ancestors, by their places."""
    found: dict[str, int] = {}
    for at, (commit, own) in enumerate(parents.items()):
        found[commit] = 1 << at
        for parent in own:
            found[commit] |= found.get(parent, 0)
    return list(found.values())


def _next(ancestry: Sequence[int], suspects: int, bad: int, unknown: set[int]) -> int | None:
    """The suspect that divides the others most evenly; None if all have been tested.

    Commits that cannot run come in stretches, so the choice also keeps away from those.
    """
    # How many suspects would be left if this one were bad.
    depths = {
        at: (ancestors & suspects).bit_count()
        for at, ancestors in enumerate(ancestry)
        if suspects >> at & 1
    }
    tested = {bad, *unknown}
    avoided = {0, *(depth for at, depth in depths.items() if at in tested)}

    def distance(at: int) -> int:
        return min(abs(depths[at] - depth) for depth in avoided)

    return max((at for at in depths if at not in tested), key=distance, default=None)
