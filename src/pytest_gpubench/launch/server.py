"""The warm template: an interpreter that imports torch once and forks a rank on request.

It runs none of the user's code and never starts a driver. Above it sits a keeper, which does
nothing until the pytest process has gone, however it went, and then ends every descendant.
Both adopt orphans, so not even a process in a session of its own gets away.
"""

from __future__ import annotations

import ctypes
import gc
import importlib
import os
import select
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import NoReturn

import psutil
from msgspec import Struct

from pytest_gpubench.devices import cuda_driver
from pytest_gpubench.launch.channel import Channel, ChannelClosed

RANK_MODULE = "pytest_gpubench.launch.rank"

_PR_SET_CHILD_SUBREAPER = 36
_IMPORT_LIMIT_S = 300
# A process that is stuck in a driver outlives SIGKILL, and must not hold up the run.
_DYING_LIMIT_S = 10


class Preload(Struct, tag=True):
    """Import a module, if that is safe. The reply's text says why not."""

    module: str


class Spawn(Struct, tag=True):
    """Start a rank, on the channel and the output pipe that come with this. Replies its pid."""

    environment: dict[str, str]
    folder: str
    fresh: bool


class Reap(Struct, tag=True):
    """End a rank and its descendants. Replies its exit code. Until then its pid stays its own."""

    pid: int


class Sweep(Struct, tag=True):
    """End whatever the ranks left behind."""


class Reply(Struct):
    number: int | None = None
    text: str | None = None


def main() -> NoReturn:
    control = socket.socket(fileno=int(sys.argv[1]))
    _adopt_orphans()
    if os.fork() == 0:
        try:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            _adopt_orphans()
            _serve(Channel(control, Preload | Spawn | Reap | Sweep))
        except ChannelClosed:
            pass
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    control.close()
    # Standard input is a pipe that only the pytest process can write to.
    while not select.select([0], [], [], 5)[0]:
        _bury()
    _end_descendants()
    shutil.rmtree(sys.argv[2], ignore_errors=True)
    os._exit(0)


def _serve(channel: Channel) -> NoReturn:
    while True:
        match channel.receive():
            case Preload(module):
                reply = Reply(text=_preload(module))
            case Spawn() as request:
                reply = Reply(number=_spawn(request, channel))
            case Reap(pid):
                reply = Reply(number=_reap(pid))
            case _:
                _end_descendants()
                reply = Reply()
        channel.send(reply)


def _preload(module: str) -> str | None:
    """Try the import in a child. If it did no harm, the child is the template from now on."""
    if module in sys.modules:
        return None
    reader, writer = os.pipe()
    parent = os.getpid()
    if (child := os.fork()) == 0:
        os.close(reader)
        objection = _try_import(module)
        os.write(writer, (objection or "\n").encode(errors="replace")[:2000])
        os.close(writer)
        if objection:
            os._exit(0)
        while os.getppid() == parent:
            time.sleep(0.001)
        _adopt_orphans()
        return None
    os.close(writer)
    answer = os.read(reader, 2000) if select.select([reader], [], [], _IMPORT_LIMIT_S)[0] else b""
    if answer == b"\n":
        os._exit(0)
    os.close(reader)
    _reap(child)
    return answer.decode(errors="replace") or "importing it crashes or hangs"


def _try_import(module: str) -> str | None:
    # Between requests no collection is due, and one would copy every page that is shared.
    gc.disable()
    try:
        importlib.import_module(module)
    except BaseException as error:
        return f"importing it raises {error!r}"
    finally:
        gc.freeze()
        gc.enable()
    if torch := sys.modules.get("torch"):
        # A pool of OpenMP threads does not survive a fork, so none may start here.
        torch.set_num_threads(1)
    if _driver_has_started():
        return "importing it starts the GPU driver"
    if threading.active_count() > 1:
        return "importing it starts a thread"
    return None


def _driver_has_started() -> bool:
    if cuda_driver.has_started():
        return True
    with os.scandir("/proc/self/fd") as descriptors:
        return any(os.path.realpath(entry) == "/dev/kfd" for entry in descriptors)


def _spawn(request: Spawn, channel: Channel) -> int:
    link, output = channel.descriptors
    channel.descriptors = []
    if pid := os.fork():
        os.close(link)
        os.close(output)
        return pid
    try:
        channel.socket.close()
        os.setsid()
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.chdir(request.folder)
        os.environ.clear()
        os.environ.update(request.environment)
        if request.fresh:
            os.set_inheritable(link, True)
            os.execv(sys.executable, [sys.executable, "-P", "-u", "-m", RANK_MODULE, str(link)])
        importlib.import_module(RANK_MODULE).main(link)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _reap(pid: int) -> int | None:
    _kill([psutil.Process(pid), *psutil.Process(pid).children(recursive=True)])
    deadline = time.monotonic() + _DYING_LIMIT_S
    while time.monotonic() < deadline:
        reaped, status = os.waitpid(pid, os.WNOHANG)
        if reaped:
            return os.waitstatus_to_exitcode(status)
        time.sleep(0.001)
    return None


def _end_descendants() -> None:
    deadline = time.monotonic() + _DYING_LIMIT_S
    while _bury() and time.monotonic() < deadline:
        _kill(psutil.Process().children(recursive=True))
        time.sleep(0.001)


def _bury() -> bool:
    """Reap the children that have ended, and say whether any is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signal.SIGKILL)


def _adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


if __name__ == "__main__":
    main()
