"""What the runner asks of a gate, whichever its baseline is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from pytest_gpubench.base.errors import UserError
from pytest_gpubench.cases.target import Target
from pytest_gpubench.launch.batch_search import BatchSearch, Fit
from pytest_gpubench.launch.supervise.conclusion import Conclusion
from pytest_gpubench.results.record import (
    Bisection,
    CaseResult,
    Comparison,
    Gate,
    Measurement,
    Selection,
)


class WrongCode(UserError):
    """The base's side did not run the base's code."""


@dataclass(frozen=True)
class Judged:
    """A case's conclusion, with the gate's comparison and the measurements behind that."""

    conclusion: Conclusion
    comparison: Comparison | None = None
    """None if the case did not pass."""
    repeats: tuple[Measurement, ...] = ()


class Judge(Protocol):
    """`StoredJudge` for --gpubench-compare, and `AgainstJudge` for --gpubench-against."""

    def prepare(self, selected: Sequence[Target], selection: Selection) -> list[Target]:
        """Called once, after collection. Returns the baseline's cases that are gone."""

    def describe(self) -> Gate: ...

    def batch_for(self, target: Target, batch_search: BatchSearch) -> Fit | None:
        """The baseline's batch size under --gpubench-batch-size auto. None if it has none."""

    def fitted_batch(self, target: Target) -> int | None:
        """The batch at which the baseline runs this case of the suite. None if it does not."""

    def measure(self, target: Target) -> Judged: ...

    def passed_before(self, target: Target) -> bool: ...

    def bisect(self, target: Target, result: CaseResult) -> Bisection | None:
        """The first commit at which a case failed the gate. None without --gpubench-bisect."""
