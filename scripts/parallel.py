"""Time eight sleeping 1-GPU cases of 5 s each: serially with one replica, and on four workers.

    python scripts/parallel.py

Run it on an idle machine. The exit code is 1 if the workers are less than 3 times as fast.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

REPEATS = 3
# 100 measured steps of 50 ms.
BENCH = """
import time, pytest

@pytest.mark.parametrize("copy", range(8))
def test_sleep(gpubench, copy):
    gpubench(time.sleep, 0.05)
"""
PYTEST = [
    sys.executable,
    "-m",
    "pytest",
    "--gpus=4",
    "--gpubench-device=cpu",
    "--gpubench-steps=100",
]


def wall_s(folder: str, option: str) -> float:
    start = time.perf_counter()
    subprocess.run([*PYTEST, option], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(BENCH)
        serial_s, parallel_s = (
            median(wall_s(folder, option) for _ in range(REPEATS))
            for option in ("--gpubench-replicas=1", "-n4")
        )
    speedup = serial_s / parallel_s
    print(f"serial {serial_s:.1f} s, -n 4 {parallel_s:.1f} s: {speedup:.2f} times (target: 3)")
    return 0 if speedup >= 3 else 1


if __name__ == "__main__":
    sys.exit(main())
