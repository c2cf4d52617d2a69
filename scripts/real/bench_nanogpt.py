import pytest
import torch
from model import GPT, GPTConfig

from pytest_gpubench import GpuBench


@pytest.mark.gpubench(precision="bf16", batch_size=8, unit="sequences")
def test_train(gpubench: GpuBench) -> None:
    model = gpubench.prepare(GPT(GPTConfig()))
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(50257, (gpubench.batch_size, 1024), device=gpubench.device)
    for _ in gpubench.steps():
        with gpubench.autocast():
            loss = model(tokens, tokens)[1]
        gpubench.backward(loss)
        gpubench.update(optimizer)
