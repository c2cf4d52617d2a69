"""How much of a device's memory is left for tensors."""

from __future__ import annotations

NOT_PREDICTABLE = "not predictable"
_MIB = 1 << 20
# What a GPU holds beside torch's allocator, from the OOM messages of seven workloads in milabench's
# recorded run on L40S cards: the driver's own part, a process's context, and NCCL's buffers.
_DRIVER, _CONTEXT, _NCCL = 357 * _MIB, 520 * _MIB, 150 * _MIB


def context_bytes(ranks: int) -> int:
    return _DRIVER + _CONTEXT + _NCCL * (ranks > 1)
