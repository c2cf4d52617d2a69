"""What Python code gets when it reads a fake tensor, as a number, a list or a text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.utils._python_dispatch import _get_current_dispatch_mode

from pytest_gpubench.rank.predict.step_counter import StepCounter
from pytest_gpubench.rank.predict.unknown import UnknownCount


def install(counter: StepCounter, invent: Callable[[], float]) -> list[Callable[..., Any]]:
    """Returns the new methods. The compiler's own fake tensors keep torch's."""

    def item(tensor: FakeTensor) -> Any:
        try:
            return torch.Tensor.item(tensor)
        except DataDependentOutputException:
            counter.add("waits", tensor.is_cuda, ".item()")
            invent()
            return UnknownCount()

    def tolist(tensor: FakeTensor) -> Any:
        on_host = tensor.detach().cpu()
        if type(on_host) is not FakeTensor:
            return on_host.tolist()
        number = invent()
        nested: Any = number if tensor.is_floating_point() else UnknownCount()
        for size in reversed(tensor.shape):
            nested = [nested] * size
        return nested

    def numpy(tensor: FakeTensor, *, force: bool = False) -> Any:
        if tensor.is_cuda and not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu()")
        return torch.Tensor.numpy(tensor, force=force)

    def formatted(tensor: FakeTensor, spec: str) -> str:
        return format(tensor.item() if tensor.ndim == 0 else repr(tensor), spec)

    def printed(tensor: FakeTensor) -> str:
        counter.add("waits", tensor.is_cuda, "printing a tensor")
        return f"tensor(..., size={tuple(tensor.shape)})"

    methods: dict[str, Callable[..., Any]] = {
        "item": item,
        "tolist": tolist,
        "numpy": numpy,
        "__format__": formatted,
        "__repr__": printed,
    }
    return [_replace(name, method) for name, method in methods.items()]


def _replace(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    torchs = getattr(FakeTensor, name)

    def either(tensor: FakeTensor, *args: Any, **kwargs: Any) -> Any:
        is_traced = getattr(_get_current_dispatch_mode(), "fake_mode", None) is tensor.fake_mode
        return (method if is_traced else torchs)(tensor, *args, **kwargs)

    type.__setattr__(FakeTensor, name, either)
    return either
