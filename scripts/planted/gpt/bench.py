import pytest
import torch

from pytest_gpubench import GpuBench

from .model import CONTEXT, GPT, VOCABULARY
from .train import Trainer


@pytest.mark.gpubench(batch_size=8, unit="sequences")
def test_gpt(gpubench: GpuBench) -> None:
    trainer = Trainer(gpubench.prepare(GPT()))
    tokens = torch.randint(VOCABULARY, (gpubench.batch_size, CONTEXT), device=gpubench.device)
    for _ in gpubench.steps():
        trainer.step(tokens)
