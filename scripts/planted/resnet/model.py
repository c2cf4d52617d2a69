"""ResNet-50, which normalises its own input: 26M parameters."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MEAN, STD = (123.7, 116.3, 103.5), (58.4, 57.1, 57.4)
STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))


def conv_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.reduce = conv_norm(inputs, width, 1)
        self.spatial = conv_norm(width, width, 3, stride)
        self.expand = conv_norm(width, 4 * width, 1)
        same = inputs == 4 * width
        self.shortcut = nn.Identity() if same else conv_norm(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        identity = x
        y = F.relu(self.reduce(x), inplace=True)
        y = F.relu(self.spatial(y), inplace=True)
        y = self.expand(y)
        y += self.shortcut(identity)
        return F.relu(y, inplace=True)


class ResNet(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(STD).view(3, 1, 1))
        self.stem = conv_norm(3, 64, 7, 2)
        self.blocks = nn.Sequential()
        inputs = 64
        for width, depth, stride in STAGES:
            for index in range(depth):
                self.blocks.append(Bottleneck(inputs, width, stride if index == 0 else 1))
                inputs = 4 * width
        self.head = nn.Linear(inputs, 1000)

    def forward(self, images: Tensor) -> Tensor:
        x = (images - self.mean) / self.std
        x = F.max_pool2d(F.relu(self.stem(x), inplace=True), 3, 2, 1)
        x = self.blocks(x)
        return self.head(x.mean((2, 3)))
