"""Finds the user's line behind the operator that is running, forward or backward."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from traceback import FrameSummary
from types import FrameType

import torch

from pytest_gpubench.rank.measure.user_lines import NOWHERE, UserLines, is_users
from pytest_gpubench.results.record import SourceLine

_STARTS_BACKWARD = torch.autograd.graph._engine_run_backward.__code__


class Origins:
    def __init__(self, lines: UserLines) -> None:
        self.in_graph: SourceLine | None = None
        """The line of the compiled graph's node that is running, which has no frame of its own."""
        self._lines = lines
        self._forward: dict[int, tuple[SourceLine, bool]] = {}
        """By the sequence number of an autograd node: its line, and whether that was compiled."""

    def of_operator(self) -> tuple[SourceLine, bool]:
        """The running operator's line, and whether the operator is in compiled code."""
        node = torch._C._current_autograd_node()
        if self.in_graph:
            origin = self.in_graph, True
        elif node is None:
            origin = self.current(), False
        else:
            # A hook, a custom backward or a recomputed block has frames of its own.
            line, compiled = self._forward.get(node._sequence_nr(), (None, False))
            origin = self._innermost(in_backward=True) or line or self.current(), compiled
        # Autograd makes an operator's node before the operator runs.
        self._forward.setdefault(torch._C._autograd._get_sequence_nr() - 1, origin)
        return origin

    def current(self) -> SourceLine:
        """The user's innermost line on the stack."""
        return self._innermost(in_backward=False) or NOWHERE

    def of_frame(self, frame: FrameType) -> SourceLine:
        return self._lines.at(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)

    def of_stack(self, stack: Iterable[FrameSummary]) -> SourceLine | None:
        """The user's innermost line in a stack that the compiler has traced."""
        for frame in reversed(list(stack)):
            if is_users(frame.filename) and frame.lineno:
                return self._lines.at(frame.filename, frame.lineno, frame.name)
        return None

    def _innermost(self, in_backward: bool) -> SourceLine | None:
        frame: FrameType | None = sys._getframe(1)
        while frame and not (in_backward and frame.f_code is _STARTS_BACKWARD):
            if is_users(frame.f_code.co_filename) and frame.f_lineno:
                return self.of_frame(frame)
            frame = frame.f_back
        return None
