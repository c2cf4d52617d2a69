"""Check that a declared latency is gated, and count the comparisons that find a planted commit.

    python scripts/gate_bisect.py [--trials N] [--seed N]

Each trial plants a regression at a random one of 64 commits, once for each gate, and is a whole
pytest run. It takes a few minutes. The exit code is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

COMMITS, MOST_COMPARISONS = 64, 8
# Every step takes 30 ms, however late its first token comes.
LATENCY = """
import time, pytest
{marker}
def test_latency(gpubench):
    for _ in gpubench.steps():
        start = time.perf_counter()
        time.sleep({first_s})
        gpubench.observe(ttft_ms=1000 * (time.perf_counter() - start))
        time.sleep(max(0, start + 0.03 - time.perf_counter()))
"""
MARKER = '@pytest.mark.gpubench(metrics={"ttft_ms": "lower"})'
BENCH = """
import torch, net
def test_step(gpubench):
    gpubench(net.step, torch.ones(64, device=gpubench.device))
"""
# The step sleeps, so that the planted slowdown is twofold on a busy machine too.
NET = "import time\ndef step(x):\n    y = x + 1\n    time.sleep(0.01)\n"
# For each gate, its options and the planted line.
GATES = {
    "counted": (["--gpubench-dry-run"], "    y.sum().item()\n"),
    "timed": ([], "    time.sleep(0.01)\n"),
}


def git(folder: Path, *args: str) -> str:
    settings = ("user.name=Trial", "user.email=trial@example.com", "commit.gpgsign=false")
    command = ["git", *(word for setting in settings for word in ("-c", setting)), *args]
    return subprocess.check_output(command, cwd=folder, text=True).strip()


def commit(folder: Path, subject: str, files: dict[str, str]) -> str:
    if not (folder / ".git").exists():
        git(folder, "init", "--quiet")
    for name, text in files.items():
        (folder / name).write_text(text)
    git(folder, "add", *files)
    git(folder, "commit", f"--message={subject}")
    return git(folder, "rev-parse", "HEAD")


def gate(folder: Path, base: str, *options: str) -> tuple[int, dict[str, Any]]:
    """pytest's exit code, and the comparison of the project's one case."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "run.json")
        given = [f"--gpubench-against={base}", f"--gpubench-json={report}", *options]
        command = [sys.executable, "-m", "pytest", "--gpubench-device=cpu", *given]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if not report.exists():
            sys.exit(done.stdout + done.stderr)
        (case,) = json.loads(report.read_text())["cases"]
    return done.returncode, case["comparison"]


def latency_is_gated() -> bool:
    """Whether a ninefold latency fails when only the working tree declares it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        base = commit(folder, "Base", {"test_it.py": LATENCY.format(marker="", first_s=0.002)})
        (folder / "test_it.py").write_text(LATENCY.format(marker=MARKER, first_s=0.018))
        code, found = gate(folder, base)
    (metric,) = found["metrics"]
    print(
        f"latency: {metric['base']:.2f} -> {metric['new']:.2f} ms is {metric['verdict']} "
        f"after {found['new_count']} pairs; time {found['time']['value']:+.1%}; exit code {code}"
    )
    return code == 1 and metric["verdict"] == "regressed"


def commit_is_found(kind: str, planted: int) -> bool:
    options, line = GATES[kind]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        hashes = []
        for number in range(COMMITS + 1):
            net = f"{NET}{line if number >= planted else ''}VERSION = {number}\n"
            hashes.append(commit(folder, f"Commit {number}", {"test_it.py": BENCH, "net.py": net}))
        started = time.monotonic()
        _, found = gate(folder, hashes[0], "--gpubench-bisect", *options)
    bisection = found["bisection"] or {"suspects": [], "comparisons": 0}
    named = [hashes.index(suspect["hash"]) for suspect in bisection["suspects"]]
    print(
        f"{kind}: planted commit {planted} of {COMMITS}, named {named}, "
        f"in {bisection['comparisons']} comparisons and {time.monotonic() - started:.0f} s"
    )
    return named == [planted] and bisection["comparisons"] <= MOST_COMPARISONS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=1, help="for each gate (default: 1)")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    rng = random.Random(given.seed)
    met = [latency_is_gated()]
    for _ in range(given.trials):
        met += (commit_is_found(kind, rng.randint(1, COMMITS)) for kind in GATES)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
