"""Which stored runs a baseline's name stands for."""

from __future__ import annotations

import glob
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec import Struct

from pytest_gpubench.analysis import sequence, verdict
from pytest_gpubench.analysis.absent import absent
from pytest_gpubench.base.errors import UserError
from pytest_gpubench.results import store
from pytest_gpubench.results.record import Run, key_of

# How many further runs `latest` reads for cases that the newest ones left out.
_MOST_EARLIER = 50
USABLE = "finished, and did not fail or look slower under a gate"


class Source(Struct, frozen=True):
    """A stored run that is part of a baseline."""

    path: str
    keys: frozenset[str] | None = None
    """The cases to take from the run; None for all."""


def read_comparable(path: Path, dry_run: bool | None = None) -> Run:
    """A run that a gate can use. `dry_run` says which kind it must be, if that is known."""
    run = store.read_run(path)
    if run.settings.smoke:
        raise UserError(f"{path} was run with --benchmark-disable, and measured nothing")
    if run.settings.dry_run and dry_run is False:
        raise UserError(f"{path} is a dry run, which only the gate of another dry run can use")
    if dry_run and not run.settings.dry_run:
        raise UserError(
            f"{path} was timed, so a dry run cannot be compared with it; record a baseline with "
            "--gpubench-dry-run --gpubench-json"
        )
    if any(case.prediction and not case.work for case in run.cases):
        raise UserError(f"{path} is a dry run of a release that counted no work; record it again")
    return run


def named(name: str, wanted: Callable[[Run], bool] = lambda _: True) -> list[Source]:
    """The runs that a name stands for: a file, or the usable runs of a folder or a pattern."""
    path = Path(name)
    if path.is_dir():
        paths = store.newest_first(path)[::-1]
    elif path.exists() or not glob.has_magic(name):
        return [Source(name)]
    else:
        paths = sorted(map(Path, glob.glob(name)))  # noqa: PTH207
    runs = ((path, store.read_run(path)) for path in paths)
    found = [Source(str(path)) for path, run in runs if _is_usable(run) and wanted(run)]
    if found:
        return found
    raise UserError(f"{name} has no earlier run that {USABLE}")


def latest(folder: Path, count: int, fits: Callable[[Run], bool]) -> list[Source]:
    """The runs with each case's newest measurements. The last run may have had just one case."""
    found: list[Source] = []
    later: list[Run] = []
    taken: Counter[str] = Counter()
    for path, run in islice(_newest_usable(folder, fits), count + _MOST_EARLIER):
        cases = [case for case in run.cases if taken[key_of(case.id)] < count]
        for newer in later:
            removed = absent(cases, run.settings.gpus, newer.cases, newer.selection, newer.settings)
            ids = {case.id for case in removed}
            taken.update({key_of(case_id): count for case_id in ids})
            cases = [case for case in cases if case.id not in ids]
        measured = [key_of(case.id) for case in cases if verdict.measurement_of(case)]
        if measured:
            taken.update(measured)
            found.append(Source(str(path), frozenset(key_of(case.id) for case in cases)))
        later.append(run)
    return found[::-1]


def _newest_usable(folder: Path, fits: Callable[[Run], bool]) -> Iterator[tuple[Path, Run]]:
    for path in store.newest_first(folder):
        with suppress(UserError):
            run = store.read_run(path)
            if _is_usable(run) and fits(run):
                yield path, run


def _is_usable(run: Run) -> bool:
    """Whether a run may be a baseline. One that failed the gate may not, or a rerun would pass."""
    if run.gate and verdict.gate_fails(run.cases, run.gate):
        return False
    suspect = any(case.comparison and sequence.looks_worse(case.comparison) for case in run.cases)
    return run.complete and not suspect and any(map(verdict.has_figures, run.cases))
