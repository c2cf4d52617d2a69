import pytest
import torch

from pytest_gpubench import GpuBench

from .model import ViT
from .train import Trainer


@pytest.mark.gpubench(batch_size=128, unit="images")
def test_vit(gpubench: GpuBench) -> None:
    trainer = Trainer(gpubench.prepare(ViT()))
    images = torch.randn(gpubench.batch_size, 3, 224, 224, device=gpubench.device)
    labels = torch.randint(1000, (gpubench.batch_size,), device=gpubench.device)
    for _ in gpubench.steps():
        trainer.step(images, labels)
