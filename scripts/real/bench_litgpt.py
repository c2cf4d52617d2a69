"""The package was renamed twice, so each benchmark imports its own."""

import pytest
import torch
import torch.nn.functional as F

from pytest_gpubench import GpuBench

pytestmark = pytest.mark.gpubench(precision="bf16", batch_size=4, unit="sequences")


def random_tokens(gpubench: GpuBench) -> torch.Tensor:
    return torch.randint(50000, (gpubench.batch_size, 2048), device=gpubench.device)


def test_train(gpubench: GpuBench) -> None:
    from lit_parrot import Parrot

    model = gpubench.prepare(Parrot.from_name("pythia-160m"))
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = random_tokens(gpubench)
    for _ in gpubench.steps():
        with gpubench.autocast():
            loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        gpubench.backward(loss)
        gpubench.update(optimizer)


def test_chunked_loss(gpubench: GpuBench) -> None:
    from lit_gpt import GPT
    from lit_gpt.utils import chunked_cross_entropy

    model = gpubench.prepare(GPT.from_name("pythia-160m"))
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = random_tokens(gpubench)
    for _ in gpubench.steps():
        with gpubench.autocast():
            loss = chunked_cross_entropy(model(tokens), tokens)
        gpubench.backward(loss)
        gpubench.update(optimizer)


def test_lora(gpubench: GpuBench) -> None:
    from litgpt import lora, utils

    network = lora.GPT.from_name("pythia-160m", lora_r=8, lora_query=True, lora_value=True)
    lora.mark_only_lora_as_trainable(network)
    model = gpubench.prepare(network)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    tokens = random_tokens(gpubench)
    for _ in gpubench.steps():
        with gpubench.autocast():
            loss = utils.chunked_cross_entropy(model(tokens, lm_head_chunk_size=128), tokens)
        gpubench.backward(loss)
        gpubench.update(optimizer)
