"""The terminal summary of a run. A section with nothing to say is left out."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_gpubench.analysis import verdict
from pytest_gpubench.base.text import UNKNOWN, abridged
from pytest_gpubench.report import breakdown, comparisons, predictions
from pytest_gpubench.report.errors import group_errors
from pytest_gpubench.report.facts import Names, describe_devices, distinct_names, system_facts
from pytest_gpubench.report.headline import Headline, headline_of
from pytest_gpubench.report.layout import Section
from pytest_gpubench.report.lines import (
    MIN_WIDTH,
    TONE_STYLES,
    Line,
    table_lines,
    titled,
    wrapped_list,
)
from pytest_gpubench.report.notes import grouped_notes
from pytest_gpubench.report.sections import sections_of
from pytest_gpubench.report.warnings import grouped_warnings
from pytest_gpubench.results.record import Hardware, Run, Settings

_OUTPUT_LINES = 10
_MAX_DIFFERENCES = 30


def header(hardware: Hardware, settings: Settings) -> list[str]:
    """The lines that pytest prints before the first case."""
    first = f"gpubench: {describe_devices(hardware)}, {settings.size} size"
    if settings.smoke:
        first += ", one step and no timing (--benchmark-disable)"
    return [first, *hardware.notes]


def summary(run: Run, width: int) -> Iterator[Line]:
    width = max(width, MIN_WIDTH)
    names, headline = distinct_names(run.cases), headline_of(run)
    yield from (_headline(headline), Line())
    yield from titled("System", _system(run))
    if run.settings.dry_run:
        for section in sections_of(run, names):
            yield from titled(section.title, _section(section, width))
        predicted = _predictions(run, names, width, headline)
        yield from titled("Predicted memory, in MiB on each GPU", predicted)
        yield from titled("Gate", _gate(run, names, width))
    else:
        yield from titled("Breakdown", _breakdown(run, names, width))
        for section in sections_of(run, names):
            yield from titled(section.title, _section(section, width))
        yield from titled("Warnings", _warnings(run, names, width))
        yield from titled("Gate", _gate(run, names, width))
        yield from titled("Scores", _scores(run, names, headline))
    yield from titled("Errors", _errors(run))


def gate_summary(run: Run, width: int) -> Iterator[Line]:
    """The headline, the Gate section and the relative score, without the rest of the summary."""
    yield from (_headline(headline_of(run)), Line())
    yield from titled("Gate", _gate(run, distinct_names(run.cases), max(width, MIN_WIDTH)))
    yield from _relative_score(run)


def _section(section: Section, width: int) -> Iterator[Line]:
    if section.legend:
        yield Line(section.legend)
    for index, table in enumerate(section.tables):
        if index > 0:
            yield Line()
        if table.caption:
            yield Line(f"{table.caption}:")
        yield from table_lines(table, width)
    yield from map(Line, section.notes)


def _system(run: Run) -> Iterator[Line]:
    for label, fact in system_facts(run).items():
        yield Line(f"{label + ': ':10}{fact or UNKNOWN}")
    yield from (Line(note, ("yellow",)) for note in run.hardware.notes)


def _breakdown(run: Run, names: Names, width: int) -> Iterator[Line]:
    ran = [case for case in run.cases if case.replicas]
    styles = [() if case.outcome == "ok" else ("red",) for case in ran]
    yield from table_lines(breakdown.table(ran, names), width, styles)
    notes = list(_case_notes(run, names, width))
    if ran and notes:
        yield Line()
    yield from notes


def _predictions(run: Run, names: Names, width: int, headline: Headline) -> Iterator[Line]:
    yield from table_lines(predictions.table(run, names), width)
    yield from _case_notes(run, names, width)
    yield Line(predictions.SCOPE)
    if run.gate:
        yield Line(predictions.tally(run))
    else:
        yield from _result_with_reason(predictions.tally(run), headline)
    yield from (Line(note, ("yellow",)) for note in run.notes)


def _case_notes(run: Run, names: Names, width: int) -> Iterator[Line]:
    for note, cases in grouped_notes(run, names):
        yield from wrapped_list(f"{note}:", cases, width, ("yellow",))


def _warnings(run: Run, names: Names, width: int) -> Iterator[Line]:
    for warning, cases in grouped_warnings(run, names):
        yield from wrapped_list(f"{warning}, in", cases, width, ("yellow",))


def _gate(run: Run, names: Names, width: int) -> Iterator[Line]:
    gate = run.gate
    if gate is None:
        return
    yield Line(f"Baseline: {gate.baseline}")
    if gate.differences:
        differences = abridged(gate.differences, _MAX_DIFFERENCES)
        yield from wrapped_list("Differences:", differences, width, ("yellow",))

    compared = comparisons.worst_first(run.cases)
    styles = [TONE_STYLES[comparisons.tone(comparison, gate)] for _, comparison in compared]
    yield from table_lines(comparisons.table(run, names), width, styles)
    metrics = comparisons.metrics_table(run, names)
    if metrics.rows:
        yield Line()
        yield from table_lines(metrics, width)
    for (case, comparison), style in zip(compared, styles, strict=True):
        if comparisons.needs_explanation(comparison):
            yield Line(f"{names[case.id]}: {comparisons.explanation(comparison)}", style)
            yield from (Line(f"  {line}", style) for line in comparisons.details(comparison))
    scope = comparisons.scope(run)
    if scope:
        yield Line(scope)
    if verdict.compared_nothing(run.cases, gate):
        yield Line(comparisons.NOTHING, ("red",))

    if verdict.gate_fails(run.cases, gate):
        result = "FAIL"
    elif run.complete:
        result = "PASS"
    else:
        result = "cut short"
    colour = "green" if result == "PASS" else "red"
    yield Line(f"Gate: {comparisons.tally(run.cases)} ({result})", ("bold", colour))


def _scores(run: Run, names: Names, headline: Headline) -> Iterator[Line]:
    yield from _result_with_reason(f"Failure rate: {breakdown.failure_rate_text(run)}", headline)
    yield Line(f"Score:        {breakdown.score_text(run)}", ("bold",))
    yield from _relative_score(run)

    yield Line(breakdown.score_coverage(run))
    unscored = breakdown.unscored_cases(run, names)
    if unscored:
        yield from wrapped_list("Not in the score:", unscored, MIN_WIDTH)
        yield Line(
            "`pytest-gpubench compare --machines` compares scores over the cases that both have."
        )
    yield from map(Line, breakdown.idle_device_notes(run))
    for note in (*breakdown.failure_rate_notes(run), *run.notes):
        yield Line(note, ("yellow",))


def _relative_score(run: Run) -> Iterator[Line]:
    score = comparisons.relative_score_text(run)
    if score:
        yield Line(f"Relative score: {score}", ("bold",))


def _result_with_reason(text: str, headline: Headline) -> Iterator[Line]:
    """A figure with PASS or FAIL. The headline is repeated, since it may have scrolled away."""
    yield Line(f"{text} ({headline.word})", ("bold", *TONE_STYLES[headline.tone]))
    if headline.tone != "good":
        yield _headline(headline)


def _headline(headline: Headline) -> Line:
    return Line(str(headline), ("bold", *TONE_STYLES[headline.tone]))


def _errors(run: Run) -> Iterator[Line]:
    for index, group in enumerate(group_errors(run.cases)):
        failure = group.first
        if index > 0:
            yield Line()
        outcome = "" if group.outcome == "error" else f" ({group.outcome})"
        yield Line(f"{group.cases.total()} x {failure.kind}{outcome}", ("bold", "red"))
        if len(group.cases) > 1:
            cases = [f"{name} x {count}" for name, count in group.cases.items()]
            yield from wrapped_list("  in", cases, MIN_WIDTH)
        yield from (Line(f"  {line}") for line in failure.message.splitlines())
        shown = [*failure.traceback.splitlines(), *failure.output.splitlines()[-_OUTPUT_LINES:]]
        yield from (Line(f"  | {line[:1000]}") for line in shown)
