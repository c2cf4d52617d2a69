"""Runs the gate on counted work for counted_trials.py, real_commits.py and counted_speed.py."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

Case = dict[str, Any]
"""A case of `--gpubench-json`."""


def commit_all(folder: Path) -> None:
    """Make `folder` a git repository whose one commit holds all its files."""
    git = ["git", "-c", "user.name=trial", "-c", "user.email=trial@example.com"]
    for args in (["init"], ["add", "--force", "."], ["commit", "-m", "Base"]):
        subprocess.run([*git, *args], cwd=folder, check=True, capture_output=True)


def run_gate(folder: Path, *args: str) -> list[Case]:
    """Gate the working tree in `folder` against HEAD. pytest's own output goes to stderr."""
    gate = ["--gpubench-dry-run", "--gpubench-against=HEAD"]
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "run.json")
        command = [sys.executable, "-m", "pytest", *gate, f"--gpubench-json={results}", *args]
        subprocess.run(command, cwd=folder, stdout=sys.stderr, check=False)
        return json.loads(results.read_text())["cases"] if results.exists() else []


def verdict(case: Case) -> str:
    """The gate's verdict. A case that failed by itself has none, whatever the gate made of it."""
    comparison = case.get("comparison")
    if not comparison or case["outcome"] not in ("ok", "skipped"):
        return f"no verdict ({case['outcome']})"
    return str(comparison["verdict"])


def causes(case: Case) -> list[dict[str, Any]]:
    return list((case.get("comparison") or {}).get("causes", []))


def explanation(case: Case) -> str:
    """The first cause, or else the reason for the verdict or the outcome."""
    if causes(case):
        return str(causes(case)[0]["text"])
    return (case.get("comparison") or {}).get("reason") or case.get("reason") or ""
