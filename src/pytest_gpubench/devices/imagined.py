"""The devices of a dry run, which are not there."""

from __future__ import annotations

from collections.abc import Mapping

from pytest_gpubench.devices.backend import Inventory, Runtime
from pytest_gpubench.devices.cpu import CpuBackend, CpuRuntime
from pytest_gpubench.results.record import Device


class ImaginedBackend(CpuBackend):
    name = "dry-run"

    def discover(self, environ: Mapping[str, str]) -> Inventory:
        return Inventory(
            tuple(
                Device(uuid=f"imagined-{i}", label=f"GPU {i}", name="imagined CUDA GPU", tf32=True)
                for i in range(self._count)
            )
        )

    def open(self, index: int, device: Device) -> Runtime:
        import torch

        runtime = CpuRuntime()
        runtime.device = torch.device("cuda", 0)
        return runtime
