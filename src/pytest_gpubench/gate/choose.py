"""Settles what a run is compared with: once, before anything runs, for all of its processes."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

import msgspec
import pytest

from pytest_gpubench.analysis.baseline_runs import Source
from pytest_gpubench.base.errors import UserError
from pytest_gpubench.cases.plan import make_plan
from pytest_gpubench.config.options import Options
from pytest_gpubench.gate import counted, environment, git, paired
from pytest_gpubench.gate.against import AgainstJudge
from pytest_gpubench.gate.checkout import Checkout, check_out
from pytest_gpubench.gate.environment import Environment
from pytest_gpubench.gate.judge import Judge
from pytest_gpubench.gate.stored import StoredJudge, choose_runs
from pytest_gpubench.launch.executor import Executor

_Base = list[Source] | Checkout | Environment


def settle(config: pytest.Config, options: Options) -> object:
    """Find the base or the baseline. Returns it in built-in types, for xdist to send."""
    plan = make_plan(config, options)
    try:
        if options.against:
            return msgspec.to_builtins(_other_side(config, options.against))
        return msgspec.to_builtins(choose_runs(plan, config.rootpath))
    except (UserError, OSError) as error:
        flag = "--gpubench-against" if options.against else "--gpubench-compare"
        raise UserError(f"{flag}: {error}") from None


def judge_for(settled: object, config: pytest.Config, executor: Executor) -> Judge:
    """The gate for what `settle` returned."""
    base: _Base = msgspec.convert(settled, type=_Base)
    if isinstance(base, list):
        return StoredJudge(executor, config.rootpath, base)
    method = counted.compare if executor.plan.options.dry_run else paired.compare
    return AgainstJudge(executor, config, base, method)


def _other_side(config: pytest.Config, name: str) -> Checkout | Environment:
    """The base that --gpubench-against names: a git ref or a Python environment."""
    starts = (config.invocation_params.dir, config.rootpath)
    places = [Path(os.path.normpath(start / os.path.expanduser(name))) for start in starts]  # noqa: PTH111
    python = environment.python_at(places[0]) or environment.python_at(places[1])
    # No git ref starts with one of these.
    if name.startswith(("/", ".", "~")):
        if python is None:
            raise UserError(f"{name} is neither a python nor a folder with bin/python in it")
        return _environment(config, python, name)
    try:
        tree = _repository(config)
    except UserError:
        if python is None:
            raise
        return _environment(config, python, name)
    commit = git.resolve(tree, name)
    if commit and python:
        raise UserError(f"{name} is both a git ref and an environment: write {name}^0 or ./{name}")
    if python:
        return _environment(config, python, name)
    if commit is None:
        raise UserError(git.how_to_get(tree, name))
    scratch = Path(tempfile.mkdtemp(prefix="gpubench-base-")).resolve()
    config.add_cleanup(lambda: shutil.rmtree(scratch, ignore_errors=True))
    # The folder's name is part of its modules' names, if it is a package.
    folder = scratch / (tree.name or "root")
    label = commit[:12] if commit.startswith(name) else f"{name} ({commit[:12]})"
    return check_out(tree, commit, folder, label, config)


def _environment(config: pytest.Config, python: Path, name: str) -> Environment:
    if config.getoption("gpubench_bisect"):
        raise UserError(f"{name} is an environment, but --gpubench-bisect needs a git ref")
    return environment.environment_of(python, name)


def _repository(config: pytest.Config) -> Path:
    try:
        return git.top_of(config.rootpath)
    except UserError:
        return git.top_of(config.invocation_params.dir)
