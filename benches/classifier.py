"""Trains a classifier on a fixed number of examples, whatever the length of the timed loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset

from .images import MOST_WORKERS
from .tasks import Example, Task
from .text_files import BadData

if TYPE_CHECKING:
    from pytest_gpubench import GpuBench

Batch = tuple[Tensor, Tensor]
Logits = Callable[[Tensor], Tensor]
# A large batch, or many ranks, would get through the generated examples in too few steps to learn.
FEWEST_STEPS = 32
NO_CLASS = -1


@dataclass(frozen=True, kw_only=True)
class Training:
    optimizer: torch.optim.Optimizer
    cosine: bool
    micro_batches: int
    examples: int
    """Over all ranks, where they are generated. The user's data is seen once."""


def train(gpubench: GpuBench, task: Task, logits_of: Logits, training: Training) -> int:
    """The timed loop, and then what it left of the budget. Gives the examples learned from."""
    optimizer, micro_batches = training.optimizer, training.micro_batches
    each = gpubench.batch_size * micro_batches
    a_step = each * gpubench.world_size
    if task.epoch is None:
        steps = max(training.examples // a_step, FEWEST_STEPS)
    elif not (steps := task.epoch // a_step):
        raise BadData(
            f"one step takes {a_step} examples, and {gpubench.data} has {task.epoch} to train on; "
            "give more, or lower --gpubench-batch-size"
        )
    batches = _Batches(gpubench, task, lambda n: task.training(n % (steps * a_step)), each)
    (group,) = optimizer.param_groups
    rate, done = group["lr"], 0

    def step(batch: Batch | BadData) -> None:
        nonlocal done
        inputs, labels = (whole.chunk(micro_batches) for whole in _on_device(gpubench, batch))
        for index in gpubench.accumulate(micro_batches):
            gpubench.backward(cross_entropy(logits_of(inputs[index]).float(), labels[index]))
        group["lr"] = rate * _schedule(done / steps, training.cosine)
        gpubench.update(optimizer)
        done += 1

    if task.epoch is None:
        for _ in gpubench.steps():
            step(batches[done])
    else:
        for batch in gpubench.steps(batches.load(count())):
            step(batch)
    for batch in batches.load(range(done, steps)):
        step(batch)
    return min(done, steps) * a_step


def _schedule(progress: float, cosine: bool) -> float:
    """Past the budget, the timed loop does the same work and leaves the weights as they are."""
    if progress >= 1:
        return 0.0
    return (1 + math.cos(math.pi * progress)) / 2 if cosine else 1.0


def accuracy(gpubench: GpuBench, task: Task, model: nn.Module, logits_of: Logits) -> float:
    """On the held-out examples, which the ranks share out."""
    total = task.held_out_count

    def example(number: int) -> Example:
        # A sharded model needs every rank in every pass, so the last batches are filled up.
        return task.held_out(number) if number < total else (task.held_out(0)[0], NO_CLASS)

    passes = math.ceil(total / (gpubench.batch_size * gpubench.world_size))
    right = torch.zeros((), dtype=torch.int64, device=gpubench.device)
    model.eval()
    with torch.no_grad():
        for batch in _Batches(gpubench, task, example, gpubench.batch_size).load(range(passes)):
            inputs, labels = _on_device(gpubench, batch)
            right += (logits_of(inputs).argmax(-1) == labels).sum()
    if gpubench.world_size > 1:
        dist.all_reduce(right)
    return int(right) / total


@dataclass
class _Batches(Dataset[Any]):
    """This rank's examples in each step."""

    gpubench: GpuBench
    task: Task
    example: Callable[[int], Example]
    each: int

    def __getitem__(self, step: int) -> Batch | BadData:
        first = (step * self.gpubench.world_size + self.gpubench.rank) * self.each
        try:
            inputs, labels = zip(*map(self.example, range(first, first + self.each)), strict=True)
        except BadData as error:
            # Raised in a worker, it would arrive inside that worker's traceback.
            return error
        return torch.from_numpy(np.stack(inputs)), torch.tensor(labels)

    def load(self, steps: Iterable[int]) -> Iterable[Batch | BadData]:
        if self.task.epoch is None:
            return map(self.__getitem__, steps)
        return DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=min(self.gpubench.cores, MOST_WORKERS),
            pin_memory=self.gpubench.device.type != "cpu",
            # Or starting a loader would change dropout's random numbers.
            generator=torch.Generator(),
        )


def _on_device(gpubench: GpuBench, batch: Batch | BadData) -> Batch:
    if isinstance(batch, BadData):
        raise batch
    inputs, labels = (tensor.to(gpubench.device, non_blocking=True) for tensor in batch)
    return inputs, labels
