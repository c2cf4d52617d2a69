"""The job summary and the annotations of GitHub Actions."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from pytest_gpubench.analysis import verdict
from pytest_gpubench.base.text import printable
from pytest_gpubench.report import comparisons
from pytest_gpubench.report.errors import first_failure
from pytest_gpubench.results.record import CaseResult, Cause, Run


def is_running(environ: Mapping[str, str]) -> bool:
    return environ.get("GITHUB_ACTIONS") == "true"


def add_to_summary(markdown: str, environ: Mapping[str, str]) -> None:
    """Append to the job summary, if there is one.

    No option asked for this, so an error fails no run: in a container the file may be out of reach.
    """
    path = environ.get("GITHUB_STEP_SUMMARY")
    if is_running(environ) and path:
        with suppress(OSError), Path(path).open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"\n{markdown}")


def commands(run: Run, root: Path, environ: Mapping[str, str]) -> Iterator[str]:
    """Workflow commands that annotate cases, worst first: GitHub shows only ten of each level."""
    if not is_running(environ):
        return
    workspace = Path(environ.get("GITHUB_WORKSPACE") or root)
    annotated: set[tuple[str, int | None]] = set()
    for case, comparison in comparisons.worst_first(run.cases):
        if verdict.fails(comparison, run.gate):
            yield _annotation("error", case, comparisons.with_causes(case), root, workspace)
            for cause in comparison.causes:
                # Cases that share a model share its lines.
                if cause.file and (cause.file, cause.line) not in annotated:
                    annotated.add((cause.file, cause.line))
                    yield _annotation("error", case, cause.text, root, workspace, cause)
        elif comparison.verdict in verdict.UNDECIDED:
            yield _annotation("warning", case, comparisons.sentence(case), root, workspace)
    for case in run.cases:
        failure = first_failure(case)
        if failure and not (case.comparison or case.expected_failure):
            level = "error" if run.exit_code else "warning"
            yield _annotation(level, case, failure.message, root, workspace)


def _annotation(
    level: str,
    case: CaseResult,
    message: str,
    root: Path,
    workspace: Path,
    cause: Cause | None = None,
) -> str:
    """An annotation on the cause's line, or else on the benchmark's."""
    properties = {"title": f"gpubench: {case.name}"}
    place = cause or case.location
    if place and place.file:
        file = Path(os.path.normpath(root / place.file))
        if file.is_relative_to(workspace) and os.path.isfile(file):  # noqa: PTH113
            properties |= {
                "file": str(file.relative_to(workspace)),
                "line": str(place.line),
            }
    listed = ",".join(f"{name}={_escaped(value, ':,')}" for name, value in properties.items())
    return f"::{level} {listed}::{_escaped(message)}"


def _escaped(text: str, separators: str = "") -> str:
    for character in f"%\r\n{separators}":
        text = text.replace(character, f"%{ord(character):02X}")
    return printable(text)
