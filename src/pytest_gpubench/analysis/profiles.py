"""What a short profile says of each line of the user's. It is not stored."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from pytest_gpubench.results.record import SourceLine

Activity = Literal["running", "backward", "loading", "compiling"]


class LineCost(Struct, kw_only=True):
    """One line's part of a step. It includes the backward pass of what the line computed."""

    source: SourceLine
    host_s: dict[Activity, float] = {}
    """Sampled wall time, without that of the user's own functions that the line calls."""
    host_variance: float = 0.0
    """Of that time's sum, had the samples come at random."""
    device_s: float = 0.0
    operators_s: dict[str, float] = {}
    """Each operator's time on the device, which may be a CPU."""
    made_bytes: float = 0.0
    """The tensors that the line's operators return."""
    has_backward: bool = False


class Profile(Struct, kw_only=True):
    """One rank's steady step."""

    lines: list[LineCost]
    on_cpu: bool = True
    setup_bytes: int | None = None
    """The device's memory that the rank held before its first step."""
    gave_up_compiling: bool = False
