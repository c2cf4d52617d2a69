"""`pytest-gpubench compare`."""

from __future__ import annotations

import argparse
import os
import shutil
from contextlib import suppress
from pathlib import Path

from pytest_gpubench.analysis import baseline_runs, offline
from pytest_gpubench.analysis.baseline import Baseline
from pytest_gpubench.analysis.load_history import files_of
from pytest_gpubench.base.errors import UserError
from pytest_gpubench.cli.machines import side_by_side
from pytest_gpubench.cli.output import show
from pytest_gpubench.config import options, values
from pytest_gpubench.report import github, markdown, terminal
from pytest_gpubench.results.record import Run

_GATE_OPTIONS = ("tolerance", "memory_tolerance", "fail_inconclusive", "markdown")
_MACHINES_OPTIONS = ("price", "html")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", nargs="+", metavar="BASE", help="a run, or a folder of runs")
    parser.add_argument("new", metavar="NEW", type=Path)
    for flag, what in (("--tolerance", "slowdown"), ("--memory-tolerance", "growth of memory")):
        text = f"{what} that the gate accepts (default: {options.DEFAULT_TOLERANCE:g})"
        parser.add_argument(flag, metavar="PCT", help=text)
    for name in ("fail_inconclusive", "allow_mismatch"):
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, action="store_true", help=options.SWITCHES[name])
    parser.add_argument("--markdown", metavar="PATH", help="write a short table for a comment")
    group = parser.add_argument_group("several machines: compare --machines A.json B.json ...")
    text = "set the runs side by side, with ratios to the first, in place of the gate"
    group.add_argument("--machines", action="store_true", help=text)
    text = "what each machine costs, in the order of the runs, such as 30000,12000"
    group.add_argument("--price", metavar="LIST", help=text)
    group.add_argument("--html", metavar="FILE", help="write one self-contained page")


def run(given: argparse.Namespace) -> int:
    if not given.machines:
        _refuse_options(given, _MACHINES_OPTIONS, "needs --machines")
        return _gate(given)
    _refuse_options(given, _GATE_OPTIONS, "is the gate's, and cannot go with --machines")
    page = None if given.html is None else values.report_path(given.html)
    paths = [*map(Path, given.base), given.new]
    return side_by_side(paths, given.price, page, allow_mismatch=given.allow_mismatch)


def _refuse_options(given: argparse.Namespace, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if getattr(given, name) not in (None, False):
            raise UserError(f"--{name.replace('_', '-')} {reason}")


def _gate(given: argparse.Namespace) -> int:
    report = values.report_path(given.markdown) if given.markdown else None
    # This check comes first, since a refusal is written to the Markdown file too.
    for path in (given.new, *(path for name in given.base for path in _files(name))):
        values.check_distinct({"a run": path, "--markdown": report})
    try:
        judged = _judged(given)
    except UserError as error:
        markdown.publish(markdown.failure(str(error)), report, "--markdown", os.environ)
        raise
    width = shutil.get_terminal_size().columns
    lines = [line.text for line in terminal.gate_summary(judged, width)]
    lines += github.commands(judged, Path.cwd(), os.environ)
    show(lines)
    markdown.publish(markdown.summary(judged), report, "--markdown", os.environ)
    return judged.exit_code or 0


def _files(name: str) -> list[Path]:
    with suppress(UserError):
        return files_of([name])
    return []


def _judged(given: argparse.Namespace) -> Run:
    tolerance, memory_tolerance = (
        options.DEFAULT_TOLERANCE if text is None else values.tolerance(text)
        for text in (given.tolerance, given.memory_tolerance)
    )
    new = baseline_runs.read_comparable(given.new)

    def is_earlier(run: Run) -> bool:
        """Whether a run came before the new one, which a folder may hold under another name."""
        is_alike = run.settings.dry_run == new.settings.dry_run
        return is_alike and run.started_at <= new.started_at and run.cases != new.cases

    sources = [source for name in given.base for source in baseline_runs.named(name, is_earlier)]
    sources = [source for source in sources if Path(source.path).resolve() != given.new.resolve()]
    if not sources:
        raise UserError(f"{given.new} cannot be its own baseline")
    return offline.compare(
        Baseline(sources, new.settings.dry_run),
        new,
        tolerance,
        memory_tolerance,
        fail_inconclusive=given.fail_inconclusive,
        allow_mismatch=given.allow_mismatch,
    )
