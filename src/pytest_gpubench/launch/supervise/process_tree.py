"""Stops and continues the processes of one side of a gate: its ranks, and all that they started."""

from __future__ import annotations

import os
import signal
from contextlib import suppress

import psutil


class ProcessTree:
    """A rank that has not been reaped, and its descendants.

    The rank leads a process group, which one signal reaches. Finding descendants outside that
    group takes milliseconds, so only the 1st, 2nd, 4th, 8th and so on stop looks for them.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._stops = 0
        self._outsiders: list[psutil.Process] = []

    def stop(self) -> None:
        self._signal(signal.SIGSTOP)
        self._stops += 1
        if self._stops.bit_count() == 1:
            self._find_outsiders()
            self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        if self._stops:
            self._signal(signal.SIGCONT)

    def _find_outsiders(self) -> None:
        with suppress(psutil.Error):
            for process in psutil.Process(self._pid).children(recursive=True):
                with suppress(ProcessLookupError):
                    if os.getpgid(process.pid) != self._pid and process not in self._outsiders:
                        self._outsiders.append(process)

    def _signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, number)
        for process in self._outsiders:
            # psutil refuses a pid that another process has taken since.
            with suppress(psutil.Error):
                process.send_signal(number)
