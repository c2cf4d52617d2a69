"""The commits between the base and the working tree, and copies of them to run."""

from __future__ import annotations

import shutil
import tempfile
from functools import cached_property
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_gpubench.base.encoding import storable
from pytest_gpubench.base.errors import UserError
from pytest_gpubench.gate import git, variables
from pytest_gpubench.gate.checkout import Checkout, check_out
from pytest_gpubench.gate.side import Side
from pytest_gpubench.launch.executor import Executor
from pytest_gpubench.results.record import Commit

WORKING_TREE = ""
"""Stands for the uncommitted changes, as a child of HEAD."""
# Cases that one commit broke ask for the same few copies. More would only fill the disk.
_MOST_COPIES = 12
_UNSHALLOW = "git fetch --unshallow, or give actions/checkout fetch-depth: 0"


class Commits:
    """Shared by the cases of one pytest process.

    The copies lie beside the base's, so the run removes them with it, even if a worker dies.
    """

    def __init__(
        self, executor: Executor, config: pytest.Config, source: Checkout, base: Side
    ) -> None:
        self.base = source.commit
        self._executor, self._config = executor, config
        self._source, self._base_side, self._tree = source, base, Path(source.tree)
        self._copies: dict[str, tuple[Side, Path]] = {}
        """The one that was used last is last."""
        self._unusable: dict[str, str] = {}

    @cached_property
    def parents(self) -> dict[str, tuple[str, ...]]:
        """The graph to search, with the working tree's code last. Raises UserError if none is."""
        parents = {each.hash: each.parents for each in self._log.values()}
        if not all(parents.values()) and git.is_shallow(self._tree):
            raise UserError(f"this shallow clone lacks commits since the base. Run {_UNSHALLOW}")
        if git.has_changes(self._tree):
            parents[WORKING_TREE] = (self._head,)
        if parents:
            return parents
        if self._head == self.base:
            raise UserError("the working tree has the same code as the base")
        raise UserError("the base is ahead of HEAD, which has no commit of its own")

    def describe(self, commit: str) -> Commit:
        subject = "" if commit == WORKING_TREE else storable(self._log[commit].subject)
        return Commit(hash=commit, subject=subject)

    def reference_of(self, commit: str) -> str:
        """What a commit is compared with: the base, or where its branch forked before that.

        Against the base itself, a branch would be blamed for lacking what the base has gained.
        """
        return git.merge_base(self._tree, self.base, commit or self._head) or self.base

    def side(self, commit: str) -> Side:
        """Raises UserError if the commit's pytest does not start, or not with its own code."""
        if commit == self.base:
            return self._base_side
        if commit in self._unusable:
            raise UserError(self._unusable[commit])
        is_copied = commit in self._copies
        self._copies[commit] = self._copies.pop(commit) if is_copied else self._copy(commit)
        if len(self._copies) > _MOST_COPIES:
            _, scratch = self._copies.pop(next(iter(self._copies)))
            shutil.rmtree(scratch, ignore_errors=True)
        return self._copies[commit][0]

    @cached_property
    def _head(self) -> str:
        head = git.commit_of(self._tree, "HEAD")
        if head is None:
            raise UserError("HEAD is no commit yet")
        return head

    @cached_property
    def _log(self) -> dict[str, git.Logged]:
        return {each.hash: each for each in git.log(self._tree, self.base, self._head)}

    def _copy(self, commit: str) -> tuple[Side, Path]:
        beside = Path(self._source.folder)
        scratch = Path(tempfile.mkdtemp(prefix="bisect-", dir=beside.parent))
        try:
            source = check_out(self._tree, commit, scratch / beside.name, commit[:12], self._config)
            # An xdist worker was started with what the working tree's conftests had set.
            source = replace(source, given_variables=self._source.given_variables)
            side = Side(self._executor, self._config, source)
            self._check_variables(side, source)
        except UserError as error:
            shutil.rmtree(scratch, ignore_errors=True)
            self._unusable[commit] = str(error)
            raise
        return side, scratch

    def _check_variables(self, side: Side, source: Checkout) -> None:
        """Beside the run's own fork server there is one more, which has the base's variables."""

        def set_by(side: Side, source: Checkout) -> dict[str, str | None]:
            own = variables.of_project(side.origin.variables)
            return {name: text and text.replace(source.folder, "") for name, text in own.items()}

        if side.origin.python and set_by(side, source) != set_by(self._base_side, self._source):
            raise UserError(
                "its environment variables are neither the base's nor the working tree's"
            )
