"""Time the gate on counted work over the suite, with HEAD as the base.

    python scripts/counted_speed.py [--sample N] 2> pytest.log

Run it on an idle machine. A case's time is its `duration_s`, for both sides together.
The exit code is 1 if the median is 30 s or more.
"""

from __future__ import annotations

import argparse
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import median

from counted_gate import explanation, run_gate, verdict

ROOT = Path(__file__).parents[1]
GPUS = "--gpus=4"
TARGET_S = 30


def sample(count: int, seed: int) -> list[str]:
    """The node ids of `count` random cases of the suite."""
    collect = ["benches", "--gpubench-dry-run", GPUS, "--collect-only", "-q"]
    output = subprocess.check_output(
        [sys.executable, "-m", "pytest", *collect], cwd=ROOT, text=True
    )
    ids = [line for line in output.splitlines() if line.startswith("benches/") and "::" in line]
    return sorted(random.Random(seed).sample(ids, min(count, len(ids))))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, metavar="N", help="run only N random cases")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    selection = sample(args.sample, args.seed) if args.sample else ["benches"]
    started = time.perf_counter()
    cases = run_gate(ROOT, *selection, GPUS)
    took_s = time.perf_counter() - started
    cases.sort(key=lambda case: case["duration_s"])
    for case in cases:
        print(f"{case['duration_s']:6.1f} s  {case['name']}: {verdict(case)}  {explanation(case)}")
    print(f"\nVerdicts: {dict(Counter(verdict(case) for case in cases))}")
    print(f"The whole run of {len(cases)} cases took {took_s:.0f} s.")
    # A case that skips or fails ends early, and would flatter the median.
    counted = [case for case in cases if (case.get("comparison") or {}).get("work")]
    if not counted:
        print("No case was counted. pytest's output is on stderr.")
        return 1
    median_s, slowest = median(case["duration_s"] for case in counted), counted[-1]
    print(f"The {len(counted)} counted cases take a median of {median_s:.1f} s.")
    print(f"The slowest is {slowest['name']}, at {slowest['duration_s']:.1f} s.")
    return 0 if median_s < TARGET_S else 1


if __name__ == "__main__":
    sys.exit(main())
