"""Checks `--gpubench-batch-size auto` against the true largest batch, found by bisection.

It trains a small transformer on the CPU under a limit, and exits with 1 if it misses a target.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_gpubench.results.record import CaseResult
from pytest_gpubench.results.store import read_run

BENCH = """
import pytest, torch
from torch import nn

@pytest.mark.gpubench(batch_size=8, gpus="all")
def test_encoder(gpubench):
    layers = (nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2))
    model = gpubench.prepare(nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    for _ in gpubench.steps():
        gpubench.backward(model(torch.randn(gpubench.batch_size, 64, 128)).square().mean())
        gpubench.update(optimizer)
"""
LIMITS = ("300MiB", "600MiB")
MOST_PROBES, LEAST_SHARE = 6, 0.85


def run(folder: Path, ranks: int, limit: str, batch: object) -> CaseResult:
    options = [f"--gpubench-{o}" for o in ("device=cpu", "steps=2", "json=run.json")]
    options += [
        f"--gpus={ranks}",
        f"--gpubench-memory-limit={limit}",
        f"--gpubench-batch-size={batch}",
    ]
    subprocess.run([sys.executable, "-m", "pytest", *options], cwd=folder, capture_output=True)
    (case,) = read_run(folder / "run.json").cases
    if case.outcome not in ("ok", "oom"):
        sys.exit(f"batch {batch}: {case.replicas[0].failure}")
    return case


def main(folder: Path) -> bool:
    (folder / "test_it.py").write_text(BENCH)
    met = True
    print("| Ranks | Limit | Found | Probes | True largest | Second run's probes |")
    for ranks in (1, 2):
        for limit in LIMITS:
            found, again = (run(folder, ranks, limit, "auto") for _ in range(2))
            fits, too_large = found.batch_size, 2 * found.batch_size
            while too_large - fits > max(fits // 50, 1):
                middle = (fits + too_large) // 2
                passed = run(folder, ranks, limit, middle).outcome == "ok"
                fits, too_large = (middle, too_large) if passed else (fits, middle)
            cells = ranks, limit, found.batch_size, len(found.probes), fits, len(again.probes)
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
            met &= found.outcome == "ok" and found.batch_size >= LEAST_SHARE * fits
            met &= len(found.probes) <= MOST_PROBES and not again.probes
    return met


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
