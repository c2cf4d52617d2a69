import pytest
import torch

from pytest_gpubench import GpuBench

from .model import CHANNELS, UNet
from .train import Trainer


@pytest.mark.gpubench(batch_size=32, unit="images")
def test_unet(gpubench: GpuBench) -> None:
    trainer = Trainer(gpubench.prepare(UNet()), gpubench.device)
    latents = torch.randn(gpubench.batch_size, CHANNELS, 64, 64, device=gpubench.device)
    for _ in gpubench.steps():
        trainer.step(latents)
