"""Finds the memory and the autograd graphs that every step leaves behind, and who keeps them."""

from __future__ import annotations

import gc
import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from types import FrameType
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

from pytest_gpubench.rank.measure.user_lines import NOWHERE, is_users
from pytest_gpubench.rank.predict.origins import Origins
from pytest_gpubench.rank.predict.tally import Tally
from pytest_gpubench.rank.predict.timeline import Timeline
from pytest_gpubench.results.record import SourceLine

_ROUNDS = 3
"""Growth must last for this many cycles of steps. A variable may hold an earlier step's tensor."""
_KEY = "gpubench step"


class _Token:
    """Stands in the metadata of one step's autograd nodes, and so lives while any of them does."""


@dataclass(frozen=True)
class _Level:
    """What was alive at the end of a step."""

    bytes_by_line: Counter[SourceLine]
    graphs: int

    @property
    def bytes(self) -> int:
        return self.bytes_by_line.total()


class Kept:
    def __init__(self, timeline: Timeline, origins: Origins) -> None:
        self._timeline, self._origins = timeline, origins
        self._levels: list[_Level] = []
        self._cycle = 1
        self._token: _Token | None = None
        self._tokens: weakref.WeakSet[_Token] = weakref.WeakSet()
        self._first_nodes = [0]
        """For each step, the sequence number of its first autograd node."""
        self._last_used = NOWHERE
        self._carrier: SourceLine | None = None
        """The line that computes with a graph of the step before, as `total += loss` does."""
        self._appender: SourceLine | None = None
        """The line that puts a tensor of the device in a list."""

    def begin_step(self) -> None:
        self._token = _Token()
        self._tokens.add(self._token)
        self._first_nodes.append(torch._C._autograd._get_sequence_nr())

    def end_step(self) -> None:
        self._token = None
        self._levels.append(self._level())

    def see(self, inputs: Sequence[torch.Tensor]) -> None:
        if self._token is None:
            return
        for tensor in inputs:
            # Asking a view for its node may run operators, under a lock.
            node: Any = tensor.grad_fn if tensor.requires_grad and not tensor._is_view() else None
            if node is None:
                continue
            if node._sequence_nr() >= self._first_nodes[-1]:
                node.metadata[_KEY] = self._token
                if torch._C._current_autograd_node() is None:
                    self._last_used = self._timeline.line
            elif node._sequence_nr() >= self._first_nodes[-2] and torch.is_grad_enabled():
                self._carrier = self._timeline.line

    def may_grow(self, cycle: int) -> bool:
        """Whether more steps must show if something grows with every `cycle` steps."""
        self._cycle = cycle
        if self._growth() != (0, 0):
            self.collect_garbage()
        return self._growth() != (0, 0)

    def collect_garbage(self) -> None:
        """Take the last step's level again, without what only reference cycles hold."""
        gc.collect()
        self._levels[-1] = self._level()

    @contextmanager
    def watching_lists(self) -> Iterator[None]:
        """Look for the user's line that appends tensors to a list, since that runs no operator."""
        lengths: dict[tuple[SourceLine, int], int] = {}

        def on_call(frame: FrameType, event: str, called: Any) -> None:
            if event != "c_return" or called.__name__ not in ("append", "extend"):
                return
            container = called.__self__
            if not (isinstance(container, list) and is_users(frame.f_code.co_filename)):
                return
            if any(type(leaf) is FakeTensor for leaf in tree_leaves(container[-1:])):
                line, step = self._origins.of_frame(frame), len(self._levels)
                lengths[line, step] = len(container)
                # A list that is new in each step is never longer than in an earlier one.
                if len(container) > lengths.get((line, step - self._cycle), len(container)):
                    self._appender = line

        profiler = sys.getprofile()
        sys.setprofile(on_call)
        try:
            yield
        finally:
            sys.setprofile(profiler)

    def add_to(self, tallies: Mapping[SourceLine, Tally]) -> None:
        size, graphs = self._growth()
        keeper = self._appender or self._carrier
        if graphs:
            tallies[keeper or self._last_used].add("kept_graphs", graphs / self._cycle)
        if size:
            before, after = self._compared()[-2:]
            grown = after.bytes_by_line - before.bytes_by_line
            tallies[keeper or max(grown, key=grown.__getitem__)].add(
                "kept_bytes", size / self._cycle
            )

    def _level(self) -> _Level:
        return _Level(self._timeline.live_by_line(), len(self._tokens))

    def _compared(self) -> list[_Level]:
        """The levels at the ends of the last cycles."""
        return self._levels[:: -self._cycle][: _ROUNDS + 1][::-1]

    def _growth(self) -> tuple[int, int]:
        """The bytes and the graphs that each of the last cycles has added, at the least."""
        cycles = list(pairwise(self._compared()))
        size = min((after.bytes - before.bytes for before, after in cycles), default=0)
        graphs = min((after.graphs - before.graphs for before, after in cycles), default=0)
        return max(size, 0), max(graphs, 0)
