"""The `gpubench` marker's arguments, checked."""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_gpubench.base.errors import UserError
from pytest_gpubench.base.precision import precision_name
from pytest_gpubench.config.values import SIZES

AXES = ("precision", "batch_size", "gpus")
_COUNTS = ("gpus", "nodes")
_ARGUMENTS = (
    *AXES,
    "nodes",
    "unit",
    "weight",
    "requires",
    "timeout",
    "tolerance",
    "memory_tolerance",
    "ladder",
    "metrics",
)
_DIRECTIONS = ("lower", "higher")


@dataclass(frozen=True)
class Marker:
    axes: Mapping[str, Any]
    """The axes that the marker gives, as they were written."""
    nodes: Any
    """The marker's `nodes`, as it was written."""
    unit: str
    weight: float | Callable[..., object]
    requires: tuple[str, ...]
    timeout_s: float | None
    tolerance: float | None
    memory_tolerance: float | None
    ladder: bool
    metrics: Mapping[str, str]
    """By name, whether `lower` or `higher` is better."""

    def weight_of(self, parameters: Mapping[str, object]) -> float:
        """The case's weight. A weight function gets, by name, the parameters that it asks for."""
        if not callable(self.weight):
            return self.weight
        wanted = inspect.signature(self.weight).parameters.values()
        if not any(argument.kind is argument.VAR_KEYWORD for argument in wanted):
            for argument in wanted:
                if argument.name not in parameters and argument.default is argument.empty:
                    raise UserError(
                        f"weight: the function asks for {argument.name!r}, "
                        f"but a case's parameters are {', '.join(parameters)}"
                    )
            parameters = {
                arg.name: parameters[arg.name] for arg in wanted if arg.name in parameters
            }
        try:
            weight = self.weight(**parameters)
        except Exception as error:
            raise UserError(f"weight: the function raised {error!r}") from error
        return _amount("weight", weight)


def read_marker(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Marker:
    if args:
        raise UserError(f"the marker takes keyword arguments only: {', '.join(_ARGUMENTS)}")
    for name in kwargs:
        if name not in _ARGUMENTS:
            raise UserError(f"{name!r} is no argument of the marker; use {', '.join(_ARGUMENTS)}")
    unit = kwargs.get("unit", "items")
    if not (isinstance(unit, str) and unit.strip() and unit.isprintable()):
        raise UserError(f"unit: {unit!r} is not a word such as 'images'")
    requires = _as_list(kwargs.get("requires") or [])
    for module in requires:
        if not (isinstance(module, str) and all(map(str.isidentifier, module.split(".")))):
            raise UserError(f"requires: {module!r} is not a module's name, as in an import")
    weight = kwargs.get("weight", 1)
    timeout, tolerance, memory_tolerance = (
        None if kwargs.get(name) is None else _amount(name, kwargs[name])
        for name in ("timeout", "tolerance", "memory_tolerance")
    )
    if timeout == 0:
        raise UserError("timeout: 0 is not a number of seconds above 0")
    ladder = kwargs.get("ladder", False)
    if not isinstance(ladder, bool):
        raise UserError(f"ladder: {ladder!r} is neither True nor False")
    return Marker(
        axes={axis: kwargs[axis] for axis in AXES if axis in kwargs},
        nodes=kwargs.get("nodes", 1),
        unit=unit.strip(),
        weight=weight if callable(weight) else _amount("weight", weight),
        requires=tuple(requires),
        timeout_s=timeout,
        tolerance=tolerance,
        memory_tolerance=memory_tolerance,
        ladder=ladder,
        metrics=_metrics(kwargs.get("metrics")),
    )


def axis_values(axis: str, given: object, size: str) -> list[Any]:
    """The checked values of one axis at this size, each once."""
    try:
        values = _values(axis, given, size)
    except UserError as error:
        raise UserError(f"{axis}: {error}") from None
    if not values:
        raise UserError(f"{axis}: the list is empty, so nothing would run")
    return list(dict.fromkeys(values))


def _values(axis: str, given: object, size: str) -> list[Any]:
    values: list[Any] = []
    for value in _as_list(given):
        if axis == "precision":
            names = value.split(",") if isinstance(value, str) else [value]
            values += map(precision_name, names)
        elif axis == "batch_size" and isinstance(value, Mapping):
            if set(value) != set(SIZES):
                raise UserError(f"{value!r} must have the keys 'full' and 'tiny'")
            values += {key: _values(axis, value[key], key) for key in SIZES}[size]
        elif axis in _COUNTS and isinstance(value, str) and value.strip().lower() == "all":
            values.append("all")
        elif isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0:
            values.append(int(value))
        else:
            other = ", or 'all'" if axis in _COUNTS else ""
            raise UserError(f"{value!r} is not a whole number of 1 or more{other}")
    return values


def _as_list(value: object) -> list[Any]:
    if isinstance(value, set | frozenset):
        # Every process must see the cases in one order.
        return sorted(value, key=repr)
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        if iter(value) is value:
            raise UserError("give a list, since an iterator can be read only once")
        return list(value)
    return [value]


def _metrics(given: object) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        example = '{"ttft_ms": "lower", "accuracy": "higher"}'
        raise UserError(f"metrics: {given!r} is not a dict such as {example}")
    for name, better in given.items():
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise UserError(f"metrics: {name!r} is not a name as observe() and record() take one")
        if not (isinstance(better, str) and better in _DIRECTIONS):
            raise UserError(
                f"metrics: {name!r} has {better!r}; say which is better, 'lower' or 'higher'"
            )
    return {str(name): str(better) for name, better in given.items()}


def _amount(name: str, value: object) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        raise UserError(f"{name}: {value!r} is not a number of 0 or more")
    return float(value)
