"""Whether a vendor's GPU is plugged in, which the kernel knows even with no driver."""

from __future__ import annotations

from pathlib import Path

NVIDIA = "0x10de"
AMD = "0x1002"

_DEVICES = Path("/sys/bus/pci/devices")
_DISPLAY, _ACCELERATOR = "0x03", "0x12"


def has_gpu(vendor: str) -> bool:
    return any(
        _read(path / "vendor") == vendor
        and _read(path / "class").startswith((_DISPLAY, _ACCELERATOR))
        for path in _DEVICES.glob("*")
    )


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
