import pytest
import torch

from pytest_gpubench import GpuBench

from .model import DENSE, DLRM, ROWS, TABLES
from .train import Trainer


@pytest.mark.gpubench(batch_size=16384, gpus=2, unit="rows")
def test_dlrm(gpubench: GpuBench) -> None:
    trainer = Trainer(gpubench.prepare(DLRM()))
    dense = torch.randn(gpubench.batch_size, DENSE, device=gpubench.device)
    sparse = torch.randint(ROWS, (gpubench.batch_size, TABLES), device=gpubench.device)
    clicks = torch.rand(gpubench.batch_size, device=gpubench.device).round()
    for _ in gpubench.steps():
        trainer.step(dense, sparse, clicks)
