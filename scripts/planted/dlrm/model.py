"""A DLRM click model with 26 embedding tables: 170M parameters."""

from itertools import pairwise

import torch
from torch import Tensor, nn

DENSE, TABLES, ROWS, WIDTH = 13, 26, 50_000, 128


def mlp(*widths: int) -> nn.Module:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        layers.extend([nn.Linear(inputs, outputs), nn.ReLU()])
    return layers


class DLRM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, WIDTH) for _ in range(TABLES))
        self.bottom = mlp(DENSE, 512, 256, WIDTH)
        self.top = mlp(WIDTH + (TABLES + 1) ** 2, 1024, 1024, 512, 256)
        self.head = nn.Linear(256, 1)

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        x = self.bottom(dense)
        embedded = [table(sparse[:, index]) for index, table in enumerate(self.tables)]
        features = torch.stack([x, *embedded], 1)
        pairs = torch.bmm(features, features.transpose(1, 2))
        return self.head(self.top(torch.cat([x, pairs.flatten(1)], 1))).squeeze(1)
