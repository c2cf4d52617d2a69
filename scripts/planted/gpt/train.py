import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Trainer:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=6e-4)
        self.losses: list[Tensor | float] = []

    def step(self, tokens: Tensor) -> None:
        targets = F.pad(tokens[:, 1:], (0, 1), value=-100)
        with torch.autocast(tokens.device.type, torch.bfloat16):
            logits = self.model(tokens)
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.detach())
