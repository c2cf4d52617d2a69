"""Simulate gates of 50 cases on the step times of a recorded milabench run.

    python scripts/gate_simulation.py milabench-l40s.tar.gz

A simulated process is one recorded replica of a benchmark, with its steps after the warm-up taken
from a random point on, and measured by the real stopping rule. The replicas ran on different cards,
so these processes differ by more than those of one card do. The sides run one after the other, as
they do where they cannot take turns. The exit code is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, median

from msgspec.structs import replace
from stopping_rule import recorded_series, replay

from pytest_gpubench.analysis import sequence, verdict
from pytest_gpubench.analysis.stats import shift
from pytest_gpubench.analysis.stats.stopping import PAIRED_LIMITS
from pytest_gpubench.results.record import Measurement

CASES = 50
BUDGET = sequence.budget_of(None, "full")
SETUP_S = 5
WARMUP_STEPS = 5
STARTS = 25
STEADY_STD = 0.02
"""A benchmark is steady if its steps typically vary by less."""


@dataclass(frozen=True)
class Benchmark:
    name: str
    processes: list[Measurement]
    process_s: float

    @property
    def is_steady(self) -> bool:
        return median(process.std or 1 for process in self.processes) < STEADY_STD

    def measure(self, generator: random.Random, slowdown: float = 0) -> Measurement:
        process = generator.choice(self.processes)
        return replace(process, perf=process.perf / (1 + slowdown))


Gate = Callable[[Benchmark, float, verdict.Rules, random.Random], str]
"""Judges a benchmark at a slowdown, and returns the verdict."""


def load(archive: Path, generator: random.Random) -> list[Benchmark]:
    """The recorded benchmarks that have several replicas."""
    replicas = defaultdict(list)
    for name, seconds in sorted(recorded_series(archive)):
        replicas[name.rpartition(".")[0]].append(seconds)
    found = []
    for name, series in replicas.items():
        processes, took_s = [], []
        for seconds in series * STARTS if len(series) > 1 else ():
            at = generator.randrange(WARMUP_STEPS, len(seconds))
            turned = [*seconds[:WARMUP_STEPS], *seconds[at:], *seconds[WARMUP_STEPS:at]]
            rate, steps = replay(turned, PAIRED_LIMITS["full"])
            processes.append(Measurement(perf=rate.value, sem=rate.sem, std=rate.std))
            took_s.append(SETUP_S + sum(turned[:steps]))
        if processes:
            found.append(Benchmark(name, processes, fmean(took_s)))
    return found


def against(case: Benchmark, slowdown: float, rules: verdict.Rules, rng: random.Random) -> str:
    base, new = [], []
    while True:
        base.append(case.measure(rng))
        new.append(case.measure(rng, slowdown))
        if len(new) >= shift.FEWEST:
            found = verdict.of_pairs(base, new, rules)
            if not sequence.wants_pair(found, 2 * len(new) * case.process_s, BUDGET):
                return found.verdict


def compare(
    runs: int, case: Benchmark, slowdown: float, rules: verdict.Rules, rng: random.Random
) -> str:
    base = [[case.measure(rng)] for _ in range(runs)]
    found = verdict.of_runs(base, [case.measure(rng, slowdown)], rules)
    new: list[Measurement] = []
    again = sequence.is_suspect(found)
    while again:
        new.append(case.measure(rng, slowdown))
        found = verdict.of_runs(base, new, rules)
        again = sequence.wants_repeat(found, len(new) * case.process_s, BUDGET)
    return found.verdict


def judge(name: str, gate: Gate, benchmarks: list[Benchmark], gates: int, seed: int) -> bool:
    rng, met = random.Random(seed), True
    for tolerance, slowdown in ((5, 0.1), (2, 0.04)):
        rules = verdict.Rules(tolerance, tolerance, CASES)
        runs = [
            Counter(gate(case, 0, rules, rng) for case in rng.choices(benchmarks, k=CASES))
            for _ in range(gates)
        ]
        failed = sum("regressed" in run for run in runs)
        unsure = sum(run["inconclusive"] for run in runs) / gates / CASES
        shares = {
            case.name: fmean(gate(case, slowdown, rules, rng) == "regressed" for _ in range(gates))
            for case in benchmarks
            if case.is_steady
        }
        least = ", ".join(
            f"{n} {shares[n]:.0%}" for n in sorted(shares, key=lambda name: shares[name])[:3]
        )
        print(
            f"{name}, tolerance {tolerance}%: {failed} of {gates} gates fail falsely; "
            f"{unsure:.1%} of cases are inconclusive; a slowdown of {slowdown:.0%} in a steady "
            f"case is caught in {fmean(shares.values()):.1%} (least: {least})"
        )
        met &= failed <= 0.01 * gates and fmean(shares.values()) >= 0.95
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--gates", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    benchmarks = load(args.archive, random.Random(args.seed))
    unsteady = ", ".join(case.name for case in benchmarks if not case.is_steady)
    print(f"{len(benchmarks)} benchmarks; not steady: {unsteady}")
    print("targets, for against: at most 1% fail falsely, and at least 95% are caught")
    met = judge("against", against, benchmarks, args.gates, args.seed)
    for runs in (1, 10):
        judge(f"compare with {runs}", partial(compare, runs), benchmarks, args.gates, args.seed)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
