"""Imports a module only if ranks can still be forked afterwards."""

from __future__ import annotations

import gc
import importlib
import os
import select
import sys
import threading
import time

from pytest_gpubench.devices import cuda_driver
from pytest_gpubench.launch import processes

_IMPORT_LIMIT_S = 300


def preload(module: str, lifeline: int | None = None) -> None:
    """Try the import in a child. If it did no harm, the child goes on in this process's place.

    So a safe import is paid for once. The trial is given up when `lifeline` becomes readable.
    """
    if module in sys.modules:
        return
    reader, writer = os.pipe()
    parent = os.getpid()
    if (child := os.fork()) == 0:
        os.close(reader)
        if not _imports_safely(module):
            os._exit(0)
        os.write(writer, b"\n")
        os.close(writer)
        while os.getppid() == parent:
            time.sleep(0.001)
        return
    os.close(writer)
    watched = [reader] if lifeline is None else [reader, lifeline]
    if reader in select.select(watched, [], [], _IMPORT_LIMIT_S)[0] and os.read(reader, 1):
        os._exit(0)
    os.close(reader)
    processes.reap(child)


def _imports_safely(module: str) -> bool:
    gc.disable()
    try:
        importlib.import_module(module)
    except BaseException:
        return False  # The rank meets the same error, and reports it.
    # A collection in a rank would otherwise walk, and so copy, all that it shares with this.
    gc.freeze()
    gc.enable()
    if torch := sys.modules.get("torch"):
        # A pool of OpenMP threads does not survive a fork, so none may start here.
        torch.set_num_threads(1)
    return threading.active_count() == 1 and not _driver_has_started()


def _driver_has_started() -> bool:
    with os.scandir("/proc/self/fd") as descriptors:
        has_rocm = any(os.path.realpath(entry) == "/dev/kfd" for entry in descriptors)
    return has_rocm or cuda_driver.has_started()
