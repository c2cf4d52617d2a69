"""A step's counted work as tables and in words, alone and against a baseline."""

from __future__ import annotations

from pytest_gpubench.analysis.work_counts import COST, COUNTS, PAID, traffic, waits
from pytest_gpubench.base.text import UNKNOWN, amount, amount_of_bytes, short
from pytest_gpubench.report.facts import Names
from pytest_gpubench.report.layout import Table, left, right
from pytest_gpubench.results.record import Comparison, Counts, Run, WorkChange

GATE_COLUMNS = (
    *left("bench", "verdict"),
    *right("work", "traffic", "launches", "memory", "waits", "collectives"),
)
UNSEEN = "This gate counts work. It cannot see a slower kernel, a slower loader or slower Python."


def gate_cells(comparison: Comparison) -> list[str]:
    """The cells after a case's name and verdict."""
    work = comparison.work
    shares = [_share(work.get(name)) for name in ("work", "traffic", "launches", "memory")]
    numbers = [_numbers(work.get(name)) for name in ("waits", "collectives")]
    return [*shares, *numbers]


def explanation(comparison: Comparison) -> list[str]:
    """A phrase for each count that decided the verdict, and for each that a trade paid for."""
    phrases = [
        _phrase(name, change)
        for name, change in comparison.work.items()
        if name != COST and change.verdict == comparison.verdict != "unchanged"
    ]
    paid = [_phrase(n, change) for n, change in comparison.work.items() if change.verdict == PAID]
    if paid and COST in comparison.work:
        whole = _share(comparison.work[COST])
        phrases.append(f"{whole} on the whole, which pays for {', '.join(paid)}")
    return phrases


def table(run: Run, names: Names) -> Table:
    """The counts of each case of a dry run."""
    columns = [
        *left("bench", "FLOP"),
        *right("traffic", "launches", "waits", "copies", "collectives", "bytes"),
    ]
    counted = [(case, case.work.total) for case in run.cases if case.work]
    compiles = any(counts.has_compiled_code for _, counts in counted)
    if compiles:
        columns += right("breaks", "recompiles")
    rows = [[names[case.id], *_cells(counts)][: len(columns)] for case, counts in counted]
    return Table(columns, rows)


def _cells(counts: Counts) -> list[str]:
    by_size = sorted(counts.flop.items(), key=lambda pair: -pair[1])
    return [
        ", ".join(f"{amount(flop)} {arithmetic}" for arithmetic, flop in by_size) or "0",
        amount_of_bytes(traffic(counts)),
        *map(short, (counts.launches, waits(counts), counts.copies)),
        short(counts.collectives),
        amount_of_bytes(counts.collective_bytes),
        *map(short, (counts.graph_breaks, counts.recompilations)),
    ]


def _phrase(name: str, change: WorkChange) -> str:
    # A later version may have stored other counts.
    count = COUNTS.get(name)
    label, unit = (count.label, count.unit) if count else (name, "number")
    if unit == "flop":
        return f"{label} {_share(change)}"
    shown = amount_of_bytes if unit == "bytes" else short
    return f"{label} {shown(change.base)} -> {shown(change.new)}"


def _share(change: WorkChange | None) -> str:
    if change is None:
        return UNKNOWN
    if change.new == change.base:
        return "0%"
    if change.new >= 101 * change.base:
        return ">+9999%"
    share = change.new / change.base - 1 if change.base else -1
    if abs(share) < 0.0005:
        return "0%"
    return f"{share:+.{0 if abs(share) >= 0.9995 else 1}%}"


def _numbers(change: WorkChange | None) -> str:
    if change is None:
        return UNKNOWN
    if change.new == change.base:
        return short(change.new)
    return f"{short(change.base)} to {short(change.new)}"
