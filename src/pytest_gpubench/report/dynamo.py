"""Eager against compiled, in the CSV of PyTorch's dynamo runner: a row for each rank."""

from __future__ import annotations

import csv
import io

from pytest_gpubench.report.tables import speedups_of
from pytest_gpubench.report.terminal import distinct_names
from pytest_gpubench.results.record import Run

_FIGURES = (
    "speedup", "abs_latency", "compilation_latency", "compression_ratio", "eager_peak_mem",
    "dynamo_peak_mem", "calls_captured", "unique_graphs", "graph_breaks", "unique_graph_breaks",
)  # fmt: skip


def csv_of(run: Run) -> str:
    text, names = io.StringIO(), distinct_names(run.cases)
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(("dev", "name", "batch_size", *_FIGURES))
    # torch calls an AMD card cuda too.
    device = {"rocm": "cuda"}.get(run.hardware.backend, run.hardware.backend)
    for case in run.cases:
        for _, found in speedups_of(case):
            values = (getattr(found, name) for name in _FIGURES)
            cells = (f"{value:.6f}" if isinstance(value, float) else value for value in values)
            writer.writerow((_text(device), _text(names[case.id]), case.batch_size, *cells))
    return text.getvalue()


def _text(text: str) -> str:
    """A spreadsheet takes these starts for a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
