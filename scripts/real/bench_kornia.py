import sys
from unittest.mock import MagicMock

import pytest
import torch

from pytest_gpubench import GpuBench

# kornia imports this native package, but needs it only to read and write image files.
sys.modules.setdefault("kornia_rs", MagicMock())

pytestmark = pytest.mark.gpubench(batch_size=32, unit="images")


def augment(gpubench: GpuBench, name: str) -> None:
    from kornia import augmentation

    transform = getattr(augmentation, name)(p=1.0)
    images = torch.rand(gpubench.batch_size, 3, 224, 224, device=gpubench.device)
    for _ in gpubench.steps():
        transform(images)


def test_channel_shuffle(gpubench: GpuBench) -> None:
    augment(gpubench, "RandomChannelShuffle")


def test_elastic(gpubench: GpuBench) -> None:
    augment(gpubench, "RandomElasticTransform")


def test_equalize(gpubench: GpuBench) -> None:
    augment(gpubench, "RandomEqualize")
