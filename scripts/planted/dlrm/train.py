from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

MICRO_BATCHES = 2


class Trainer:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(self, dense: Tensor, sparse: Tensor, clicks: Tensor) -> None:
        for index in range(MICRO_BATCHES):
            rows = slice(index, None, MICRO_BATCHES)
            last = index == MICRO_BATCHES - 1
            with nullcontext() if last else self.model.no_sync():
                logits = self.model(dense[rows], sparse[rows])
                loss = F.binary_cross_entropy_with_logits(logits, clicks[rows])
                (loss / MICRO_BATCHES).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.loss = loss.detach()
