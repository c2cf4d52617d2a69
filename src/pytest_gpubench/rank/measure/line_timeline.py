"""Notes which line of the user's runs when, so that a profiler's events can be given their lines.

torch's own `with_stack` names only a function's first line, and a mode or a hook around each
operator would make compiled code compile again.
"""

from __future__ import annotations

import sys
import time
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from pytest_gpubench.rank.measure.stack_sampler import Place, locate
from pytest_gpubench.rank.measure.user_lines import is_users

# No profiled operator is this quick. Forgetting such lines bounds the memory of a hot Python loop.
_SHORTEST_NS = 2_000


class LineTimeline:
    def __init__(self) -> None:
        self._starts_ns = [0]
        self._places: list[Place] = [None]

    def at(self, time_ns: float) -> Place:
        """The line that was running at a time of `time.time_ns`."""
        return self._places[bisect_right(self._starts_ns, time_ns) - 1]

    @contextmanager
    def recording(self) -> Iterator[None]:
        frame: FrameType | None = sys._getframe()
        while frame:
            if is_users(frame.f_code.co_filename):
                frame.f_trace = self._on_event
            frame = frame.f_back
        earlier = sys.gettrace()
        self._add(locate(sys._getframe())[0])
        sys.settrace(self._on_event)
        try:
            yield
        finally:
            sys.settrace(earlier)

    def _on_event(self, frame: FrameType, event: str, _: object) -> Any:
        code = frame.f_code
        if not is_users(code.co_filename):
            return None
        if event == "return":
            self._add(locate(frame.f_back)[0])
        else:
            self._add((code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name))
        return self._on_event

    def _add(self, place: Place) -> None:
        now = time.time_ns()
        if now - self._starts_ns[-1] < _SHORTEST_NS:
            self._starts_ns[-1], self._places[-1] = now, place
        else:
            self._starts_ns.append(now)
            self._places.append(place)
