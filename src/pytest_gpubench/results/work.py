"""The part of a record that says what one step asks of a GPU. Import it from `record`."""

from __future__ import annotations

from msgspec import Struct

ON_HOST = "cpu"
"""Stands among the arithmetic types for products that the host computes, in any type."""


class SourceLine(Struct, frozen=True, kw_only=True):
    """A line of the user's own code."""

    file: str
    """As `Location.file` is written. Empty for work that no line of the user's started."""
    line: int
    function: str
    digest: str
    """A hash of the line's text, by which it is found again after the file has been edited."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "code outside the project"


class Counts(Struct, kw_only=True, omit_defaults=True):
    """The work of one steady step, or of one line in it. Each is a mean over the counted steps."""

    flop: dict[str, float] = {}
    """Of matrix products, convolutions, attention and factorisations, by arithmetic type."""
    bytes_read: float = 0.0
    bytes_written: float = 0.0
    cloned_bytes: float = 0.0
    """Those of the bytes read and written that only copy a tensor, as `.contiguous()` does."""
    launches: float = 0.0
    """Operators that run on the device. Views are not among them."""
    compiled_launches: float = 0.0
    """Those of the launches that torch.compile has captured."""
    fused_operators: float = 0.0
    """Elementwise operators in compiled code, which count as no launch and no bytes."""
    casts: float = 0.0
    """Those of the launches that only change a tensor's type."""
    waits: float = 0.0
    """For the device, to read a value or to synchronise."""
    copies: float = 0.0
    copied_bytes: float = 0.0
    """These two are between host and device, in either direction."""
    blocking_copies: float = 0.0
    """Those of the copies that the host waits for."""
    collectives: float = 0.0
    collective_bytes: float = 0.0
    peak_bytes: float = 0.0
    """The device's tensors when they take most. For a line, those of them that it made."""
    kept_bytes: float = 0.0
    """What the device's tensors grow by with each step."""
    kept_graphs: float = 0.0
    """Autograd graphs that each step leaves alive."""
    graph_breaks: float = 0.0
    recompilations: float = 0.0
    """These two are totals for the run."""

    @property
    def has_compiled_code(self) -> bool:
        return bool(self.compiled_launches or self.fused_operators or self.graph_breaks)


class LineWork(Struct, frozen=True, kw_only=True):
    """One line's part of a step. It includes the backward pass of what the line computed."""

    source: SourceLine
    counts: Counts
    operators: dict[str, float] = {}
    """The launches, by operator."""
    reasons: dict[str, str] = {}
    """By the name of a count, the call behind it, such as `.item()` for `waits`."""


class Work(Struct, frozen=True, kw_only=True):
    """What rank 0 asks of its GPU in one steady step, as a dry run counted it."""

    steps: int
    """How many steps were counted."""
    items: float | None
    """For each step. None unless their number is whole, and known without a device."""
    total: Counts
    lines: tuple[LineWork, ...]


class WorkChange(Struct, frozen=True, kw_only=True):
    """One count of a step, in the baseline and in this run."""

    verdict: str
    base: float
    new: float
    """For as many items as the baseline's step has."""


class Cause(Struct, frozen=True, kw_only=True):
    """A change that accounts for a regression."""

    text: str
    """A whole sentence, which starts with the line if there is one."""
    file: str | None = None
    line: int | None = None
    """These two are in the new side's code."""
