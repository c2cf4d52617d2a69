import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Trainer:
    def __init__(self, model: nn.Module) -> None:
        self.model = torch.compile(model)
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def step(self, images: Tensor, labels: Tensor) -> None:
        with torch.autocast(images.device.type, torch.bfloat16):
            loss = F.cross_entropy(self.model(images), labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
