import torch
from torch import Tensor, nn

from .model import HEAD_WIDTH, KV_HEADS, LAYERS

CONTEXT, END, TEMPERATURE = 2048, 128001, 0.8


def sample(logits: Tensor) -> Tensor:
    best, tokens = logits.topk(50)
    probabilities = (best.float() / TEMPERATURE).softmax(-1)
    choice = (probabilities / torch.empty_like(probabilities).exponential_()).argmax(-1, True)
    return tokens.gather(-1, choice).squeeze(-1)


class Generator:
    def __init__(self, model: nn.Module, rows: int, device: torch.device) -> None:
        self.model = model.eval()
        shape = (LAYERS, 2, rows, KV_HEADS, CONTEXT, HEAD_WIDTH)
        self.caches = torch.zeros(shape, dtype=torch.bfloat16, device=device)
        self.finished = torch.zeros(rows, dtype=torch.bool, device=device)

    @torch.no_grad()
    def step(self, tokens: Tensor, position: int) -> Tensor:
        logits = self.model(tokens, self.caches, position)
        tokens = sample(logits)
        self.finished |= tokens == END
        return tokens.masked_fill(self.finished, END)
