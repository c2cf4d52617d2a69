"""NVIDIA GPUs, found through NVML."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pynvml

from pytest_gpubench.devices import cuda_driver, masks, pci, torch_gpu
from pytest_gpubench.devices.backend import Inventory, Reading, Runtime
from pytest_gpubench.errors import UserError
from pytest_gpubench.results.record import Device

_MASK = "CUDA_VISIBLE_DEVICES"
_AMPERE = 8
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_LACKING = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_THROTTLES = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
}


class CudaBackend:
    name = "cuda"

    def discover(self, environ: Mapping[str, str]) -> Inventory | None:
        try:
            pynvml.nvmlInit()
            try:
                cards, instances, faults = _list_devices()
                mask = _respell(environ.get(_MASK), instances)
                driver = pynvml.nvmlSystemGetDriverVersion()
            finally:
                pynvml.nvmlShutdown()
        except pynvml.NVMLError as error:
            if error.value in _NO_DRIVER and not pci.has_gpu(pci.NVIDIA):
                return None
            if _hides_all(environ.get(_MASK)):
                return Inventory((), mask=f"{_MASK}={environ[_MASK]}")
            raise UserError(
                f"this machine's NVIDIA GPUs cannot be used: NVML says '{error}'; "
                "see whether nvidia-smi works"
            ) from error
        # Nobody knows which index or UUID a card that does not answer has.
        avoided = (
            mask
            and masks.by_uuid(mask)
            and not masks.select(mask, _uuids(cards, instances)).problem
        )
        if faults and not (avoided or _hides_all(mask)):
            raise UserError(f"{faults[0]}; name the GPUs that work by their UUIDs in {_MASK}")
        if not cards:
            return None
        return _apply_mask(cards, instances, driver, mask, environ)

    def environment(self, devices: Sequence[Device]) -> Mapping[str, str | None]:
        return {_MASK: ",".join(device.uuid for device in devices)}

    def probe(self) -> dict[str, str]:
        return torch_gpu.probe("cuda")

    def open(self, index: int, device: Device) -> Runtime:
        # For a MIG instance, torch may give the UUID of the card that it is part of.
        is_whole = device.uuid.startswith("GPU-")
        return torch_gpu.GpuRuntime(index, uuid=device.uuid if is_whole else None)

    def sensor(self, device: Device) -> Callable[[], Reading]:
        pynvml.nvmlInit()
        return _Sensor(pynvml.nvmlDeviceGetHandleByUUID(device.uuid))


class _Sensor:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._unsupported: set[str] = set()

    def __call__(self) -> Reading:
        use = self._ask("UtilizationRates")
        power_mw, energy_mj = self._ask("PowerUsage"), self._ask("TotalEnergyConsumption")
        # A new binding has lost the old names, and an old driver lacks the new ones.
        heat = self._ask("TemperatureV Temperature", pynvml.NVML_TEMPERATURE_GPU)
        bits = self._ask("CurrentClocksEventReasons CurrentClocksThrottleReasons")
        processes = self._ask("ComputeRunningProcesses")
        return Reading(
            utilisation_percent=use.gpu if use else None,
            power_w=None if power_mw is None else power_mw / 1000,
            energy_j=None if energy_mj is None else energy_mj / 1000,
            temperature_c=heat,
            clock_mhz=self._ask("ClockInfo", pynvml.NVML_CLOCK_SM),
            throttling=None if bits is None else [why for b, why in _THROTTLES.items() if bits & b],
            pids=processes and [process.pid for process in processes],
        )

    def _ask(self, names: str, *args: Any) -> Any:
        for name in (name for name in names.split() if name not in self._unsupported):
            try:
                return getattr(pynvml, f"nvmlDeviceGet{name}")(self._handle, *args)
            except (AttributeError, pynvml.NVMLError) as error:
                if getattr(error, "value", None) in (None, *_LACKING):
                    self._unsupported.add(name)
        return None


def _hides_all(mask: str | None) -> bool:
    return mask is not None and masks.select(mask, []) == masks.Selection(())


def _uuids(cards: list[Device], instances: dict[Device, list[Device]]) -> list[str]:
    return [device.uuid for card in cards for device in (card, *instances.get(card, ()))]


def _list_devices() -> tuple[list[Device], dict[Device, list[Device]], list[str]]:
    """The cards, the MIG instances of those that are split, and what is wrong with any other."""
    cards, instances, faults = [], {}, []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError_NoPermission:
            continue  # A device cgroup, as Slurm sets, hides it from CUDA too.
        except pynvml.NVMLError as error:
            faults.append(f"GPU {index} does not answer: NVML says '{error}'")
            continue
        major, _ = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        # NVML writes the domain with eight digits, and the kernel with four.
        bus = _optional(pynvml.nvmlDeviceGetPciInfo, handle)
        address = bus.busId[-12:].lower() if bus else None
        cards.append(_describe(handle, f"GPU {index}", major, address))
        if (_optional(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
            slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
            parts = [
                _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, s) for s in slots
            ]
            instances[cards[-1]] = [
                _describe(part, f"GPU {index} MIG {slot}", major, address)
                for slot, part in enumerate(parts)
                if part is not None
            ]
    return cards, instances, faults


def _describe(handle: Any, label: str, major: int, address: str | None) -> Device:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return Device(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        label=label,
        name=pynvml.nvmlDeviceGetName(handle),
        memory_mib=memory.total >> 20 if memory else None,
        tf32=major >= _AMPERE,
        bf16=major >= _AMPERE,
        pci_address=address,
    )


def _respell(mask: str | None, instances: dict[Device, list[Device]]) -> str | None:
    """Put an instance's UUID for its older name, MIG-<card>/<GPU instance>/<compute instance>."""
    if mask is None or "/" not in mask:
        return mask
    uuids = {}
    for card, parts in instances.items():
        for part in parts:
            handle = pynvml.nvmlDeviceGetHandleByUUID(part.uuid)
            outer = pynvml.nvmlDeviceGetGpuInstanceId(handle)
            inner = pynvml.nvmlDeviceGetComputeInstanceId(handle)
            uuids[f"MIG-{card.uuid}/{outer}/{inner}"] = part.uuid
    return ",".join(uuids.get(entry.strip(), entry) for entry in mask.split(","))


def _apply_mask(
    cards: list[Device],
    instances: dict[Device, list[Device]],
    driver: str,
    mask: str | None,
    environ: Mapping[str, str],
) -> Inventory:
    numbered = cards
    # CUDA puts the fastest model first, where NVML goes by PCI address.
    mixed = len({card.name for card in cards}) > 1
    by_index = bool(mask) and not masks.by_uuid(mask or "")
    if mixed and by_index and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        by_uuid = {card.uuid: card for card in cards}
        numbered = [by_uuid[uuid] for uuid in cuda_driver.numbering(environ) if uuid in by_uuid]
    known = [*numbered, *(part for parts in instances.values() for part in parts)]
    selection = masks.select(mask, [device.uuid for device in known], len(numbered))
    setting = None if mask is None else f"{_MASK}={mask}"
    if selection.problem and not selection.positions:
        raise UserError(f"{setting} shows none of the {len(cards)} GPUs: {selection.problem}")

    def usable(devices: Sequence[Device]) -> list[Device]:
        return list(dict.fromkeys(part for d in devices for part in instances.get(d, [d])))

    visible = usable([known[position] for position in selection.positions])
    if selection.positions and not visible:
        raise UserError("the GPUs are in MIG mode but have no instance; see nvidia-smi mig")
    hidden = [device for device in usable(cards) if device not in visible]
    return Inventory(tuple(visible), tuple(hidden), driver, setting)


def _optional(call: Callable[..., Any], *args: Any) -> Any:
    try:
        return call(*args)
    except pynvml.NVMLError:
        return None
