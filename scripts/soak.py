"""Run 30 and then 300 cases, a third of them with random faults, under `-n 4 --gpus 4`.

    python scripts/soak.py [--seed N]

It checks every outcome, that no device is held twice, that faults are reported in time, that no
process or descriptor is left, that memory stays flat, and that a case costs the same in both runs.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import combinations
from pathlib import Path
from statistics import median
from typing import Any

import psutil

TIMEOUT_S = 4
OUTCOMES = {
    "raise": "error",
    "flood": "error",
    "deaf_peer": "error",
    "oom": "oom",
    "nan": "diverged",
    "exit": "crashed",
    "segfault": "crashed",
    "kill": "crashed",
    "hang": "timeout",
}
BENCH = f"""
import ctypes, json, os, subprocess, time
import pytest

def log(index, event):
    with open("events.log", "a") as file:
        print(index, event, time.monotonic(), file=file)

def strike(gpubench, fault):
    import torch
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    if fault == "flood":
        for _ in range(100):
            os.write(1, b"\\xff" * 1_000_000)
    {{
        "oom": lambda: torch.empty(1 << 50, dtype=torch.uint8),
        "nan": lambda: gpubench.record(loss=float("nan")),
        "exit": lambda: os._exit(0),
        "segfault": lambda: ctypes.string_at(0),
        "kill": lambda: os.kill(os.getpid(), 9),
        "hang": lambda: time.sleep(600),
    }}.get(fault, lambda: 1 / 0)()

def case(index, gpus, fault):
    timeout = {TIMEOUT_S} if fault == "hang" else 60
    marks = [pytest.mark.timeout(timeout)]
    return pytest.param(index, gpus, fault, id=f"case{{index}}", marks=marks)

@pytest.mark.parametrize("index,gpus,fault", [case(*row) for row in json.load(open("plan.json"))])
def test_soak(gpubench, index, gpus, fault):
    import torch
    for step in gpubench.steps():
        log(index, "step")
        if fault == "deaf_peer" and step == 2 and gpubench.rank < gpus - 1:
            time.sleep(600)
        if fault and (step, gpubench.rank) == (2, gpus - 1):
            log(index, "fault")
            strike(gpubench, fault)
        time.sleep(0.02)
        if gpus > 1:
            torch.distributed.all_reduce(torch.ones(1))
"""
CONFTEST = """
import os, time, psutil

def pytest_runtest_logreport(report):
    if report.when == "call":
        me, index = psutil.Process(), report.nodeid.rpartition("-case")[2][:-1]
        with open("usage.log", "a") as file:
            print(me.pid, index, me.memory_info().rss, me.num_fds(), time.monotonic(), file=file)
"""
PYTEST = [sys.executable, "-m", "pytest", "--gpus=4", "--gpubench-device=cpu"]


def check(name: str, passed: bool) -> bool:
    print(f"  {'ok    ' if passed else 'FAILED'} {name}", flush=True)
    return passed


def plan_cases(count: int, seed: int) -> list[tuple[int, int, str]]:
    generator = random.Random(seed)
    faults = [generator.choice(list(OUTCOMES)) if at % 3 == 0 else "" for at in range(count)]
    generator.shuffle(faults)
    return [(at, generator.choice([1, 1, 1, 2, 4]), fault) for at, fault in enumerate(faults)]


def rows(path: Path) -> list[list[str]]:
    return [line.split() for line in path.read_text().splitlines()]


def check_outcomes(plan: list[tuple[int, int, str]], cases: dict[int, Any]) -> bool:
    wrong = []
    for index, gpus, fault in plan:
        failure = cases[index]["replicas"][0]["failure"]
        blames_another = fault not in ("", "hang") and failure and failure["rank"] != gpus - 1
        if cases[index]["outcome"] != OUTCOMES.get(fault, "ok") or blames_another:
            wrong.append(f"{index} ({fault or 'no fault'}): {failure and failure['message']}")
    return check(f"wrong outcome or rank: {wrong or 'none'}", not wrong)


def check_times(folder: Path, cases: dict[int, Any]) -> bool:
    steps: defaultdict[int, list[float]] = defaultdict(list)
    struck = {}
    for index, event, at in rows(folder / "events.log"):
        steps[int(index)].append(float(at))
        if event == "fault":
            struck[int(index)] = float(at)
    clashes = sum(
        min(steps[one]) < max(steps[other]) and min(steps[other]) < max(steps[one])
        for one, other in combinations(steps, 2)
        if {*cases[one]["replicas"][0]["devices"]} & {*cases[other]["replicas"][0]["devices"]}
    )
    reported = {int(row[1]): float(row[4]) for row in rows(folder / "usage.log")}
    hangs = [index for index in cases if cases[index]["outcome"] == "timeout"]
    delay_s = max(reported[index] - at for index, at in struck.items() if index not in hangs)
    late_s = max((cases[index]["duration_s"] - TIMEOUT_S for index in hangs), default=0)
    return all(
        [
            check(f"devices held twice: {clashes}", not clashes),
            check(f"slowest report of a fault: {delay_s:.1f} s", delay_s <= 5),
            check(f"slowest report of a hang: {late_s:.1f} s after its limit", late_s <= 5),
        ]
    )


def check_usage(folder: Path) -> bool:
    """From the first third of each pytest process's reports to the last third."""
    by_process: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    for pid, _, resident, descriptors, _ in rows(folder / "usage.log"):
        by_process[pid].append((int(resident), int(descriptors)))

    def growth(column: int) -> float:
        series = ([row[column] for row in usage] for usage in by_process.values())
        return max(median(s[-(len(s) // 3 + 1) :]) - median(s[: len(s) // 3 + 1]) for s in series)

    left = [
        process.pid
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("SOAK") == str(folder)
    ]
    return all(
        [
            check(f"most growth of a pytest process: {growth(0) / 2**20:.1f} MiB", growth(0) < 1e7),
            check(f"most growth in descriptors: {growth(1):g}", growth(1) <= 0),
            check(f"processes left: {left or 'none'}", not left),
        ]
    )


def run_plan(folder: Path, plan: list[tuple[int, int, str]], *args: str) -> dict[int, Any]:
    files = {"plan.json": json.dumps(plan), "test_soak.py": BENCH, "conftest.py": CONFTEST}
    for name, text in files.items():
        (folder / name).write_text(text)
    command = [*PYTEST, "--gpubench-steps=10", "--gpubench-json=run.json", *args]
    environment = {**os.environ, "SOAK": str(folder)}
    subprocess.run(command, cwd=folder, env=environment, capture_output=True)
    run = json.loads((folder / "run.json").read_text())
    return {int(case["variant"].removeprefix("case")): case for case in run["cases"]}


def soak(count: int, seed: int) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        folder, plan, start = Path(scratch), plan_cases(count, seed), time.perf_counter()
        cases = run_plan(folder, plan, "-n4")
        took_s = time.perf_counter() - start
        plain = median(
            cases[at]["duration_s"] for at, gpus, fault in plan if gpus == 1 and not fault
        )
        print(
            f"{count} cases: {took_s / count:.2f} s a case; a sound 1-GPU case lasts {plain:.2f} s"
        )
        return all([check_usage(folder), check_outcomes(plan, cases), check_times(folder, cases)])


def quiet_case_s(count: int) -> float:
    """The same ten cases out of `count`, one at a time.

    In a soak, how long a case lasts depends on what the other workers do to the cores meanwhile.
    """
    chosen = (f"test_soak.py::test_soak[fp32-bs1-1gpu-case{at}]" for at in range(10))
    with tempfile.TemporaryDirectory() as scratch:
        plan = [(at, 1, "") for at in range(count)]
        cases = run_plan(Path(scratch), plan, "--gpubench-replicas=1", *chosen)
    return float(median(case["duration_s"] for case in cases.values()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    held = [soak(30, seed), soak(300, seed)]
    few_s, many_s = quiet_case_s(30), quiet_case_s(300)
    same = check(
        f"alone, a case takes {few_s:.2f} s of 30, {many_s:.2f} s of 300", many_s < 1.15 * few_s
    )
    return 0 if all(held) and same else 1


if __name__ == "__main__":
    sys.exit(main())
