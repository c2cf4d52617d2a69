"""The sides of `--gpubench-against`: whose code a rank runs, and which cases that code has."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from pytest_gpubench.analysis.verdict import Rules
from pytest_gpubench.base import requirements
from pytest_gpubench.base.errors import UserError
from pytest_gpubench.base.secrets import redact
from pytest_gpubench.cases.target import Target
from pytest_gpubench.gate.checkout import Checkout
from pytest_gpubench.gate.environment import Environment
from pytest_gpubench.gate.judge import Judged, WrongCode
from pytest_gpubench.gate.provenance import wrong_file
from pytest_gpubench.launch.executor import Executor, Lease
from pytest_gpubench.launch.supervise.conclusion import Conclusion
from pytest_gpubench.protocol.messages import Origin, Survey, Surveyed
from pytest_gpubench.results.record import CaseSpec, key_of

_FLAG = "--gpubench-against"


@dataclass(frozen=True)
class Version:
    """One side's version of a case."""

    target: Target
    origin: Origin
    review: Callable[[Conclusion], None] = lambda _: None
    """To be called with each conclusion. Raises WrongCode if the ranks ran another side's code."""


Method = Callable[[Executor, Lease, Version, Version, Rules], Judged]
"""Compares the second version with the first: `paired.compare` or `counted.compare`."""


class Side:
    """A commit or an environment other than the run's own."""

    def __init__(
        self, executor: Executor, config: pytest.Config, source: Checkout | Environment
    ) -> None:
        """Collects the side's cases. Raises UserError if its pytest does not start."""
        self._executor, self._plan, self._source = executor, executor.plan, source
        origin = source.origin(executor.own_origin(), config)
        self.found = self._survey(origin, config)
        self.origin = source.after_collection(origin, self.found.variables)
        self.targets = {key_of(target.spec.id): target for target in self.found.targets}
        self.passed: dict[str, bool] = {}
        """For each case that has run on this side, whether it ever passed."""

    def version_of(self, target: Target) -> Version | None:
        """This side's version of a case, or None if it has none that can run here."""
        own = self.targets.get(key_of(target.spec.id))
        if own is None:
            return None
        # An older suite does not say how much memory its cases take.
        own = replace(own, workload=own.workload or target.workload, timeout_s=target.timeout_s)
        if not self.can_run(own):
            return None
        is_fitted = self._plan.chooses_batch(target)
        batch_size = self._plan.sizing(own).batch_size if is_fitted else target.spec.batch_size
        return Version(own.with_batch(batch_size), self.origin, self._review)

    def collection_error(self, case: CaseSpec) -> str | None:
        """Why this side cannot collect the case's file or folder, if it cannot."""
        node_id = case.location.node_id if case.location else ""
        errors = self.found.errors.items()
        return next((redact(error) for name, error in errors if node_id.startswith(name)), None)

    def can_run(self, target: Target) -> bool:
        if requirements.include_jax(target.requires) and not self._plan.mode.uses_devices:
            return False
        return not (self._plan.lack_of_hardware(target.spec) or self._plan.sizing(target).lacks)

    def _review(self, conclusion: Conclusion) -> None:
        passed = conclusion.outcome == "ok"
        problem = self._source.wrong_code(conclusion.modules, whole=passed)
        problem = problem or wrong_file(conclusion.watched_read)
        if problem:
            raise WrongCode(f"{_FLAG}: {problem}")
        key = key_of(conclusion.result.id)
        self.passed[key] = self.passed.get(key, False) or passed

    def _survey(self, origin: Origin, config: pytest.Config) -> Surveyed:
        """Collect the side's cases, in a process of that side."""
        server, source = self._executor.start(origin), self._source
        paths = [source.place_of(arg.partition("::")[0], config) for arg in config.args]
        temp = str(server.scratch / "survey")
        request = Survey(origin=origin, paths=paths, sweep=self._plan.sweep, base_temp=temp)
        limit_s = self._plan.options.timeout
        found, said = server.inquire(request, origin.variables, origin.folder, limit_s)
        if not isinstance(found, Surveyed):
            lines = redact(said).splitlines() or [f"no answer within {limit_s:g} s"]
            causes = [line for line in lines if line.startswith("E ") or "error:" in line.lower()]
            cause = (causes or lines)[-1].removeprefix("E ").strip()
            raise UserError(f"{_FLAG}: pytest does not start in {source.label}: {cause}")
        problem = source.wrong_code(found.modules, whole=False) or wrong_file(found.watched_read)
        if problem:
            raise WrongCode(f"{_FLAG}: {problem}")
        return found
