"""Gives each operator in a torch profile to the line of the user's that caused it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.autograd import DeviceType

from pytest_gpubench.base.torch_internals import BACKWARD_EVENT
from pytest_gpubench.rank.measure.stack_sampler import Place


@dataclass(frozen=True)
class OperatorCost:
    """One call of an operator, with all that it called. A backward pass has its forward's name."""

    place: Place
    name: str
    is_backward: bool
    host_s: float
    device_s: float
    made_bytes: int


def costs_of(
    events: Iterable[Any], place_at: Callable[[float], Place], on_cpu: bool
) -> Iterator[OperatorCost]:
    """`events` are torch's FunctionEvents, and `place_at` takes their microseconds."""
    roots = (e for e in events if e.device_type == DeviceType.CPU and e.cpu_parent is None)
    operators = (found for root in roots for found in _operators(root))
    forward: dict[tuple[int, int], tuple[Place, str]] = {}
    for event in sorted(operators, key=lambda event: event.time_range.start):
        # The middle, since two clocks may differ by a microsecond.
        place = place_at((event.time_range.start + event.time_range.end) / 2)
        name = event.name.rpartition(":")[2].strip()
        is_backward = event.name.startswith(BACKWARD_EVENT)
        if is_backward:
            place, name = forward.get((event.fwd_thread, event.sequence_nr), (place, name))
        inside = list(_with_descendants(event))
        if not is_backward:
            # Operators that make no autograd node bear the number of the next one, which wins.
            numbered = (each for each in inside if each.sequence_nr >= 0)
            forward |= {(each.thread, each.sequence_nr): (place, name) for each in numbered}
        # An annotation's span on the device is listed like a kernel, under its own name.
        kernels = (k for each in inside for k in each.kernels if not _is_span(each, k))
        yield OperatorCost(
            place=place,
            name=name,
            is_backward=is_backward,
            host_s=event.time_range.elapsed_us() / 1e6,
            device_s=sum(kernel.duration for kernel in kernels) / 1e6,
            made_bytes=max(event.cpu_memory_usage if on_cpu else event.device_memory_usage, 0),
        )


def _operators(event: Any) -> Iterator[Any]:
    """The outermost operators in an event, which may be an annotation such as Optimizer.step."""
    is_node = event.sequence_nr >= 0
    if "::" in event.name or is_node or any(not _is_span(event, k) for k in event.kernels):
        yield event
    else:
        for child in event.cpu_children:
            yield from _operators(child)


def _with_descendants(event: Any) -> Iterator[Any]:
    yield event
    for child in event.cpu_children:
        yield from _with_descendants(child)


def _is_span(event: Any, kernel: Any) -> bool:
    return bool(event.is_user_annotation and kernel.name == event.name)
