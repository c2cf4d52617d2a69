"""Lets torch run its CUDA code, from autocast to FSDP, in a process that has no GPU.

The process ends with its case, so nothing here is undone.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode, fake_tensor
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _foreach_supported_types
from torch.utils import _foreach_utils

from pytest_gpubench.rank.predict import card, kernels
from pytest_gpubench.rank.predict.step_counter import StepCounter
from pytest_gpubench.rank.predict.storages import Storages

_GUARDS = "_ZN3c104impl26device_guard_impl_registryE"
_CUDA, _XLA, _META = 1, 9, 14
"""Of c10::DeviceType, whose numbers are part of torch's stable interface."""
_LIBRARIES: list[torch.library.Library] = []


def install(storages: Storages, counter: StepCounter) -> None:
    _guard_nothing()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    _make_fakes_look_real()
    _decide_without_values(counter)
    _let_tensors_move(storages)
    _choose_cudas_kernels()
    _mark_recurrent_layers(counter)
    _stand_in_for_ddp(storages, counter)


def _guard_nothing() -> None:
    """C++ makes a device current through a guard. XLA has none, and borrows the meta device's."""
    torch._C._ensureCUDADeviceGuardSet()
    c10 = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
    guards = (ctypes.c_void_p * (_META + 1)).in_dll(c10, _GUARDS)
    guards[_XLA] = guards[_META]
    # So does CUDA in a torch that was built for the CPU, for the compiler's own fake tensors.
    guards[_CUDA] = guards[_CUDA] or guards[_META]


def is_stand_in(found: object) -> bool:
    return isinstance(found, card.StandIn | DistributedDataParallel)


def _make_fakes_look_real() -> None:
    type.__setattr__(FakeTensorMode, "avoid_device_init", True)
    vars(fake_tensor)["init_gpu_context"] = card.nothing
    # Python code is to see the device that the tracer hides from C++.
    type.__setattr__(FakeTensor, "is_cuda", property(lambda t: t.fake_device.type == "cuda"))
    for name in ("device", "is_cuda"):
        setattr(DTensor, name, property(attrgetter(f"_local_tensor.{name}")))

    type.__setattr__(torch.Tensor, "pin_memory", lambda tensor, *_, **__: tensor)


def _decide_without_values(counter: StepCounter) -> None:
    """Replace two checks of values: trunc_normal_'s redraw, and the fp16 scaler's skip."""

    def update(scaler: object, optimizer: Any, state: object, *args: Any, **kwargs: Any) -> Any:
        counter.add("waits", 1, "the fp16 scaler's check for overflow")
        return optimizer.step(*args, **kwargs)

    vars(nn.init)["_no_grad_trunc_normal_"] = lambda tensor, *_, **__: tensor.detach().normal_()
    type.__setattr__(torch.GradScaler, "_maybe_opt_step", update)


def _let_tensors_move(storages: Storages) -> None:
    """A parameter that goes to the device turns fake, and must stay the object that it was."""
    data: Any = torch._C.TensorBase.data

    def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
        if FakeTensor not in (type(tensor), type(other)) and tensor.device == other.device:
            data.__set__(tensor, other)
            return
        new = other.detach().requires_grad_(tensor.requires_grad)
        if isinstance(tensor, nn.Parameter):
            new = nn.Parameter(new, tensor.requires_grad)
            storages.give("weights", [new])
        tensor.__class__, new.__class__ = type(new), type(tensor)
        tensor.__dict__, new.__dict__ = {**vars(tensor), "shadow": None, **vars(new)}, vars(tensor)
        torch._C._swap_tensor_impl(tensor, new)

    def apply(module: nn.Module, convert: Any, recurse: bool = True) -> nn.Module:
        for child in module.children() if recurse else ():
            child._apply(convert)
        for parameter in module.parameters(recurse=False):
            with torch.no_grad():
                converted = convert(parameter)
            if converted is not parameter:
                become(parameter, converted)
        for name, buffer in module._buffers.items():
            module._buffers[name] = None if buffer is None else convert(buffer)
        return module

    type.__setattr__(torch.Tensor, "data", property(data.__get__, become))
    type.__setattr__(nn.Module, "_apply", apply)


def _choose_cudas_kernels() -> None:
    # Optimizers and clipping work on all tensors at once on CUDA, which takes more memory.
    _foreach_supported_types.append(FakeTensor)
    _foreach_utils._foreach_supported_types.append(FakeTensor)
    # The one operator for a whole encoder layer in inference would hide its products and tensors.
    torch.backends.mha.set_fastpath_enabled(False)
    library = torch.library.Library("aten", "IMPL")
    # The kernels stay registered only while their library lives.
    _LIBRARIES.append(library)
    for name, kernel in kernels.OWN_CHOICES.items():
        library.impl(name, kernel, "AutogradCUDA")


def _mark_recurrent_layers(counter: StepCounter) -> None:
    """Here such a layer runs cell by cell. cuDNN runs it in one call, so it is one launch."""

    def marked(layer: Callable[..., Any]) -> Callable[..., Any]:
        def run(inputs: torch.Tensor, *args: Any) -> Any:
            by_cudnn = inputs.is_cuda and torch.backends.cudnn.enabled
            counter.add("launches", by_cudnn)
            counter.origins.in_recurrent_layer = by_cudnn
            try:
                return layer(inputs, *args)
            finally:
                counter.origins.in_recurrent_layer = False

        return run

    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        setattr(torch._VF, name, marked(getattr(torch._VF, name)))


def _stand_in_for_ddp(storages: Storages, counter: StepCounter) -> None:
    """Replace DDP, whose reducer cannot hold fake tensors, by a second copy of the gradients.

    All of its buckets count as one collective.
    """

    def start(self: Any, module: nn.Module, *_: object, **options: object) -> None:
        nn.Module.__init__(self)
        self.module, self.require_backward_grad_sync = module, True
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.reduced_bytes = sum(parameter.nbytes for parameter in trained)
        self.finds_unused = bool(options.get("find_unused_parameters"))
        if not options.get("gradient_as_bucket_view"):
            self.buckets = [torch.empty_like(parameter) for parameter in trained]
            storages.give("gradients", self.buckets)

    @torch._disable_dynamo
    def count_reduction(self: Any) -> None:
        reduces = torch.is_grad_enabled() and self.require_backward_grad_sync
        if reduces and torch.distributed.get_world_size() > 1:
            counter.add("collectives", 1, "DDP's all-reduce")
            counter.add("collective_bytes", self.reduced_bytes, "DDP's all-reduce")
            counter.add("collectives", self.finds_unused, "DDP's find_unused_parameters")

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        count_reduction(self)
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self: Any) -> Iterator[None]:
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    members = {
        "__init__": start,
        "forward": forward,
        "no_sync": no_sync,
        "register_comm_hook": card.nothing,
        "train": nn.Module.train,
    }
    for name, member in members.items():
        setattr(DistributedDataParallel, name, member)
