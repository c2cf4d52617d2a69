"""The counts that the gate on counted work judges, and what each weighs in a trade.

docs/counted-gate.md states the rules. The weights only set one count against another: no time or
rate is ever shown from them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pytest_gpubench.results.record import Counts

# From the data sheet of the A100 40 GB, whose kernels the dry run chooses: dense TFLOP/s, and the
# bytes a second of its memory, of PCIe 4 and of NVLink in one direction.
_TFLOPS = {"fp64": 9.7, "fp32": 19.5, "tf32": 156.0, "fp16": 312.0, "bf16": 312.0}
_TFLOPS_OF_8_BITS = 624.0
_MEMORY, _PCIE, _NVLINK = 1555e9, 32e9, 300e9
# What eager torch usually needs to start one operator.
_LAUNCH_S = 5e-6
_FP32_FLOPS = _TFLOPS["fp32"] * 1e12
_MIB = 1 << 20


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


def weight_of(arithmetic: str) -> float:
    """What one FLOP of this type costs, in FLOP of fp32."""
    return _TFLOPS["fp32"] / _TFLOPS.get(arithmetic, _TFLOPS_OF_8_BITS)


def weighted_flop(counts: Counts) -> float:
    return sum(flop * weight_of(arithmetic) for arithmetic, flop in counts.flop.items())


def traffic(counts: Counts) -> float:
    return counts.bytes_read + counts.bytes_written


def cost(counts: Counts) -> float:
    """The step as a whole, in FLOP of fp32. A cast weighs its bytes, and not its launch."""
    seconds = (
        traffic(counts) / _MEMORY
        + counts.copied_bytes / _PCIE
        + counts.collective_bytes / _NVLINK
        + (counts.launches - counts.casts) * _LAUNCH_S
    )
    return weighted_flop(counts) + seconds * _FP32_FLOPS


COST = "cost"
"""The name under which a comparison stores `cost`."""
COUNTS = {
    "waits": Count("waits for the device", lambda c: c.waits, "any"),
    "blocking_copies": Count("blocking copies", lambda c: c.blocking_copies, "any"),
    "collectives": Count("collectives", lambda c: c.collectives, "any"),
    "graph_breaks": Count("graph breaks", lambda c: c.graph_breaks, "any"),
    "recompilations": Count("recompilations", lambda c: c.recompilations, "any"),
    "kept_graphs": Count("graphs kept by each step", lambda c: c.kept_graphs, "any"),
    "kept_bytes": Count(
        "memory kept by each step", lambda c: c.kept_bytes, "memory", "bytes", _MIB / 16
    ),
    "work": Count("weighted FLOP", weighted_flop, "traded", "flop"),
    "traffic": Count("traffic", traffic, "traded", "bytes"),
    "launches": Count("launches", lambda c: c.launches, "traded"),
    "uncompiled_launches": Count(
        "launches outside compiled code", lambda c: c.launches - c.compiled_launches, "traded"
    ),
    "copied_bytes": Count(
        "copies between host and device", lambda c: c.copied_bytes, "traded", "bytes", _MIB
    ),
    "collective_bytes": Count(
        "bytes in collectives", lambda c: c.collective_bytes, "traded", "bytes", _MIB
    ),
    "memory": Count("peak memory", lambda c: c.peak_bytes, "memory", "bytes", 8 * _MIB),
}
"""By stored name, the gravest first."""
