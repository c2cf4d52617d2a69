"""Follows the storages of fake tensors from allocation to their end, and learns their roles."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensor
from torch.nn.modules.module import (
    register_module_forward_pre_hook,
    register_module_parameter_registration_hook,
)
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pytest_gpubench.rank.predict.timeline import Owner, Role, Timeline


class Storages:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._known: dict[int, tuple[Owner, int]] = {}
        """By address: the owner, and its size."""
        self._role: Role = "activations"
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def watch(self) -> None:
        register_module_forward_pre_hook(self._before_forward)
        register_module_parameter_registration_hook(lambda *given: self.give("weights", given))
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)
        resize = torch.UntypedStorage.resize_

        def resize_(storage: torch.UntypedStorage, size: int) -> Any:
            """FSDP frees a block's gathered weights this way."""
            resized = resize(storage, size)
            if storage._cdata in self._known:
                self._note(storage, self._known[storage._cdata][0].on_device)
            return resized

        torch.UntypedStorage.resize_ = resize_  # type: ignore[method-assign,assignment]

    def see(self, tensor: FakeTensor) -> None:
        kind = tensor.fake_device.type
        if tensor.layout == torch.strided and kind != "meta":
            self._note(tensor.untyped_storage(), kind == "cuda")

    def name_roles(self) -> None:
        """Give the tensors of every module that has run their roles."""
        for module in list(self._modules):
            self._before_forward(module)

    def _note(self, storage: torch.UntypedStorage, on_device: bool) -> None:
        address, size = storage._cdata, storage.nbytes()
        if address not in self._known:
            self._known[address] = Owner(on_device, self._role), 0
            weakref.finalize(storage, self._forget, address).atexit = False
        owner, before = self._known[address]
        if size != before:
            self._known[address] = owner, size
            self._timeline.resize(owner, size)

    def _forget(self, address: int) -> None:
        self._timeline.resize(self._known.pop(address)[0], 0)

    def give(self, role: Role, tensors: Iterable[object]) -> None:
        for tensor in tensors:
            local: Any = getattr(tensor, "_local_tensor", tensor)
            if isinstance(local, FakeTensor) and local.layout == torch.strided:
                known = self._known.get(local.untyped_storage()._cdata)
                if known:
                    known[0].role = role

    def _before_forward(self, module: nn.Module, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        if module not in self._modules:
            self._modules.add(module)
        self._give_parameters([p for p in module._parameters.values() if p is not None])
        self.give("weights", module._buffers.values())

    def _give_parameters(self, parameters: list[nn.Parameter]) -> None:
        self.give("weights", parameters)
        self.give("gradients", (p.grad for p in parameters if p.is_leaf))

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        self._give_parameters([p for group in optimizer.param_groups for p in group["params"]])
        self._role = "optimizer"

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        self._role = "activations"
        self.give("optimizer", (v for state in optimizer.state.values() for v in state.values()))
