"""torch.cuda for a scripted device that works asynchronously. It holds no tensors."""

import ctypes
import os
import time
from types import SimpleNamespace

state = SimpleNamespace(
    idle_at=0.0, current=None, reserved=0, collective=None, imported_by=os.getpid()
)


def enqueue(seconds):
    """Give the device work, and return at once."""
    state.idle_at = max(state.idle_at, time.monotonic()) + seconds


def backlog_s():
    return state.idle_at - time.monotonic()


class Event:
    def __init__(self, enable_timing=False):
        self.timed = enable_timing

    def record(self):
        self.at = max(state.idle_at, time.monotonic())

    def query(self):
        return time.monotonic() >= self.at

    def synchronize(self):
        while not self.query():
            time.sleep(max(self.at - time.monotonic(), 0))

    def elapsed_time(self, end):
        if not (self.timed and end.timed and self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time")
        return 1000 * (end.at - self.at)


def start_driver():
    forked = state.imported_by != os.getpid()
    if ctypes.CDLL("libcuda.so.1").cuInit(0) or (forked and os.environ.get("STANDIN_NO_FORK")):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    if problem := os.environ.get("STANDIN_BROKEN"):
        raise RuntimeError(problem)


def is_available():
    if os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1":
        start_driver()
    return True


def set_device(index):
    start_driver()
    state.current = index


def visible():
    return (os.environ.get("ROCR_VISIBLE_DEVICES") or os.environ["CUDA_VISIBLE_DEVICES"]).split(",")


def get_device_properties(index=0):
    start_driver()
    uuid = os.environ.get("STANDIN_WRONG_CARD") or visible()[index or 0]
    return SimpleNamespace(
        uuid=uuid[4:], major=8, minor=9, name="stand-in", total_memory=45711 << 20
    )


def patch(torch):
    def init_process_group(backend, device_id, _real=torch.distributed.init_process_group, **rest):
        state.collective = (backend, str(device_id))
        _real("gloo", **rest)

    def memory_stats(device):
        figures = {"all": {"peak": state.reserved, "current": state.reserved}}
        return {"reserved_bytes": figures, "allocated_bytes": figures}

    vars(torch.cuda).update(
        Event=Event,
        init=start_driver,
        is_available=is_available,
        device_count=lambda: len(visible()),
        set_device=set_device,
        current_device=lambda: start_driver() or state.current or 0,
        get_device_properties=get_device_properties,
        memory_stats_as_nested_dict=memory_stats,
        set_per_process_memory_fraction=lambda fraction: vars(state).update(fraction=fraction),
    )
    torch.cuda.memory._record_memory_history = lambda **_: None
    torch.cuda.memory._snapshot = lambda *_, **__: {"segments": []}
    torch.cuda.nccl.version = lambda: (2, 28, 0)
    torch.distributed.is_nccl_available = lambda: True
    torch.distributed.init_process_group = init_process_group
    if "STANDIN_AMD" in os.environ:
        torch.version.hip = "7.0"
        torch.backends.cudnn.version = lambda: None
    torch.version.cuda = torch.version.cuda or "13.0"
