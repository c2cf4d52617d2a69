"""Which cores a device's rank runs on."""

from __future__ import annotations

import os
from collections.abc import Sequence

from pytest_gpubench.devices import pci
from pytest_gpubench.host import usable_cores
from pytest_gpubench.results.record import Device


def threads_for_each(devices: Sequence[Device]) -> int:
    """A device's share of the cores, the same however many of the run's devices are busy."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdecimal() and int(chosen):
        return int(chosen)
    return max(usable_cores() // len(devices), 1)


def nearby_cores(devices: Sequence[Device], threads: int) -> dict[str, list[int]]:
    """By UUID, the allowed cores of a device's NUMA node; none unless all its devices fit there."""
    allowed = os.sched_getaffinity(0)
    near = {d.uuid: allowed & pci.local_cores(d.pci_address) for d in devices if d.pci_address}
    return {
        uuid: sorted(cores)
        for uuid, cores in near.items()
        if len(cores) >= threads * list(near.values()).count(cores)
    }
