"""Chooses the back end and the devices of a run."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence

from pytest_gpubench.devices.backend import Backend
from pytest_gpubench.devices.cpu import CpuBackend
from pytest_gpubench.devices.cuda import CudaBackend
from pytest_gpubench.devices.imagined import ImaginedBackend
from pytest_gpubench.devices.rocm import RocmBackend
from pytest_gpubench.errors import UserError
from pytest_gpubench.results.record import Hardware

_USE_CPU = "to run on the CPU instead, pass --gpubench-device cpu"
# Each CPU device is a process with torch in it.
_MOST_CPU_DEVICES = 256
_MOST_IMAGINED = 4096


def accelerators(others: Iterable[Backend]) -> list[Backend]:
    """In the order in which `auto` tries them. `others` come from the hook."""
    return [*others, CudaBackend(), RocmBackend()]


def choose(kind: str, count: int | None, backends: Sequence[Backend]) -> tuple[Backend, Hardware]:
    """The first `count` devices of that kind. The CPU never stands in for a broken accelerator."""
    if sys.platform != "linux":
        raise UserError(f"benchmarks run on Linux only, and this is {sys.platform}")
    names = ["auto", *(backend.name for backend in backends), "cpu"]
    if kind not in names:
        raise UserError(f"--gpubench-device: {kind!r} is not one of {', '.join(names)}")
    why = "--gpubench-device cpu was given" if kind == "cpu" else "no GPU was found"
    problems = []
    for backend in (backend for backend in backends if kind in ("auto", backend.name)):
        try:
            found = backend.discover(os.environ)
        except UserError as error:
            problems.append(error)
            continue
        if found and found.visible:
            if count and count > len(found.visible):
                mask = f" ({found.mask} hides {len(found.hidden)})" if found.hidden else ""
                raise UserError(
                    f"--gpus {count}: only {len(found.visible)} can be used here{mask}; "
                    "ask for fewer"
                )
            devices = found.visible[:count]
            return backend, Hardware(backend=backend.name, devices=devices, driver=found.driver)
        if found:
            why = f"{found.mask} hides every GPU"
    if problems:
        raise UserError(f"{problems[0]}; {_USE_CPU}")
    if kind not in ("auto", "cpu"):
        raise UserError(f"--gpubench-device {kind}: {why}; {_USE_CPU}")
    return _cpu(count or 1, why)


def _cpu(count: int, why: str) -> tuple[Backend, Hardware]:
    if count > _MOST_CPU_DEVICES:
        raise UserError(f"--gpus {count}: a CPU gives at most {_MOST_CPU_DEVICES} devices")
    backend = CpuBackend(count)
    note = f"These are CPU figures, not GPU figures: {why}."
    return backend, Hardware(backend="cpu", devices=backend.discover({}).visible, notes=(note,))


def imagined(count: int) -> tuple[Backend, Hardware]:
    if count > _MOST_IMAGINED:
        raise UserError(f"--gpus {count}: a dry run imagines at most {_MOST_IMAGINED} devices")
    backend = ImaginedBackend(count)
    note = "This is a dry run: memory is predicted, and nothing is measured."
    return backend, Hardware(
        backend=backend.name, devices=backend.discover({}).visible, notes=(note,)
    )
