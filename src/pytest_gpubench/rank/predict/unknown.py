"""What a dry run returns for a whole number that only a real device would know."""

from __future__ import annotations

from typing import Any, NoReturn


class DecidesByValue(Exception):
    """The benchmark let a number from the device decide what runs."""


class UnknownCount:
    """A count that may be added up and logged, but may not steer a branch, a loop or a shape."""

    def __float__(self) -> float:
        return 1.0

    def __format__(self, spec: str) -> str:
        return format(1, spec)

    def __repr__(self) -> str:
        return "1"

    def _combined(self, other: object = None, *_: object) -> Any:
        is_number = other is None or isinstance(other, int | float | UnknownCount)
        return self if is_number else self._decide()

    def _decide(self, *_: object) -> NoReturn:
        raise DecidesByValue

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _combined
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _combined
    __neg__ = __abs__ = __round__ = _combined
    __bool__ = __int__ = __index__ = __hash__ = _decide
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _decide

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise DecidesByValue
