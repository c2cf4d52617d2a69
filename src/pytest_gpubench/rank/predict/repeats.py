"""Runs operations on fake tensors, and answers one that has run before from the shapes it gave.

A model's blocks and steps repeat the same few operations. torch's own cache for fake tensors serves
a compiler's symbolic shapes too, and takes several times as long.
"""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves

_META = torch.device("meta")
_CONSTANTS = (
    bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format,
)  # fmt: skip


class _Unusual(Exception):
    """An argument or a result that its shape does not describe."""


class _New(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class _View(NamedTuple):
    """Of the operation's first argument."""

    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class _First(NamedTuple):
    """The first argument itself, which the operation has changed in place."""


class Repeats:
    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._results: dict[Hashable, Any] = {}

    def run(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if _updates_lists(func):
            return None
        try:
            key = _key(func, args, kwargs)
        except _Unusual:
            key = None
        if key in self._results:
            return self._rebuild(self._results[key], args[0])
        with self._mode:
            result = func(*args, **kwargs)
        if key is not None:
            with suppress(_Unusual):
                self._remember(key, func, args, kwargs, result)
        return result

    def _remember(self, key: Hashable, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        # An operation such as resize_ changes the shape of its argument.
        if key == _key(func, args, kwargs):
            storages = {tensor.untyped_storage()._cdata for tensor in _fakes((args, kwargs))}
            self._results[key] = _recipe(result, args[0], storages)

    def _rebuild(self, recipe: Any, first: Any) -> Any:
        if type(recipe) is _New:
            shape, stride, dtype, device = recipe
            meta = torch.empty_strided(shape, stride, dtype=dtype, device=_META)
            return FakeTensor(self._mode, meta, device)
        if type(recipe) is _View:
            # A view is an inference tensor only if its base is one, whatever the mode.
            differs = first.is_inference() != torch.is_inference_mode_enabled()
            with torch.inference_mode(first.is_inference()) if differs else nullcontext():
                meta = torch.empty(0, dtype=first.dtype, device=_META)
                meta.set_(first.untyped_storage(), recipe.offset, recipe.shape, recipe.stride)
                return FakeTensor(self._mode, meta, first.fake_device)
        if type(recipe) is _First:
            return first
        if type(recipe) in (list, tuple):
            return type(recipe)(self._rebuild(item, first) for item in recipe)
        return recipe


@cache
def _updates_lists(func: Any) -> bool:
    """An optimizer's update in place has no result, and its scalars are new in every step."""
    return func.__name__.startswith("_foreach_") and not func._schema.returns


def _key(func: Any, args: Any, kwargs: Any) -> Hashable:
    if getattr(func, "namespace", None) != "aten" or not args:
        raise _Unusual
    settings = torch.get_default_dtype(), torch.is_inference_mode_enabled()
    return func, _describe(args), tuple(kwargs), _describe(tuple(kwargs.values())), settings


def _describe(value: Any) -> Hashable:
    kind = type(value)
    if kind is FakeTensor:
        if value.layout != torch.strided or value.is_complex():
            raise _Unusual
        return value.shape, value.stride(), value.storage_offset(), value.dtype, value.fake_device
    if kind in _CONSTANTS:
        # 1, 1.0 and True are equal, and promote a tensor's type differently.
        return kind.__name__, value
    if isinstance(value, list | tuple):
        return tuple([_describe(item) for item in value])
    raise _Unusual


def _recipe(result: Any, first: Any, storages: set[int]) -> Any:
    """`storages` are those of the arguments, and of the results so far."""
    if type(result) in _CONSTANTS:
        return result
    if type(result) in (list, tuple):
        return type(result)(_recipe(item, first, storages) for item in result)
    if type(result) is not FakeTensor or result.layout != torch.strided or result.is_complex():
        raise _Unusual
    if result is first:
        return _First()
    storage = result.untyped_storage()
    if type(first) is FakeTensor and storage._cdata == first.untyped_storage()._cdata:
        if result.dtype != first.dtype:
            raise _Unusual
        return _View(result.shape, result.stride(), int(result.storage_offset()))
    if storage._cdata in storages or storage.nbytes() != result.nbytes:
        raise _Unusual
    storages.add(storage._cdata)
    return _New(result.shape, result.stride(), result.dtype, result.fake_device)


def _fakes(values: Any) -> list[FakeTensor]:
    return [value for value in tree_leaves(values) if type(value) is FakeTensor]
