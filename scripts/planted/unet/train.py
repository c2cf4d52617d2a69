import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .model import TIMESTEPS


class Trainer:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.device = model, device
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        self.alphas = (1 - torch.linspace(1e-4, 0.02, TIMESTEPS, device=device)).cumprod(0)
        self.smooth_loss = torch.zeros((), device=device)

    def step(self, latents: Tensor) -> None:
        timesteps = torch.randint(TIMESTEPS, (len(latents),), device=self.device)
        noise = torch.randn_like(latents)
        alphas = self.alphas[timesteps].view(-1, 1, 1, 1)
        noisy = alphas.sqrt() * latents + (1 - alphas).sqrt() * noise
        with torch.autocast(self.device.type, torch.bfloat16):
            predicted = self.model(noisy, timesteps)
        loss = F.mse_loss(predicted.float(), noise)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.smooth_loss = 0.99 * self.smooth_loss + 0.01 * loss.detach()
