"""Seeds the random generators that a benchmark may draw from."""

from __future__ import annotations

import random
import sys

import torch


def seed_all(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    numpy = sys.modules.get("numpy")
    if numpy:
        numpy.random.seed(seed)
