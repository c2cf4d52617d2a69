"""Whether the two sides of a case may take turns, judged by how each ran alone."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_gpubench.base import requirements
from pytest_gpubench.cases.target import Target
from pytest_gpubench.launch.supervise.conclusion import Conclusion
from pytest_gpubench.results.record import Device

# Near a card's limit, cuDNN picks slower kernels and the allocator flushes its cache, unseen.
_DEVICE_SHARE = 0.8
# The rest is for the page cache, and for what ranks copy of the fork server's memory.
_HOST_SHARE = 0.5
# JAX reports the memory in use, and its pool grows by doubling.
_JAX_POOL = 2
_MOST_STARVED = 0.02
_MIB = 1 << 20


def obstacle_in_case(target: Target, alone: Sequence[Conclusion]) -> str | None:
    """Why a wait between turns could change the case's figures."""
    if target.spec.nodes > 1:
        return "it runs on several nodes"
    if target.spec.metrics:
        return "a wait could become part of a declared metric"
    for each in alone:
        starved = max(replica.starved or 0 for replica in each.result.replicas)
        if each.prefetches and starved > _MOST_STARVED:
            return "it waits for its loader, whose reads would go on during the other side's turn"
    return None


def lack_of_memory(
    target: Target,
    alone: Sequence[Conclusion],
    cards: Sequence[Device],
    context_bytes: int,
    free_host_bytes: int,
) -> str | None:
    """Why both sides may not fit at once. `cards` is empty on a CPU."""
    host_bytes = sum(each.host_bytes for each in alone)
    peaks = [[replica.peak_memory_mib for replica in each.result.replicas] for each in alone]
    for card in cards:
        if not card.memory_mib or any(None in side for side in peaks):
            return f"it is not known whether both fit on {card.label}"
        pool = _JAX_POOL if requirements.include_jax(target.requires) else 1
        device_bytes = sum(
            pool * max(peak or 0 for peak in side) * _MIB + context_bytes for side in peaks
        )
        if device_bytes > _DEVICE_SHARE * card.memory_mib * _MIB:
            return f"both would not fit on {card.label}"
        if card.unified:
            host_bytes += int(device_bytes)
    if host_bytes > _HOST_SHARE * free_host_bytes:
        return "both would not fit in the host's memory"
    return None
