"""Run the gate again and again with real processes.

    python scripts/gate_trials.py trials.jsonl [TRIAL ...] [--pytest-benchmark]

Each gate is a whole pytest run. Results are added to the file, so a second call goes on where the
first one stopped. A trial takes 20 to 60 minutes on an idle machine. The exit code is 1 if a target
is missed.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

WORK = {
    "python": """
def step():
    total = 0
    for _ in range({rounds}):
        for number in range(400):
            total += number * number % 7
""",
    "matmul": """
import torch
matrix = torch.randn(96, 96)
def step():
    for _ in range({rounds}):
        matrix @ matrix
""",
}
ROUNDS, SLOWER_ROUNDS = 100, 110
BENCH = "import work\ndef test_step({0}):\n    {0}(work.step)\n"
GATES_A_BASELINE = 10
MOST_FALSE, MOST_FALSE_STORED, MOST_INCONCLUSIVE, LEAST_CAUGHT = 0.01, 0.03, 0.15, 0.9
LONGEST_QUIET_S = 10


@dataclass(frozen=True)
class Trial:
    stored: bool = False
    slower: bool = False
    busy: bool = False


TRIALS = {
    "unchanged": Trial(),
    "slower": Trial(slower=True),
    "stored": Trial(stored=True),
    "busy": Trial(busy=True),
    "busy-slower": Trial(busy=True, slower=True),
    "stored-slower": Trial(stored=True, slower=True),
}


class Project:
    def __init__(self, folder: Path, work: str) -> None:
        self._folder, self._work = folder, WORK[work]
        for fixture in ("gpubench", "benchmark"):
            (folder / f"test_{fixture}.py").write_text(BENCH.format(fixture))
        self._edit(ROUNDS)
        git = ["git", "-c", "user.name=trial", "-c", "user.email=trial@example.com"]
        for args in (["init"], ["add", "."], ["commit", "-m", "Base"]):
            subprocess.run([*git, *args], cwd=folder, check=True, capture_output=True)

    def gate(self, trial: Trial, new_baseline: bool) -> dict[str, Any]:
        ours = ["test_gpubench.py", "--gpubench-device=cpu"]
        self._edit(ROUNDS)
        if trial.stored and new_baseline:
            self._pytest(*ours, "--gpubench-json=base.json")
        self._edit(SLOWER_ROUNDS if trial.slower else ROUNDS)
        option = "--gpubench-compare=base.json" if trial.stored else "--gpubench-against=HEAD"
        started = time.perf_counter()
        code = self._pytest(*ours, option, "--gpubench-json=run.json")
        took_s = time.perf_counter() - started
        (case,) = json.loads((self._folder / "run.json").read_text())["cases"]
        return {"failed": code, "seconds": took_s, "notes": case["notes"], **case["comparison"]}

    def gate_by_pytest_benchmark(self, trial: Trial, new_baseline: bool) -> int:
        if new_baseline or not trial.stored:
            self._edit(ROUNDS)
            self._pytest("test_benchmark.py", "--benchmark-autosave")
        self._edit(SLOWER_ROUNDS if trial.slower else ROUNDS)
        limit = "--benchmark-compare-fail=median:5%"
        return self._pytest("test_benchmark.py", "--benchmark-compare", limit)

    def _edit(self, rounds: int) -> None:
        (self._folder / "work.py").write_text(self._work.format(rounds=rounds))

    def _pytest(self, *args: str) -> int:
        command = [sys.executable, "-m", "pytest", *args]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, check=False)
        if done.returncode not in (0, 1):
            raise RuntimeError((done.stdout + done.stderr).decode())
        return done.returncode


def come_and_go(seed: int, parent: int) -> None:
    generator = random.Random(seed)
    while os.getppid() == parent:
        until = time.monotonic() + generator.uniform(0.5, 8)
        while time.monotonic() < until:
            pass
        time.sleep(generator.uniform(0.5, 8))


@contextmanager
def busy_neighbour() -> Iterator[None]:
    """A process for each core. All spin and sleep together, for 0.5 to 8 s at a time."""
    arguments = (random.randrange(1 << 30), os.getpid())
    cores = os.sched_getaffinity(0)
    processes = [multiprocessing.Process(target=come_and_go, args=arguments) for _ in cores]
    for process in processes:
        process.start()
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.join()


def read(log: Path, name: str, work: str) -> list[dict[str, Any]]:
    rows = map(json.loads, log.read_text().splitlines()) if log.exists() else ()
    return [row for row in rows if (row["trial"], row["work"]) == (name, work)]


def run(log: Path, name: str, work: str, gates: int, with_theirs: bool) -> None:
    trial = TRIALS[name]
    with tempfile.TemporaryDirectory() as folder, busy_neighbour() if trial.busy else nullcontext():
        project = Project(Path(folder), work)
        for at in range(gates - len(read(log, name, work))):
            new_baseline = at % GATES_A_BASELINE == 0
            row = project.gate(trial, new_baseline)
            if with_theirs:
                row["their_failed"] = project.gate_by_pytest_benchmark(trial, new_baseline)
            with log.open("a") as file:
                print(json.dumps({**row, "trial": name, "work": work}), file=file)


def report(name: str, rows: list[dict[str, Any]]) -> bool:
    trial, verdicts = TRIALS[name], Counter(row["verdict"] for row in rows)
    failed = sum(row["failed"] for row in rows)
    clear_s = median([row["seconds"] for row in rows if row["verdict"] != "inconclusive"] or [0])
    print(
        f"{name}: {failed} of {len(rows)} gates fail; {dict(verdicts)}; "
        f"a clear verdict takes a median of {clear_s:.1f} s "
        f"and {median(row['new_count'] for row in rows):g} measurements"
    )
    theirs = [row["their_failed"] for row in rows if "their_failed" in row]
    if theirs:
        print(f"  pytest-benchmark: {sum(theirs)} of {len(theirs)} gates fail")
    share = failed / len(rows)
    if trial.stored:
        return trial.slower or share <= MOST_FALSE_STORED
    is_right = share >= LEAST_CAUGHT if trial.slower else share <= MOST_FALSE
    is_decisive = verdicts["inconclusive"] <= MOST_INCONCLUSIVE * len(rows)
    return is_right and is_decisive and (trial.busy or clear_s <= LONGEST_QUIET_S)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("trials", nargs="*", help=f"of {', '.join(TRIALS)} (default: all)")
    parser.add_argument("--gates", type=int, default=100)
    parser.add_argument("--work", choices=WORK, default="python")
    parser.add_argument("--pytest-benchmark", action="store_true", help="also run its gate")
    args, met = parser.parse_args(), True
    for name in args.trials or TRIALS:
        run(args.log, name, args.work, args.gates, args.pytest_benchmark)
        met &= report(name, read(args.log, name, args.work))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
