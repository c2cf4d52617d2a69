"""torch.compile in a dry run: it captures graphs as it would for a GPU, and generates no kernels.

So its graph breaks and recompilations are the real ones, and a graph's operators run one by one.
"""

from __future__ import annotations

import logging
import re
import warnings
from collections import deque
from collections.abc import Callable
from functools import wraps
from traceback import FrameSummary
from typing import Any

import torch
from torch import fx

from pytest_gpubench.rank.predict.step_counter import StepCounter
from pytest_gpubench.results.record import SourceLine

_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+")
_LONGEST_REASON = 120


class Compiler:
    def __init__(self, counter: StepCounter, hidden: list[Callable[..., Any]]) -> None:
        """`hidden` are the dry run's own functions, which the compiler is never to enter."""
        self.is_used = self.has_failed = False
        self.last_step = -1
        """The last step in which a graph was compiled."""
        self._counter, self._hidden = counter, hidden
        self._breaks: set[tuple[str, int | None]] = set()

    def install(self) -> None:
        real = torch.compile

        def compile(model: Any = None, *, fullgraph: bool = False, **options: Any) -> Any:
            if not self.is_used:
                self.is_used = True
                self._watch()
            kept = {name: options[name] for name in ("dynamic", "disable") if name in options}
            return real(model, fullgraph=fullgraph, backend=self._backend, **kept)

        self._backend = self._runner_of
        vars(torch)["compile"] = compile

    def _watch(self) -> None:
        # Importing the compiler takes a second, which only a compiled case pays.
        from torch._C._dynamo.eval_frame import set_code_exec_strategy
        from torch._dynamo import config
        from torch._dynamo.symbolic_convert import InstructionTranslatorBase
        from torch._dynamo.types import FrameAction, FrameExecStrategy
        from torch._dynamo.variables.streams import SymbolicStreamState

        # As on a CPU: it would take the card's stand-in for a real stream.
        type.__setattr__(SymbolicStreamState, "__init__", _without_streams)
        # Where the compiler fails on the stand-ins, the code runs eagerly, and a note says so.
        config.suppress_errors = True
        logging.getLogger("torch._dynamo.convert_frame").addFilter(self._note_failure)
        for function in self._hidden:
            never = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
            set_code_exec_strategy(function.__code__, never)
        log = InstructionTranslatorBase.log_graph_break

        @wraps(log)
        def log_graph_break(translator: Any, code_options: Any, reason: str, exc: Any) -> None:
            stack = getattr(exc, "real_stack", None) or torch._guards.TracingContext.extract_stack()
            self._note_break(list(stack), _reason_of(exc))
            log(translator, code_options, reason, exc)

        type.__setattr__(InstructionTranslatorBase, "log_graph_break", log_graph_break)
        warnings.filterwarnings("ignore", ".*global hooks on modules")

    def _note_failure(self, record: logging.LogRecord) -> bool:
        self.has_failed |= "WON'T CONVERT" in record.getMessage()
        return True

    def _note_break(self, stack: list[FrameSummary], reason: str) -> None:
        """Count a place once, though the compiler meets it again in each function around it."""
        place = (stack[-1].filename, stack[-1].lineno) if stack else ("", None)
        if place not in self._breaks:
            self._breaks.add(place)
            self._counter.of_run[self._line_of(stack)].add("graph_breaks", 1, _gist(reason))

    def _runner_of(self, graph: fx.GraphModule, inputs: object) -> Callable[..., Any]:
        counter = self._counter
        lines = {node: self._line_of(_stack_of(node)) for node in graph.graph.nodes}
        self.last_step = counter.done
        if counter.done:
            calls = (line for node, line in lines.items() if node.op.startswith("call"))
            first = next(calls, counter.origins.current())
            counter.of_run[first].add("recompilations", 1, _failed_guard())

        class Runner(fx.Interpreter):
            def run_node(self, node: fx.Node) -> Any:
                outer, counter.origins.in_graph = counter.origins.in_graph, lines[node]
                try:
                    return super().run_node(node)
                finally:
                    counter.origins.in_graph = outer

        def run(*args: Any) -> Any:
            runner = Runner(graph)
            runner.extra_traceback = False
            try:
                return runner.run(*args)
            finally:
                runner.env.clear()

        return run

    def _line_of(self, stack: list[FrameSummary]) -> SourceLine:
        for frame in stack:
            frame.name = _RESUMED.sub(r"\1", frame.name)
        return self._counter.origins.of_stack(stack) or self._counter.origins.current()


def _reason_of(error: BaseException) -> str:
    """The kind of a graph break. One such as "graph break in loop" comes from an earlier one."""
    cause = error.__cause__ or error.__context__
    if cause and hasattr(cause, "gb_type"):
        return _reason_of(cause)
    return getattr(error, "gb_type", None) or str(error)


def _without_streams(state: Any) -> None:
    state.cur_stream_stack = deque()


def _stack_of(node: fx.Node) -> list[FrameSummary]:
    found = _FRAME.findall(node.meta.get("stack_trace") or "")
    return [FrameSummary(file, int(line), name, lookup_line=False) for file, line, name in found]


def _failed_guard() -> str | None:
    """Why the code that is being compiled could not use its earlier graph."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.utils import guard_failures

    reasons = guard_failures.get(InstructionTranslator.current_tx().f_code)
    return _gist(re.sub(r"^\d+/\d+: ", "", reasons[-1])) if reasons else None


def _gist(reason: str) -> str:
    return reason.strip().partition("\n")[0].partition("  #")[0].strip()[:_LONGEST_REASON]
