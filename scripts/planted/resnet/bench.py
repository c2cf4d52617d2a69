import pytest
import torch

from pytest_gpubench import GpuBench

from .model import ResNet
from .train import Trainer


@pytest.mark.gpubench(batch_size=128, unit="images")
def test_resnet(gpubench: GpuBench) -> None:
    trainer = Trainer(gpubench.prepare(ResNet()), gpubench.device)
    images = torch.randint(256, (gpubench.batch_size, 3, 224, 224), dtype=torch.uint8)
    labels = torch.randint(1000, (gpubench.batch_size,))
    images, labels = images.pin_memory(), labels.pin_memory()
    for _ in gpubench.steps():
        trainer.step(images, labels)
