"""Measure what the harness costs on the CPU back end, beside a plain script and pytest-benchmark.

    python scripts/overhead.py

Run it on an idle machine. The exit code is 1 if a target is missed.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import psutil

CASES = 20
STEPS = 50
REPEATS = 3

WORK = """
import torch

def make(prepare=lambda model: model):
    model = prepare(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    inputs = torch.randn(32, 64)

    def step():
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
"""
PLAIN = f"""
import time
from work import make

step = make()
start = time.perf_counter()
for _ in range({STEPS}):
    step()
print(time.perf_counter() - start)
"""
OURS = """
import pytest

@pytest.mark.parametrize("copy", range({cases}))
def test_work(gpubench, copy):
    from work import make

    gpubench(make(gpubench.prepare))
"""
THEIRS = f"""
import pytest
from work import make

@pytest.mark.parametrize("copy", range({{cases}}))
def test_work(benchmark, copy):
    benchmark.pedantic(make(), rounds={STEPS})
"""
# The step times itself, so that the harness's share of each measured step is known exactly.
SPIN = """
import json, pathlib, time

def test_spin(gpubench):
    own_s = []
    for _ in gpubench.steps():
        gpubench.count(1)
        start = time.perf_counter()
        while time.perf_counter() < start + {step_s}:
            pass
        own_s.append(time.perf_counter() - start)
    pathlib.Path("own.json").write_text(json.dumps(own_s))
"""
EMPTY = "def test_empty({fixture}):\n    {fixture}(lambda: None)\n"
# It never settles, so the rule is at its busiest until the ceiling.
RESTLESS = """
import pathlib, time

def test_restless(gpubench):
    pathlib.Path("started").touch()
    start = time.monotonic()
    for _ in gpubench.steps():
        time.sleep(0.005 + (time.monotonic() - start) / 1000)
"""
PYTEST = [sys.executable, "-m", "pytest", "-q", "test_it.py", "--gpubench-device=cpu"]


def timed(folder: Path, command: list[str]) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    return time.perf_counter() - start, done.stdout


def pytest_s(folder: Path, source: str, *args: str) -> float:
    (folder / "test_it.py").write_text(source)
    return timed(folder, [*PYTEST, *args])[0]


def only_replica(folder: Path, source: str, *args: str) -> Any:
    pytest_s(folder, source, "--gpubench-json=run.json", *args)
    return json.loads((folder / "run.json").read_text())["cases"][0]["replicas"][0]


def suite_s(folder: Path, source: str, cases: int) -> float:
    args = (source.format(cases=cases), f"--gpubench-steps={STEPS}")
    return median(pytest_s(folder, *args) for _ in range(REPEATS))


def step_cost_us(folder: Path, step_s: float) -> float:
    """What the harness adds to a measured step, its reports to the pytest process included."""
    replica = only_replica(folder, SPIN.format(step_s=step_s), f"--gpubench-steps={3 / step_s:.0f}")
    first, samples = replica["rate"]["warmup_steps"], replica["samples"]
    own_s = json.loads((folder / "own.json").read_text())[first : samples["steps"]]
    measured_s = sum(samples["seconds"][first // samples["steps_per_sample"] :])
    return float(1e6 * (measured_s - sum(own_s)) / len(own_s))


def busy_percent(folder: Path, replicas: int) -> float:
    """The pytest process's share of a core over 15 s of a case."""
    (folder / "test_it.py").write_text(RESTLESS)
    (folder / "started").unlink(missing_ok=True)
    command = [*PYTEST, "--gpubench-size=full", f"--gpus={replicas}"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        try:
            while not (folder / "started").exists() and process.poll() is None:
                time.sleep(0.05)
            percent = psutil.Process(process.pid).cpu_percent(interval=15)
            if process.poll() is not None:
                raise RuntimeError("the case ended before its cost was known")
        finally:
            process.kill()
    return percent


def show(name: str, value: float, unit: str, target: float | None = None) -> bool:
    met = target is None or value <= target
    verdict = "" if target is None else f"  (target {target:g}: {'met' if met else 'MISSED'})"
    print(f"{name:58} {value:8.3f} {unit}{verdict}", flush=True)
    return met


def measure(folder: Path) -> bool:
    (folder / "work.py").write_text(WORK)
    (folder / "script.py").write_text(PLAIN)
    scripts = [timed(folder, [sys.executable, "script.py"]) for _ in range(CASES)]
    cold_s, work_s = sum(took for took, _ in scripts), median(float(out) for _, out in scripts)
    one_s, all_s = suite_s(folder, OURS, 1), suite_s(folder, OURS, CASES)
    met = [
        show(f"{CASES} cold scripts", cold_s, "s"),
        show(f"{CASES} cases, pytest-benchmark", suite_s(folder, THEIRS, CASES), "s"),
        show(f"{CASES} cases, gpubench", all_s, "s"),
        show("  as a share of the cold scripts", all_s / cold_s, "", 0.2),
        show("  the first case, with start-up", one_s, "s"),
        show(
            "  each further case, less its work", (all_s - one_s) / (CASES - 1) - work_s, "s", 0.5
        ),
    ]
    pytest_s(folder, EMPTY.format(fixture="benchmark"), "--benchmark-json=theirs.json")
    theirs = json.loads((folder / "theirs.json").read_text())["benchmarks"][0]["stats"]["mean"]
    ours = 1 / only_replica(folder, EMPTY.format(fixture="gpubench"))["rate"]["value"]
    met += [show("an empty step, pytest-benchmark", 1e6 * theirs, "us")]
    met += [show("an empty step, gpubench", 1e6 * ours, "us", 5)]
    # A longer step has a larger share of a report, and leaves the harness's code out of the cache.
    for step_s, target in ((1e-4, 5), (1e-3, 5), (2e-2, None)):
        cost_us = median(step_cost_us(folder, step_s) for _ in range(REPEATS))
        met += [show(f"added to a step of {step_s * 1000:g} ms", cost_us, "us", target)]
    for replicas in (1, 4):
        name = f"the pytest process while a case runs, --gpus {replicas}"
        met += [show(name, busy_percent(folder, replicas), "% of a core", 3)]
    return all(met)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if measure(Path(scratch)) else 1)
