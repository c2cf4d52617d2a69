"""torch.compile in a dry run: it captures graphs as it would for a GPU, and generates no kernels.

So its graph breaks and recompilations are the real ones, and a graph's operators run one by one.
"""

from __future__ import annotations

import logging
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from traceback import FrameSummary
from typing import Any

import torch
from torch import fx
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.utils import guard_failures
from torch._dynamo.variables.streams import SymbolicStreamState
from torch.nn.modules.module import _global_forward_pre_hooks
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from pytest_gpubench.rank.predict.step_counter import StepCounter
from pytest_gpubench.results.record import SourceLine

_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+")
_BUILTIN = re.compile(r"trace builtin operator `(\w+)`")
_LONGEST_REASON = 120


class Compiler:
    def __init__(self, counter: StepCounter) -> None:
        self.is_used = self.has_failed = False
        self.last_step = -1
        """The last step in which a graph was compiled."""
        self._counter = counter
        self._breaks: set[tuple[str, int | None]] = set()

    def install(self, own_functions: Iterable[Callable[..., Any]]) -> None:
        """Call this last. The compiler is to leave `own_functions` and the global hooks alone."""
        # The stance also reaches what a decorator compiled when its module was imported.
        torch.compiler.set_stance(force_backend=self._runner_of)
        # As on a CPU: the compiler would take the card's stand-in for a real stream.
        type.__setattr__(SymbolicStreamState, "__init__", _without_streams)
        # Where the compiler fails on the stand-ins, the code runs eagerly, and a note says so.
        torch._dynamo.config.suppress_errors = True
        logging.getLogger("torch._dynamo.convert_frame").addFilter(self._note_failure)
        warnings.filterwarnings("ignore", ".*global hooks on modules")
        hooks = (
            _global_forward_pre_hooks,
            _global_optimizer_pre_hooks,
            _global_optimizer_post_hooks,
        )
        never = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
        for function in (*own_functions, *(hook for kind in hooks for hook in kind.values())):
            if hasattr(function, "__code__"):
                set_code_exec_strategy(function.__code__, never)
        log = InstructionTranslatorBase.log_graph_break

        def log_graph_break(translator: Any, code_options: Any, reason: str, exc: Any) -> None:
            stack = getattr(exc, "real_stack", None) or torch._guards.TracingContext.extract_stack()
            self._note_break(list(stack), _reason_of(exc))
            log(translator, code_options, reason, exc)

        type.__setattr__(InstructionTranslatorBase, "log_graph_break", log_graph_break)

    def _note_failure(self, record: logging.LogRecord) -> bool:
        self.has_failed |= "WON'T CONVERT" in record.getMessage()
        return True

    def _note_break(self, stack: list[FrameSummary], reason: str) -> None:
        """Count a place once, though the compiler meets it again in each function around it."""
        self.is_used = True
        place = (stack[-1].filename, stack[-1].lineno) if stack else ("", None)
        if place not in self._breaks:
            self._breaks.add(place)
            self._counter.of_run[self._line_of(stack)].add("graph_breaks", 1, _gist(reason))

    def _runner_of(self, graph: fx.GraphModule, inputs: object) -> Callable[..., Any]:
        counter = self._counter
        lines = {node: self._line_of(_stack_of(node)) for node in graph.graph.nodes}
        self.is_used, self.last_step = True, counter.done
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
    builtin = _BUILTIN.search(str(error))
    return f"{builtin[1]}()" if builtin else getattr(error, "gb_type", None) or str(error)


def _without_streams(state: Any) -> None:
    state.cur_stream_stack = deque()


def _stack_of(node: fx.Node) -> list[FrameSummary]:
    found = _FRAME.findall(node.meta.get("stack_trace") or "")
    return [FrameSummary(file, int(line), name, lookup_line=False) for file, line, name in found]


def _failed_guard() -> str | None:
    """Why the code that is being compiled could not use its earlier graph."""
    reasons = guard_failures.get(InstructionTranslator.current_tx().f_code)
    return _gist(re.sub(r"^\d+/\d+: ", "", reasons[-1])) if reasons else None


def _gist(reason: str) -> str:
    return reason.strip().partition("\n")[0].partition("  #")[0].strip()[:_LONGEST_REASON]
