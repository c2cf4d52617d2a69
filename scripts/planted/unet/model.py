"""A diffusion U-Net for 64 by 64 latents, with attention at its lowest resolution."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHANNELS, TIMESTEPS, TIME_WIDTH, HEAD_WIDTH = 4, 1000, 1024, 64
WIDTHS = (192, 384, 768)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.GroupNorm(32, inputs), nn.GroupNorm(32, outputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.time = nn.Linear(TIME_WIDTH, outputs)
        self.skip = nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        y = self.conv1(F.silu(self.norm1(x)))
        y = y + self.time(time)[:, :, None, None]
        y = self.conv2(F.silu(self.norm2(y)))
        return y + self.skip(x)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, width)
        self.qkv = nn.Conv2d(width, 3 * width, 1)
        self.out = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(x)).flatten(2).unflatten(1, (3, -1, HEAD_WIDTH))
        q, k, v = qkv.transpose(-1, -2).contiguous().unbind(1)
        y = F.scaled_dot_product_attention(q, k, v)
        return x + self.out(y.transpose(-1, -2).reshape(x.shape))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.times = nn.Embedding(TIMESTEPS, TIME_WIDTH)
        self.first = nn.Conv2d(CHANNELS, WIDTHS[0], 3, padding=1)
        self.down = nn.ModuleList(Residual(a, b) for a, b in pairwise(WIDTHS))
        self.middle = nn.Sequential(*[Attention(WIDTHS[-1]) for _ in range(6)])
        self.up = nn.ModuleList(Residual(2 * a, b) for a, b in pairwise(WIDTHS[::-1]))
        self.last = nn.Conv2d(WIDTHS[0], CHANNELS, 3, padding=1)

    def forward(self, x: Tensor, timesteps: Tensor) -> Tensor:
        time = self.times(timesteps)
        x = self.first(x)
        skips = []
        for block in self.down:
            skips.append(block(x, time))
            x = F.avg_pool2d(skips[-1], 2)
        x = self.middle(x)
        for block in self.up:
            x = torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1)
            x = block(x, time)
        return self.last(x)
