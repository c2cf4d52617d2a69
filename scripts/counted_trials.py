"""Plant changes in six models, and check the verdicts and lines of the gate on counted work.

    python scripts/counted_trials.py [PATTERN ...] 2> pytest.log

Each folder of scripts/planted is a small project. Its changes.toml gives each change a `kind`,
its `edits`, and for a slowdown the `right` lines, by a part of their text. Those are the edited
lines, and the lines that bear the cost if it shows elsewhere. Only the first cause is judged.
The edits of an "autocast on" change make the base, so the project itself is the new side.

A pattern such as 'gpt_*' selects changes. The exit code is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from counted_gate import Case, causes, commit_all, explanation, run_gate, verdict

PLANTED = Path(__file__).with_name("planted")
HARMLESS, AUTOCAST_ON = "harmless", "autocast on"
RIGHT_LINE_SHARE = 0.9


@dataclass(frozen=True)
class Edit:
    file: str
    new: str
    old: str | None = None
    """None makes a new file."""


@dataclass(frozen=True)
class Change:
    name: str
    """Also the name of the change's own copy of the project."""
    project: Path
    kind: str
    edits: list[Edit]
    right: list[str]

    @property
    def accepted_verdicts(self) -> tuple[str, ...]:
        if self.kind == HARMLESS:
            return ("unchanged", "improved")
        return ("improved",) if self.kind == AUTOCAST_ON else ("regressed",)


@dataclass(frozen=True)
class Result:
    change: Change
    right_verdict: bool
    right_line: bool


def read_changes() -> Iterator[Change]:
    for table in sorted(PLANTED.glob("*/changes.toml")):
        project = table.parent
        for name, row in tomllib.loads(table.read_text()).items():
            edits = [Edit(**edit) for edit in row["edits"]]
            yield Change(
                f"{project.name}_{name}", project, row["kind"], edits, row.get("right", [])
            )


def apply(change: Change, root: Path) -> None:
    for edit in change.edits:
        path = root / change.name / edit.file
        if edit.old is None:
            path.write_text(edit.new)
            continue
        text = path.read_text()
        if text.count(edit.old) != 1:
            raise ValueError(f"{change.name}: {edit.old!r} must occur once in {edit.file}")
        path.write_text(text.replace(edit.old, edit.new))


def plant(changes: list[Change], root: Path) -> None:
    """Commit a copy of its project for each change, and leave the changes in the working tree."""
    (root / "pytest.ini").write_text("[pytest]\npython_files = bench.py\n")
    ignored = shutil.ignore_patterns("changes.toml", "__pycache__")
    for change in changes:
        shutil.copytree(change.project, root / change.name, ignore=ignored)
        if change.kind == AUTOCAST_ON:
            apply(change, root)
    commit_all(root)
    for change in changes:
        if change.kind == AUTOCAST_ON:
            shutil.copytree(change.project, root / change.name, ignore=ignored, dirs_exist_ok=True)
        else:
            apply(change, root)


def right_lines(change: Change, root: Path) -> set[tuple[str, int]]:
    lines = {
        (f"{change.name}/{path.name}", number): text
        for path in (root / change.name).glob("*.py")
        for number, text in enumerate(path.read_text().splitlines(), 1)
    }
    found: set[tuple[str, int]] = set()
    for part in change.right:
        places = {place for place, text in lines.items() if part in text}
        if not places:
            raise ValueError(f"{change.name}: no line has {part!r}")
        found |= places
    return found


def judge(change: Change, case: Case | None, right: set[tuple[str, int]]) -> Result:
    """Print and return how the gate did on one change."""
    if case is None:
        print(f"{change.name} ({change.kind}): NOT RUN")
        return Result(change, right_verdict=False, right_line=False)
    right_verdict = verdict(case) in change.accepted_verdicts
    named = [(cause.get("file"), cause.get("line")) for cause in causes(case)]
    right_line = right_verdict and bool(named) and named[0] in right
    print(f"{change.name} ({change.kind}): {verdict(case)}")
    if explanation(case):
        print(f"    {explanation(case)}")
    if not right_verdict:
        print(f"    WRONG VERDICT: expected {' or '.join(change.accepted_verdicts)}")
    elif right and not right_line:
        expected = " or ".join(f"{file}:{line}" for file, line in sorted(right))
        print(f"    WRONG LINE: expected {expected}")
    return Result(change, right_verdict, right_line)


def report(results: list[Result]) -> bool:
    """Print the totals, and return whether every target is met."""
    print()
    for kind in sorted({result.change.kind for result in results}):
        of_kind = [result for result in results if result.change.kind == kind]
        right = sum(result.right_verdict for result in of_kind)
        print(f"{kind}: {right} of {len(of_kind)} verdicts are right")
    slowdowns = [result for result in results if result.change.right]
    models = len({result.change.project for result in slowdowns})
    caught = sum(result.right_verdict for result in slowdowns)
    named = sum(result.right_line for result in slowdowns)
    print(f"\nOf {len(slowdowns)} slowdowns in {models} models, the gate catches {caught}.")
    print(f"The first cause is the right line in {named}.")
    all_right = all(result.right_verdict for result in results)
    return all_right and named >= RIGHT_LINE_SHARE * len(slowdowns)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    patterns = parser.parse_args().patterns
    changes = [
        change
        for change in read_changes()
        if any(fnmatch(change.name, pattern) for pattern in patterns)
    ]
    if not changes:
        parser.error(f"no change matches {' or '.join(patterns)}")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        plant(changes, root)
        right = {change.name: right_lines(change, root) for change in changes}
        cases = {
            case["location"]["file"].split("/")[0]: case for case in run_gate(root, "--gpus=2")
        }
    results = [judge(change, cases.get(change.name), right[change.name]) for change in changes]
    return 0 if report(results) else 1


if __name__ == "__main__":
    sys.exit(main())
