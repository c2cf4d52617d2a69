"""What a rank would allocate and free, in order, and what that comes to."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from pytest_gpubench.rank.measure.user_lines import NOWHERE
from pytest_gpubench.rank.predict.allocator import Allocator, Block, Exhausted
from pytest_gpubench.results.record import Prediction, SourceLine

Role = Literal["weights", "gradients", "optimizer", "activations"]
_MIB = 1 << 20


@dataclass(eq=False)
class Owner:
    """A storage. Its role may be learnt long after it was allocated."""

    on_device: bool
    role: Role = "activations"
    line: SourceLine | None = None
    """The line that allocated it."""


@dataclass
class Timeline:
    line: SourceLine = NOWHERE
    """The line of the operator that is running."""
    stream: int = 0
    """The current stream. Each stream has a cache of its own."""
    _events: list[tuple[Owner, int, int] | None] = field(default_factory=list)
    """An owner's new size and the stream; None where the cache is emptied."""
    _live: dict[Owner, int] = field(default_factory=dict)
    """The sizes of the device's storages."""

    @property
    def position(self) -> int:
        return len(self._events)

    def resize(self, owner: Owner, size: int) -> None:
        owner.line = owner.line or self.line
        if size and owner.on_device:
            self._live[owner] = size
        else:
            self._live.pop(owner, None)
        self._events.append((owner, size, self.stream))

    def borrow(self, *sizes: int) -> None:
        """Device memory that a kernel holds only while it runs."""
        owners = [Owner(on_device=True) for _ in sizes]
        for owner, size in (*zip(owners, sizes, strict=True), *((owner, 0) for owner in owners)):
            self.resize(owner, size)

    def empty_cache(self) -> None:
        self._events.append(None)

    def live_by_line(self) -> Counter[SourceLine]:
        return _by_line(self._live)

    def peak_by_line(self, start: int, end: int) -> Counter[SourceLine]:
        """The device's bytes at the moment between two positions when their sum is largest."""
        events = self._events[:end]
        sizes: dict[Owner, int] = {}
        total, largest, peak_at = 0, -1, start
        for position, event in enumerate(events, 1):
            if event and event[0].on_device:
                total += event[1] - sizes.get(event[0], 0)
                sizes[event[0]] = event[1]
            if position >= start and total > largest:
                largest, peak_at = total, position
        return _by_line({e[0]: e[1] for e in events[:peak_at] if e and e[0].on_device})

    def prediction(self, context_bytes: int, limit_bytes: int | None) -> Prediction:
        # Storages go on being freed meanwhile.
        events = list(self._events)
        tight = None if limit_bytes is None else _reserved(events, limit_bytes - context_bytes)
        reserved = tight or _reserved(events, float("inf")) or 0
        roles = _at_peak(events, on_device=True)
        return Prediction(
            peak_memory_mib=reserved / _MIB,
            weights_mib=roles["weights"] / _MIB,
            gradients_mib=roles["gradients"] / _MIB,
            optimizer_mib=roles["optimizer"] / _MIB,
            activations_mib=roles["activations"] / _MIB,
            context_mib=context_bytes / _MIB,
            host_mib=_at_peak(events, on_device=False).total() / _MIB,
            fits=None if limit_bytes is None else tight is not None,
        )


def _by_line(sizes: dict[Owner, int]) -> Counter[SourceLine]:
    found: Counter[SourceLine] = Counter()
    # A copy, since a storage may be freed at any time.
    for owner, size in list(sizes.items()):
        found[owner.line or NOWHERE] += size
    return +found


def _reserved(events: list[tuple[Owner, int, int] | None], capacity: float) -> int | None:
    """The allocator's peak; None if it would run out."""
    allocator = Allocator(capacity)
    blocks: dict[Owner, Block] = {}
    try:
        for event in events:
            if event is None:
                allocator.empty_cache()
            elif event[0].on_device:
                owner, size, stream = event
                old = blocks.pop(owner, None)
                if size:
                    blocks[owner] = allocator.allocate(size, stream)
                if old:
                    allocator.free(old)
    except Exhausted:
        return None
    return allocator.peak


def _at_peak(events: list[tuple[Owner, int, int] | None], on_device: bool) -> Counter[Role]:
    """Bytes by role, at the moment when their sum is largest."""
    sizes: dict[Owner, int] = {}
    now: Counter[Role] = Counter()
    most, total, largest = now.copy(), 0, 0
    for event in events:
        if event is None:
            continue
        owner, size, _ = event
        if owner.on_device == on_device:
            change = size - sizes.get(owner, 0)
            sizes[owner] = size
            now[owner.role] += change
            total += change
            if total > largest:
                most, largest = now.copy(), total
    return most
