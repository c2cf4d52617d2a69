"""Reads a stored run without its series and tracebacks, which are nearly all of its bytes."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from pytest_gpubench.base.files import read_bytes
from pytest_gpubench.results import store
from pytest_gpubench.results.record import (
    FORMAT,
    VERSION,
    CaseResult,
    Flops,
    Observed,
    Rate,
    Replica,
    Run,
)
from pytest_gpubench.results.redaction import with_redacted_ids
from pytest_gpubench.results.sanity import problem_of


class _ReplicaFigures(Struct, frozen=True, kw_only=True):
    """The fields of a replica that a history needs. The decoder passes over the others."""

    devices: tuple[str, ...]
    outcome: str
    rate: Rate | None = None
    peak_memory_mib: float | None = None
    flops: Flops | None = None
    items_per_joule: float | None = None
    metrics: dict[str, float | None] = {}
    observed: dict[str, Observed] = {}


class _SkimmedCase(CaseResult, frozen=True, kw_only=True):
    replicas: tuple[_ReplicaFigures, ...] = ()  # type: ignore[assignment]


class _SkimmedRun(Run, frozen=True, kw_only=True):
    # These two have no default here, so that other JSON is not taken for a run.
    format: str
    version: int
    cases: tuple[_SkimmedCase, ...]


def skim_run(path: Path) -> Run:
    """Read a run whose replicas have only their figures.

    Whatever is unusual, such as another encoding or damage, is left to the full reader.
    """
    if not store.is_journal(path):
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            skimmed = msgspec.json.decode(read_bytes(path), type=_SkimmedRun)
            run: Run = replace(skimmed, cases=tuple(map(_with_replicas, skimmed.cases)))
            known = run.format == FORMAT and run.version <= VERSION
            distinct = len({case.id for case in run.cases}) == len(run.cases)
            if known and distinct and not any(map(problem_of, run.cases)):
                return with_redacted_ids(run)
    return store.read_run(path)


def _with_replicas(case: _SkimmedCase) -> CaseResult:
    return replace(case, replicas=tuple(Replica(**asdict(figures)) for figures in case.replicas))
