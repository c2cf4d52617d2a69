"""Finds each line of a baseline again in the new code, where it may be moved or edited."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping

from pytest_gpubench.results.record import SourceLine

Operators = Mapping[SourceLine, Mapping[str, float]]
"""For each line, how often it calls each operator."""
_Pairs = dict[SourceLine, SourceLine]


def earlier_lines(base: Operators, new: Operators) -> _Pairs:
    """For each new line that has one, the baseline's line that it stands for."""
    pairs: _Pairs = {}
    _pair_equal(base, new, pairs, lambda line, _: (line.file, line.function, line.digest))
    _pair_equal(base, new, pairs, lambda line, _: line.digest)
    _pair_equal(base, new, pairs, lambda _, calls: frozenset(calls.items()) or object())
    _pair_similar(base, new, pairs)
    return pairs


def _pair_equal(
    base: Operators,
    new: Operators,
    pairs: _Pairs,
    key: Callable[[SourceLine, Mapping[str, float]], Hashable],
) -> None:
    """Pair the lines that are left and have the same key, in the order of their files."""
    old_left, new_left = _unpaired(base, new, pairs)
    waiting: defaultdict[Hashable, deque[SourceLine]] = defaultdict(deque)
    for line in old_left:
        waiting[key(line, base[line])].append(line)
    for line in new_left:
        candidates = waiting[key(line, new[line])]
        if candidates:
            pairs[line] = candidates.popleft()


def _pair_similar(base: Operators, new: Operators, pairs: _Pairs) -> None:
    """Pair edited lines of one function: those that share most operators, then the nearest."""
    old_left, new_left = _unpaired(base, new, pairs)
    candidates = [
        (line, old)
        for line in new_left
        for old in old_left
        if (old.file, old.function) == (line.file, line.function)
    ]

    def distance(pair: tuple[SourceLine, SourceLine]) -> tuple[int, int]:
        line, old = pair
        return -len(new[line].keys() & base[old].keys()), abs(line.line - old.line)

    taken = set()
    for line, old in sorted(candidates, key=distance):
        if line not in pairs and old not in taken:
            pairs[line] = old
            taken.add(old)


def _unpaired(
    base: Operators, new: Operators, pairs: _Pairs
) -> tuple[list[SourceLine], list[SourceLine]]:
    def in_order(lines: set[SourceLine]) -> list[SourceLine]:
        return sorted(lines, key=lambda line: (line.file, line.line))

    return in_order(base.keys() - pairs.values()), in_order(new.keys() - pairs.keys())
