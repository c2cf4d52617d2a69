"""`--gpubench-bisect`: the first commit at which a case fails the gate as it does now."""

from __future__ import annotations

from dataclasses import dataclass, replace

from msgspec import structs

from pytest_gpubench.analysis import symptoms
from pytest_gpubench.analysis.baseline import obstacle
from pytest_gpubench.analysis.commit_search import Finding, first_bad
from pytest_gpubench.analysis.stats.stopping import PAIRED_LIMITS
from pytest_gpubench.analysis.symptoms import State
from pytest_gpubench.analysis.verdict import Rules
from pytest_gpubench.base.errors import UserError
from pytest_gpubench.cases.target import Target
from pytest_gpubench.forkserver.client import ForkServerLost
from pytest_gpubench.gate.commits import WORKING_TREE, Commits
from pytest_gpubench.gate.side import Method, Version
from pytest_gpubench.launch.executor import Executor
from pytest_gpubench.launch.supervise.conclusion import Conclusion
from pytest_gpubench.results.record import Bisection, CaseResult, Comparison, key_of


@dataclass(frozen=True)
class _Step:
    finding: Finding
    comparison: Comparison | None = None
    reason: str | None = None
    """Why the finding is unknown."""


class Search:
    """One case's bisection.

    A case with figures is compared at each commit, by the gate's own method. Any other case has
    failed, skipped, gone or changed its unit, and runs once at each commit.
    """

    def __init__(
        self,
        executor: Executor,
        commits: Commits,
        method: Method,
        rules: Rules,
        target: Target,
        result: CaseResult,
    ) -> None:
        assert result.comparison is not None
        self._executor, self._commits, self._method = executor, commits, method
        self._target, self._result, self._symptom = target, result, result.comparison
        metrics = {metric.name: metric.better for metric in self._symptom.metrics}
        self._rules = replace(rules, metrics=metrics)
        self._steps: dict[str, _Step] = {}
        self._comparisons = 0
        self._states = {WORKING_TREE: symptoms.state_of(result)}

    def run(self) -> Bisection:
        """Never raises for a commit or a repository, since the verdict must still be reported."""
        try:
            return self._search()
        except (UserError, ForkServerLost, OSError) as error:
            return Bisection(comparisons=self._comparisons, reason=str(error))

    def _search(self) -> Bisection:
        commits = self._commits
        *_, newest = commits.parents
        fork = commits.reference_of(newest)
        if fork != commits.base:
            self._require_bad(
                newest,
                f"against {fork[:12]}, where this branch forked",
                "So the base has changed since: merge it, or compare with the fork point",
            )
        suspects = first_bad(commits.parents, self._test)
        bad = suspects[-1]
        # Only the working tree has shown it so far, and a failure may come and go.
        if bad != WORKING_TREE and bad not in self._steps and not self._symptom.has_figures:
            self._require_bad(bad, "in a copy of HEAD", "The failure may not come from the code")
        hiding = (self._steps[commit].reason for commit in suspects if commit in self._steps)
        reference = commits.reference_of(bad)
        return Bisection(
            suspects=tuple(map(commits.describe, suspects)),
            comparison=self._steps[bad].comparison if bad in self._steps else None,
            fork_point=None if reference == commits.base else reference,
            comparisons=self._comparisons,
            reason=next((reason for reason in hiding if reason), None),
        )

    def _require_bad(self, commit: str, where: str, if_good: str) -> None:
        finding = self._test(commit)
        if finding == "good":
            raise UserError(f"the case does not regress {where}. {if_good}")
        if finding == "unknown":
            raise UserError(f"the case cannot be judged {where}: {self._steps[commit].reason}")

    def _test(self, commit: str) -> Finding:
        judge = self._by_figures if self._symptom.has_figures else self._by_state
        self._comparisons += 1
        try:
            self._steps[commit] = judge(self._commits.reference_of(commit), commit)
        except UserError as error:
            reason = str(error).removeprefix("--gpubench-against: ")
            self._steps[commit] = _Step("unknown", reason=reason)
        return self._steps[commit].finding

    def _by_figures(self, reference: str, commit: str) -> _Step:
        after, before = self._version(commit), self._version(reference)
        if isinstance(before, State) or isinstance(after, State):
            # A branch that forked before the case existed has done nothing to it.
            finding: Finding = "good" if before == after == symptoms.GONE else "unknown"
            return _Step(finding, reason="the case is not there to compare")
        old, new = before.target.spec, after.target.spec
        why = obstacle(old, new) or (f"it counts {new.unit}" if new.unit != old.unit else None)
        if why:
            return _Step("unknown", reason=why)
        after = replace(after, target=after.target.with_metrics(self._rules.metrics))
        if not self._symptom.time:
            return self._compare(before, after, self._rules)
        coarse = symptoms.coarse_rules(self._symptom, self._rules)
        step = self._compare(before, after, coarse)
        cleared = step.comparison if step.finding == "good" else None
        if cleared and symptoms.shows_a_part(self._symptom, cleared):
            self._comparisons += 1
            return self._compare(before, after, self._rules)
        return step

    def _compare(self, before: Version, after: Version, rules: Rules) -> _Step:
        with self._executor.lease(after.target) as lease:
            judged = self._method(self._executor, lease, before, after, rules)
        found = judged.comparison
        if found is None:
            return _Step("unknown", reason=_state_after(judged.conclusion).words)
        finding = symptoms.of_figures(self._symptom, found)
        if finding == "unknown":
            return _Step(finding, reason=f"the comparison is {found.verdict}")
        return _Step(finding, found)

    def _by_state(self, reference: str, commit: str) -> _Step:
        after = self._state(commit)
        finding = symptoms.of_states(self._states[WORKING_TREE], self._state(reference), after)
        if finding == "unknown":
            return _Step(finding, reason=after.words)
        return _Step(finding, Comparison(verdict=self._symptom.verdict, reason=after.words))

    def _state(self, commit: str) -> State:
        if commit not in self._states:
            version = self._version(commit)
            self._states[commit] = version if isinstance(version, State) else self._run(version)
        return self._states[commit]

    def _run(self, version: Version) -> State:
        limits = PAIRED_LIMITS[self._executor.plan.sweep.size]
        with self._executor.lease(version.target) as lease:
            lease.live.stage = "bisecting"
            conclusion = self._executor.measure(version.target, lease, version.origin, limits)
        version.review(conclusion)
        return _state_after(conclusion)

    def _version(self, commit: str) -> Version | State:
        """The commit's version of the case, or why it has none. A broken commit is a UserError."""
        version: Version | None = Version(self._target, self._executor.own_origin())
        if commit != WORKING_TREE:
            side = self._commits.side(commit)
            if key_of(self._result.id) not in side.targets:
                error = side.collection_error(self._result)
                if error is not None:
                    raise UserError(f"it cannot be collected: {error}")
                return symptoms.GONE
            version = side.version_of(self._target)
        if version is None:
            return symptoms.CANNOT_RUN_HERE
        if not (self._result.replicas or self._result.prediction):
            return version
        # Every commit does the work that the working tree did, whatever batch would fit it.
        return replace(version, target=version.target.with_batch(self._result.batch_size))


def _state_after(conclusion: Conclusion) -> State:
    """A skip's reason is not in the result until pytest has reported the case."""
    return symptoms.state_of(structs.replace(conclusion.result, reason=conclusion.message))
