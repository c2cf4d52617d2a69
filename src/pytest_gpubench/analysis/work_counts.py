"""The counts that the gate on counted work judges, and what each weighs in a trade.

docs/counted-gate.md states the rules. The weights only set one count against another: no time or
rate is ever shown from them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pytest_gpubench.results.record import Counts
from pytest_gpubench.results.work import ON_HOST

# From the data sheet of the A100 40 GB, whose kernels the dry run chooses: dense TFLOP/s, and the
# bytes a second of its memory, of PCIe 4 and of NVLink in one direction.
_TFLOPS = {"fp64": 9.7, "fp32": 19.5, "tf32": 156.0, "fp16": 312.0, "bf16": 312.0}
_TFLOPS_OF_8_BITS = 624.0
# The dozen cores that such a card has beside it.
_TFLOPS[ON_HOST] = 0.39
_FP32_FLOPS = _TFLOPS["fp32"] * 1e12
_MEMORY_BYTE, _PCIE_BYTE, _NVLINK_BYTE = (_FP32_FLOPS / rate for rate in (1555e9, 32e9, 300e9))
# Eager torch usually needs about 5 microseconds to start an operator.
_LAUNCH = _FP32_FLOPS * 5e-6


@dataclass(frozen=True)
class Count:
    label: str
    of: Callable[[Counts], float]
    rule: Literal["any", "memory", "traded"]
    """Any growth regresses; growth beyond the memory tolerance; or growth beyond the tolerance
    that the step's other savings do not pay for."""
    unit: Literal["number", "bytes", "flop"] = "number"
    least: float = 0.0
    """Growth of up to this much always passes."""
    weight: float = 0.0
    """What one unit of it weighs in `cost`."""
    share_of: Callable[[Counts], float] | None = None
    """What the tolerance is a share of, if that is not the count itself."""
    recurs: bool = True
    """Whether the count comes with each step's items."""

    def scale(self, per_item: float) -> float:
        """The factor for the new side, where `per_item` brings its step to the baseline's items.

        A wait is new only if there are more both in a step and for an item.
        """
        if self.rule == "memory" or not self.recurs:
            return 1.0
        return min(per_item, 1.0) if self.rule == "any" else per_item


def weight_of(arithmetic: str) -> float:
    """What one FLOP of this type costs, in FLOP of fp32."""
    return _TFLOPS["fp32"] / _TFLOPS.get(arithmetic, _TFLOPS_OF_8_BITS)


def weighted_flop(counts: Counts) -> float:
    return sum(flop * weight_of(arithmetic) for arithmetic, flop in counts.flop.items())


def traffic(counts: Counts) -> float:
    return counts.bytes_read + counts.bytes_written


def waits(counts: Counts) -> float:
    """A blocking copy stops the host as any other wait does, so one may replace the other."""
    return counts.waits + counts.blocking_copies


def cost(counts: Counts) -> float:
    """The step as a whole, in FLOP of fp32. A cast or a compiled operator weighs no launch."""
    return (
        weighted_flop(counts)
        + traffic(counts) * _MEMORY_BYTE
        + counts.copied_bytes * _PCIE_BYTE
        + counts.collective_bytes * _NVLINK_BYTE
        + (_uncompiled(counts) - counts.casts) * _LAUNCH
    )


def _uncompiled(counts: Counts) -> float:
    return counts.launches - counts.compiled_launches


PAID = "paid"
"""The verdict on a count whose growth the step's savings pay for."""
COST = "cost"
"""The name under which a comparison stores `cost`."""
COUNTS = {
    "waits": Count("waits for the device", waits, "any"),
    "collectives": Count("collectives", lambda c: c.collectives, "any"),
    "graph_breaks": Count("graph breaks", lambda c: c.graph_breaks, "any", recurs=False),
    "recompilations": Count("recompilations", lambda c: c.recompilations, "any", recurs=False),
    "kept_graphs": Count("graphs kept by each step", lambda c: c.kept_graphs, "any", recurs=False),
    "kept_bytes": Count(
        "memory kept by each step", lambda c: c.kept_bytes, "memory", unit="bytes", least=64 << 10
    ),
    "work": Count("weighted FLOP", weighted_flop, "traded", unit="flop", weight=1),
    "traffic": Count("traffic", traffic, "traded", unit="bytes", weight=_MEMORY_BYTE),
    # A copy computes nothing, so it gets a fifth of the tolerance.
    "cloned_bytes": Count(
        "copies on the device",
        lambda c: c.cloned_bytes,
        "traded",
        unit="bytes",
        weight=_MEMORY_BYTE,
        share_of=lambda c: traffic(c) / 5,
    ),
    "uncompiled_launches": Count(
        "launches outside compiled code",
        _uncompiled,
        "traded",
        weight=_LAUNCH,
        share_of=lambda c: c.launches,
    ),
    "launches": Count("launches", lambda c: c.launches, "traded", weight=_LAUNCH),
    "copied_bytes": Count(
        "copies between host and device",
        lambda c: c.copied_bytes,
        "traded",
        unit="bytes",
        least=1 << 20,
        weight=_PCIE_BYTE,
    ),
    "collective_bytes": Count(
        "bytes in collectives",
        lambda c: c.collective_bytes,
        "traded",
        unit="bytes",
        least=1 << 20,
        weight=_NVLINK_BYTE,
    ),
    "memory": Count("peak memory", lambda c: c.peak_bytes, "memory", unit="bytes", least=8 << 20),
}
"""By stored name, the gravest first."""
