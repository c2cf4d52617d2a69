"""A GPU as torch.cuda drives it. These are the lines that need real hardware."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from pytest_gpubench.errors import UserError


def probe(toolkit: str) -> dict[str, str]:
    """`toolkit` is the attribute of torch.version that a fitting build sets: cuda or hip."""
    import torch

    version = getattr(torch.version, toolkit)
    if version is None:
        raise UserError(f"torch {torch.__version__} was built without {toolkit.upper()}")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise UserError(f"torch {torch.__version__} says: {error}") from error
    libraries = {toolkit: str(version)}
    # A cuDNN that does not fit fails the cases that use it, with its own message.
    with suppress(RuntimeError):
        if cudnn := torch.backends.cudnn.version():
            libraries["cudnn" if toolkit == "cuda" else "miopen"] = str(cudnn)
    if torch.distributed.is_nccl_available():
        libraries["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return libraries


class GpuRuntime:
    """Marks are events on the current stream. Memory is what the caching allocator reserved."""

    collective = "nccl"

    def __init__(self, index: int, uuid: str | None = None, pci_address: str | None = None) -> None:
        """Raises unless the device has that UUID, or that address."""
        import torch

        self._cuda = torch.cuda
        self.device = torch.device("cuda", index)
        torch.cuda.set_device(index)
        seen: Any = torch.cuda.get_device_properties(index)
        if uuid and str(seen.uuid) != uuid.removeprefix("GPU-"):
            raise RuntimeError(f"this rank leased {uuid}, but torch gives it GPU-{seen.uuid}")
        # Older releases of torch do not give the address.
        if pci_address and hasattr(seen, "pci_bus_id"):
            bus = f"{seen.pci_domain_id:04x}:{seen.pci_bus_id:02x}"
            if not pci_address.startswith(bus):
                raise RuntimeError(f"this rank leased {pci_address}, but torch gives it {bus}")
        self._peak_bytes: int | None = None

    def mark(self) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record()
        return event

    def has_passed(self, mark: Any) -> bool:
        return bool(mark.query())

    def wait(self, mark: Any) -> None:
        mark.synchronize()

    def seconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1000

    def peak_bytes(self) -> int | None:
        # The benchmark may reset the allocator's own peak.
        if (peak := self._statistic("reserved_bytes", "peak")) is not None:
            self._peak_bytes = max(self._peak_bytes or 0, peak)
        return self._peak_bytes

    def held_bytes(self) -> int | None:
        return self._statistic("allocated_bytes", "current")

    def _statistic(self, name: str, which: str) -> int | None:
        try:
            # Cheaper than max_memory_reserved, which first flattens and sorts every statistic.
            return int(self._cuda.memory_stats_as_nested_dict(self.device)[name]["all"][which])
        except RuntimeError:
            return None  # A pluggable allocator keeps no statistics.
