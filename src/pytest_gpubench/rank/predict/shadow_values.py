"""Shadow values for the fake tensors that decide what runs: token ids, masks, counters.

Such a tensor has a real copy on the host, its shadow, if all the tensors that it came from had one.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

_MOST_INTEGERS = 1 << 22
_MOST_FLOATS = 64
_stale: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
aten = torch.ops.aten


def run(
    fake: Callable[..., Any], func: Any, tensors: list[torch.Tensor], args: Any, kwargs: Any
) -> Any:
    """Run an operation on fake tensors through `fake`, and on their shadows where all have one."""
    if "c10d" in func.namespace:
        # What the other ranks would send is not known.
        _forget(tensors if func.namespace == "c10d" or func._schema.is_mutable else ())
        return fake(func, *args, **kwargs)
    if not all(shadow_of(tensor) is not None for tensor in tensors):
        if func is aten.index.Tensor:
            args = args[0], [place for index in args[1] for place in _places(index)]
        _forget_written(func, args, kwargs)
        return fake(func, *args, **kwargs)
    try:
        result = fake(func, *args, **kwargs)
    except DataDependentOutputException:
        return _on_shadows(func, args, kwargs)
    except DynamicOutputShapeException:
        real, device = _on_shadows(func, args, kwargs), tensors[0].device

        def faked(shadow: torch.Tensor) -> Any:
            return fake(torch.empty, shadow.shape, dtype=shadow.dtype, device=device)

        return _paired(tree_map_only(torch.Tensor, faked, real), real)
    outputs = [tensor for tensor in tree_leaves(result) if isinstance(tensor, FakeTensor)]
    if outputs and all(map(_deserves_shadow, outputs)):
        with suppress(RuntimeError, IndexError):  # A kernel may exist for CUDA only.
            real = _on_shadows(func, args, kwargs)
            return (
                real if func is aten._to_copy.default and result.is_cpu else _paired(result, real)
            )
    _forget_written(func, args, kwargs)
    return result


def if_finite(func: Any, args: Any) -> bool | None:
    """What a test for NaN or infinity gives in a step that has neither. None for other operations.

    `isfinite` comes as `x == x` and `x.abs() != inf`.
    """
    if func in (aten.isnan.default, aten.isinf.default):
        found = False
    elif func in (aten.eq.Tensor, aten.ne.Tensor) and args[0] is args[1]:
        found = func is aten.eq.Tensor
    elif func is aten.ne.Scalar and args[1] == math.inf:
        found = True
    else:
        return None
    return found if shadow_of(args[0]) is None else None


def filled(tensor: torch.Tensor, value: bool) -> torch.Tensor:
    """The fake tensor, with a shadow that has one value throughout."""
    shadow = torch.tensor(value, device="cpu").expand(tensor.shape)
    vars(tensor)["shadow"] = shadow.contiguous() if _deserves_shadow(tensor) else shadow
    return tensor


def shadow_of(tensor: torch.Tensor) -> torch.Tensor | None:
    if type(tensor) is not FakeTensor:
        return None if tensor.is_meta else tensor
    shadow: torch.Tensor | None = vars(tensor).get("shadow")
    return None if shadow is None or shadow.untyped_storage() in _stale else shadow


def _deserves_shadow(tensor: torch.Tensor) -> bool:
    return tensor.numel() <= (_MOST_FLOATS if tensor.is_floating_point() else _MOST_INTEGERS)


def _on_shadows(func: Any, args: Any, kwargs: Any) -> Any:
    def real(value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return shadow_of(value) if isinstance(value, torch.Tensor) else value

    return func(*tree_map(real, args), **tree_map(real, kwargs))


def _paired(result: Any, real: Any) -> Any:
    for tensor, shadow in zip(tree_leaves(result), tree_leaves(real), strict=True):
        if isinstance(tensor, FakeTensor):
            vars(tensor)["shadow"] = shadow
    return result


def _forget_written(func: Any, args: Any, kwargs: Any) -> None:
    if func._schema.is_mutable:
        for at, formal in enumerate(func._schema.arguments):
            if formal.alias_info and formal.alias_info.is_write:
                _forget(tree_leaves(args[at] if at < len(args) else kwargs.get(formal.name)))


def _forget(tensors: Iterable[object]) -> None:
    for tensor in tensors:
        shadow = shadow_of(tensor) if isinstance(tensor, FakeTensor) else None
        if shadow is not None:
            _stale.add(shadow.untyped_storage())


def _places(index: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    """A known mask as the positions that it picks, which gives the result a known shape."""
    shadow = shadow_of(index) if index is not None and index.dtype == torch.bool else None
    return (index,) if shadow is None else shadow.nonzero().unbind(1)
