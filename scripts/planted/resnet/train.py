import torch
import torch.nn.functional as F
from torch import Tensor, nn

MIXED_PRECISION = True


def random_flip(images: Tensor) -> Tensor:
    flip = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(flip, images.flip(-1), images)


class Trainer:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.device = model, device
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        self.total_loss = torch.zeros((), device=device)
        self.correct = torch.zeros((), device=device)

    def step(self, images: Tensor, labels: Tensor) -> None:
        images = images.to(self.device, non_blocking=True)
        labels = labels.to(self.device, non_blocking=True)
        images = random_flip(images)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=MIXED_PRECISION):
            logits = self.model(images)
            loss = F.cross_entropy(logits, labels, label_smoothing=0.1)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.total_loss += loss.detach()
        self.correct += (logits.argmax(1) == labels).sum()
