"""Every use of torch's private API in a measured run. tests/rank fails when one moves."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

# torch's default for one piece of code.
_RECOMPILES = 8
# The Python functions below which a backward pass and a compilation run, as a stack names them.
BACKWARD_FUNCTION, COMPILER_FUNCTION = "_engine_run_backward", "compile_inner"
# Starts the name of each autograd node's event in a profile.
BACKWARD_EVENT = "autograd::engine::evaluate_function"


def graphs_compiled() -> int:
    """The number of graphs compiled so far, read without the compiler's slow import."""
    utils = sys.modules.get("torch._dynamo.utils")
    return int(utils.counters["stats"]["unique_graphs"]) if utils else 0


def gave_up_compiling() -> bool:
    """Whether some code has reached the limit on recompiles, and runs eagerly from then on."""
    utils = sys.modules.get("torch._dynamo.utils")
    reasons = utils.counters["unimplemented"] if utils else ()
    return any(re.search("(recompile|cache_size).limit", reason) for reason in reasons)


def allow_recompiles(modules: int) -> None:
    from torch._dynamo import config

    for name in ("cache_size_limit", "accumulated_cache_size_limit"):
        setattr(config, name, max(getattr(config, name), _RECOMPILES * modules))


def version_of(tensor: torch.Tensor) -> int:
    """A counter that rises with each in-place change of the tensor."""
    return 0 if tensor.is_inference() else tensor._version


def has_values(tensor: torch.Tensor) -> bool:
    """Whether the tensor holds data, which a dry run's fake tensors do not."""
    return type(tensor).__name__ != "FakeTensor"


def compiler_counters() -> tuple[Counter[str], Counter[str]]:
    """The compiler's totals, and its graph breaks by reason."""
    from torch._dynamo.utils import counters

    return counters["stats"].copy(), counters["graph_break"].copy()


def empty_compiler_cache() -> AbstractContextManager[None]:
    from torch._inductor import utils

    fresh: AbstractContextManager[None] = utils.fresh_inductor_cache()
    return fresh


def allocations(profile: Any) -> list[int]:
    """The bytes of each allocation of the profiled code, in order. A free is negative."""
    events = (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]")
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def profile_start_ns(profile: Any) -> int:
    """The `time.time_ns` from which a profile's events count their microseconds."""
    return int(profile.profiler.kineto_results.trace_start_ns())


def record_allocations() -> None:
    torch.cuda.memory._record_memory_history(max_entries=100_000, stacks="python")


def dump_allocations(file: str) -> None:
    torch.cuda.memory._dump_snapshot(file)


def is_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_bad_fork() -> bool:
    """Whether torch refuses this process a GPU, for what its parent did before the fork."""
    return bool(torch.cuda._is_in_bad_fork() or torch.xpu._is_in_bad_fork())


def job_store() -> torch.distributed.Store:
    """The key-value store through which the job's ranks met."""
    store: torch.distributed.Store = torch.distributed.distributed_c10d._get_default_store()
    return store


def before_unscaling(scaler: Any, change: Callable[..., Sequence[torch.Tensor]]) -> None:
    """Have `scaler` use what `change(optimizer, inverse scale, overflow flag)` returns for both."""
    unscale = scaler._unscale_grads_

    def changed(optimizer: Any, inv_scale: Any, found_inf: Any, *args: Any, **kwargs: Any) -> Any:
        return unscale(optimizer, *change(optimizer, inv_scale, found_inf), *args, **kwargs)

    scaler._unscale_grads_ = changed


def flop_counter_of_totals(formulas: dict[Any, Any]) -> FlopCounterMode:
    """A FLOP counter with no figures by module, whose hooks fail on models such as Reformer."""
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    tracker: Any = nullcontext()
    tracker.parents = {"Global"}
    counter.mod_tracker = tracker
    return counter


class LocalShapes(TorchDispatchMode):
    """Shows the modes around it what this rank does, in place of a DTensor's whole operation."""

    supports_higher_order_operators = True
    saw_fused_rnn = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        self.saw_fused_rnn |= "_rnn" in func.__name__
        return func(*args, **(kwargs or {}))
