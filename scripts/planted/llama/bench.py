import pytest
import torch

from pytest_gpubench import GpuBench

from .generate import Generator
from .model import VOCABULARY, Llama


@pytest.mark.gpubench(precision="bf16-true", batch_size=32, unit="tokens")
def test_llama(gpubench: GpuBench) -> None:
    generator = Generator(gpubench.prepare(Llama()), gpubench.batch_size, gpubench.device)
    tokens = torch.randint(VOCABULARY, (gpubench.batch_size,), device=gpubench.device)
    for _ in gpubench.steps():
        tokens = generator.step(tokens, position=1024)
