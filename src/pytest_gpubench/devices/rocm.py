"""AMD GPUs, found through amdsmi."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import io
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pytest_gpubench.devices import masks, pci, torch_gpu
from pytest_gpubench.devices.backend import Inventory, Reading, Runtime
from pytest_gpubench.errors import UserError
from pytest_gpubench.results.record import Device

_OUTER_MASK = "ROCR_VISIBLE_DEVICES"
# The first of these that is set indexes what the outer mask has left.
_INNER_MASKS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_HAS_TF32 = ("gfx94", "gfx95")
_NEAR_LIMIT_C = 3
_THROTTLES = {
    "acc_ppt_pwr": "power cap",
    "acc_prochot_thrm": "hardware thermal",
    "acc_socket_thrm": "thermal",
    "acc_hbm_thrm": "memory thermal",
    "acc_vr_thrm": "regulator thermal",
}


class RocmBackend:
    name = "rocm"

    def discover(self, environ: Mapping[str, str]) -> Inventory | None:
        try:
            smi = _library()
            handles = smi.amdsmi_get_processor_handles()
            cards = _list_devices(smi, handles)
        # Without ROCm's own library, the import fails in several ways.
        except Exception as error:
            if not _is_meant_for_rocm():
                return None
            raise UserError(
                f"this machine's AMD GPUs cannot be used: amdsmi says {error!r}; "
                "install ROCm 6.4 or later, and the amdsmi package of the same version"
            ) from error
        if not cards:
            return None
        driver = _optional(smi.amdsmi_get_gpu_driver_info, handles[0]) or {}
        return _apply_masks(cards, driver.get("driver_version"), environ)

    def environment(self, devices: Sequence[Device]) -> Mapping[str, str | None]:
        # By index, since some cards have no UUID and amdsmi's is not always the runtime's.
        mask = ",".join(str(device.index) for device in devices)
        return {**dict.fromkeys(_INNER_MASKS), _OUTER_MASK: mask}

    def probe(self) -> dict[str, str]:
        return torch_gpu.probe("hip")

    def open(self, index: int, device: Device) -> Runtime:
        return torch_gpu.GpuRuntime(index, pci_address=device.pci_address)

    def sensor(self, device: Device) -> Callable[[], Reading]:
        smi = _library()
        handles = smi.amdsmi_get_processor_handles()
        by_address = {smi.amdsmi_get_gpu_device_bdf(handle).lower(): handle for handle in handles}
        return _Sensor(smi, by_address[device.pci_address])


class _Sensor:
    def __init__(self, smi: Any, handle: Any) -> None:
        self._smi, self._handle = smi, handle
        self._violations: Mapping[str, Any] = {}

    def __call__(self) -> Reading:
        smi, handle = self._smi, self._handle

        def number(call: Callable[..., Any], key: str, *args: Any) -> float | None:
            return _number((_optional(call, handle, *args) or {}).get(key))

        power = _optional(smi.amdsmi_get_power_info, handle) or {}
        energy = _optional(smi.amdsmi_get_energy_count, handle) or {}
        ticks, tick_uj = (
            _number(energy.get(k)) for k in ("energy_accumulator", "counter_resolution")
        )
        hotspot = (smi.AmdSmiTemperatureType.HOTSPOT, smi.AmdSmiTemperatureMetric.CURRENT)
        processes = _optional(smi.amdsmi_get_gpu_process_list, handle)
        return Reading(
            utilisation_percent=number(smi.amdsmi_get_gpu_activity, "gfx_activity"),
            power_w=_number(power.get("current_socket_power"))
            or _number(power.get("average_socket_power"))
            or None,
            energy_j=ticks * tick_uj / 1e6 if ticks and tick_uj else None,
            temperature_c=_number(_optional(smi.amdsmi_get_temp_metric, handle, *hotspot)),
            clock_mhz=number(smi.amdsmi_get_clock_info, "clk", smi.AmdSmiClkType.GFX),
            throttling=self._throttling(),
            # Every process that has started the driver is listed, with or without this card.
            pids=processes and [process["pid"] for process in processes if process["mem"]],
        )

    def _throttling(self) -> list[str] | None:
        """The counters of time spent throttled that have risen since the last reading."""
        before = self._violations
        now = self._violations = (
            _optional(self._smi.amdsmi_get_violation_status, self._handle) or {}
        )
        known = [key for key in _THROTTLES if _number(now.get(key)) is not None]
        risen = [
            key for key in known if isinstance(before.get(key), int) and now[key] > before[key]
        ]
        return [_THROTTLES[key] for key in risen] if known else self._older_throttling()

    def _older_throttling(self) -> list[str] | None:
        """Before the MI300 a card says only that it is throttled, so its heat has to tell why."""
        smi, handle = self._smi, self._handle
        status = (_optional(smi.amdsmi_get_gpu_metrics_info, handle) or {}).get("throttle_status")
        if not _number(status):
            return None if _number(status) is None else []
        metrics, hotspot = smi.AmdSmiTemperatureMetric, smi.AmdSmiTemperatureType.HOTSPOT
        heat, limit = (
            _number(_optional(smi.amdsmi_get_temp_metric, handle, hotspot, metric))
            for metric in (metrics.CURRENT, metrics.CRITICAL)
        )
        return ["thermal" if heat and limit and heat >= limit - _NEAR_LIMIT_C else "unspecified"]


def _library() -> Any:
    with contextlib.redirect_stdout(io.StringIO()):
        smi = importlib.import_module("amdsmi")
    smi.amdsmi_init()
    return smi


def _is_meant_for_rocm() -> bool:
    """The graphics of a laptop's AMD processor are no reason to refuse a run on its CPU."""
    if pci.has_instinct():
        return True
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if "rocm" in importlib.metadata.version("torch"):
            return pci.has_gpu(pci.AMD)
    return Path("/opt/rocm").exists() and Path("/dev/kfd").exists()


def _list_devices(smi: Any, handles: Sequence[Any]) -> list[Device]:
    """In the runtime's order, which is not amdsmi's."""
    found = [(smi.amdsmi_get_gpu_enumeration_info(h), at, h) for at, h in enumerate(handles)]
    cards = []
    for index, (ids, number, handle) in enumerate(sorted(found, key=lambda f: f[0]["hip_id"])):
        asic = smi.amdsmi_get_gpu_asic_info(handle)
        memory = _optional(smi.amdsmi_get_gpu_memory_total, handle, smi.AmdSmiMemoryType.VRAM)
        cards.append(
            Device(
                uuid=f"GPU-{ids['hip_uuid'].removeprefix('GPU-').lower()}",
                label=f"GPU {number}",
                name=asic["market_name"],
                memory_mib=memory >> 20 if memory else None,
                tf32=asic["target_graphics_version"].startswith(_HAS_TF32),
                index=index,
                pci_address=smi.amdsmi_get_gpu_device_bdf(handle).lower(),
            )
        )
    taken = Counter(card.uuid for card in cards)
    return [
        card
        if taken[card.uuid] == 1 and card.uuid.removeprefix("GPU-").strip("0x")
        else replace(card, uuid=f"PCI-{card.pci_address}")
        for card in cards
    ]


def _apply_masks(cards: list[Device], driver: str | None, environ: Mapping[str, str]) -> Inventory:
    inner = [name for name in _INNER_MASKS if name in environ][:1]
    names = [name for name in (_OUTER_MASK, *inner) if name in environ]
    setting = " ".join(f"{name}={environ[name]}" for name in names) or None
    visible = cards
    for name in names:
        selection = masks.select(environ[name], [device.uuid for device in visible])
        if visible and selection.problem and not selection.positions:
            raise UserError(
                f"{setting} shows none of the {len(cards)} GPUs: in {name}, {selection.problem}"
            )
        visible = [visible[position] for position in selection.positions]
    hidden = tuple(card for card in cards if card not in visible)
    return Inventory(tuple(visible), hidden, driver, setting)


def _optional(call: Callable[..., Any], *args: Any) -> Any:
    try:
        return call(*args)
    except Exception:
        return None


def _number(value: object) -> float | None:
    """amdsmi gives the text "N/A" for what a card does not support."""
    return value if isinstance(value, int | float) else None
