"""Puts a model on its rank's device and applies what `prepare` was asked for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

Blocks = type[nn.Module] | tuple[type[nn.Module], ...] | None


def find_blocks(model: nn.Module, kinds: Blocks) -> list[nn.Module]:
    """The modules of these classes; by default, the members of the outermost lists of layers."""
    if kinds is not None:
        found = [module for module in model.modules() if isinstance(module, kinds)]
        if not found:
            raise ValueError(f"prepare: the model has no block of class {kinds}")
        return [module for module in found if module is not model]
    if isinstance(model, nn.ModuleList | nn.Sequential):
        members = [
            block
            for child in model.children()
            for block in (find_blocks(child, None) if isinstance(child, nn.ModuleList) else [child])
        ]
        return [block for block in members if next(block.parameters(), None) is not None]
    return [block for child in model.children() for block in find_blocks(child, None)]


def cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Convert the weights and, from now on, the floating-point inputs."""
    for tensor in (*model.parameters(), *model.buffers()):
        # Module.to would also turn complex buffers, such as rotary tables, into real ones.
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
    if dtype == torch.float32:
        return

    def convert(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(convert, value))
        if type(value) is dict:
            return {key: convert(member) for key, member in value.items()}
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(dtype) if is_float else value

    model.register_forward_pre_hook(lambda _, *inputs: convert(inputs), with_kwargs=True)


def copy_from_rank_zero(model: nn.Module, device: torch.device) -> None:
    """One tensor at a time, so that a model that is to be sharded need not fit on the device."""
    for tensor in (*model.parameters(), *model.buffers()):
        staged = tensor.detach().to(device).contiguous()
        dist.broadcast(staged, src=0)
        tensor.detach().copy_(staged)


def checkpoint_blocks(blocks: list[nn.Module]) -> None:
    from torch.utils.checkpoint import checkpoint

    if not blocks:
        raise ValueError("prepare: found no list of layers to checkpoint; name a class in blocks=")
    for block in blocks:

        def forward(*args: Any, _plain: Any = block.forward, **kwargs: Any) -> Any:
            return checkpoint(_plain, *args, use_reentrant=False, **kwargs)

        block.forward = forward


def shard(model: nn.Module, blocks: list[nn.Module], device: torch.device, offload: bool) -> None:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    # Offloaded gradients are on the host when they are clipped or checked for overflow.
    backends = {"cpu": "gloo", device.type: dist.Backend.default_device_backend_map[device.type]}
    both = ",".join(f"{kind}:{backend}" for kind, backend in backends.items())
    if not dist.is_initialized():
        dist.init_process_group(both, store=dist.HashStore(), rank=0, world_size=1)
    group: Any = dist.new_group(backend=both) if offload else dist.group.WORLD
    mesh = DeviceMesh.from_group(group, device.type, mesh_dim_names=("shard",))
    policy = CPUOffloadPolicy(pin_memory=device.type != "cpu") if offload else OffloadPolicy()
    # Inner modules first: each call takes the parameters that no earlier one has.
    for module in (*reversed(blocks), model):
        fully_shard(module, mesh=mesh, offload_policy=policy)


def replicate(model: nn.Module, device: torch.device, find_unused: bool) -> nn.Module:
    device_ids = None if device.type == "cpu" else [device]
    return DistributedDataParallel(model, device_ids, find_unused_parameters=find_unused)


@contextmanager
def without_reduction(model: nn.Module) -> Iterator[None]:
    """Keep gradients on their rank, for all but the last micro-batch of a step."""
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    else:
        sharded: Any = model
        sharded.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            sharded.set_requires_gradient_sync(True)
