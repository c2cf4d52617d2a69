"""Dense matrix products: the ceiling of a device's arithmetic."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_gpubench import GpuBench

SIDES = {"full": 8192, "tiny": 96}
OPERANDS = {"fp32": "float32", "tf32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@pytest.mark.gpubench(
    precision=list(OPERANDS), batch_size={"full": 20, "tiny": 4}, unit="TFLOP", weight=0
)
def test_matmul(gpubench: GpuBench) -> None:
    """The batch is the number of products in a step."""
    import torch

    side, dtype = SIDES[gpubench.size], getattr(torch, OPERANDS[gpubench.precision])
    # Both operands are random: zeros draw less power, and would flatter a card at its power limit.
    left, right, out = torch.randn(3, side, side, dtype=dtype, device=gpubench.device)
    gpubench.flops(1e12)

    for _ in gpubench.steps():
        for _ in range(gpubench.batch_size):
            torch.matmul(left, right, out=out)
        gpubench.count(gpubench.batch_size * 2 * side**3 / 1e12)
