"""The GitHub workflow and the GitLab example."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.browser import skip_or_fail
from tests.gate.projects import commit, git
from tests.project import ROOT

WORKFLOW = ROOT / ".github/workflows/gate.yml"


@pytest.mark.parametrize("name", ["gate.yml", "tests.yml"])
def test_a_workflow_passes_actionlint(name):
    if not shutil.which("actionlint"):
        skip_or_fail("actionlint")
    done = subprocess.run(["actionlint", WORKFLOW.with_name(name)], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def examples():
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.S)
    return [yaml.safe_load(block) for block in blocks]


def github():
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["gate"]["steps"]
    return steps[0]["with"]["fetch-depth"], [s["run"] for s in steps if s.get("name") == "Gate"]


def gitlab():
    return 1, [line for line in examples()[1]["gate"]["script"] if "pip " not in line]


def test_the_manual_shows_the_workflows_own_command():
    assert [examples()[0][-1]["run"]] == github()[1]


@pytest.mark.parametrize("example", [github, gitlab])
def test_the_commands_fail_a_new_wait_in_their_kind_of_clone(project, tmp_path, example):
    source = """
        import torch
        def test_a(gpubench): gpubench(lambda: torch.ones(99, device=gpubench.device).sum(){})
    """
    project.write("benches/test_a.py", source.format(""))
    project.env["CI_MERGE_REQUEST_DIFF_BASE_SHA"] = commit(project.path)
    commit(project.write("benches/test_a.py", source.format(".item()")).path)
    depth, commands = example()
    git(tmp_path, "clone", *([f"--depth={depth}"] if depth else []), project.path.as_uri(), "clone")
    project.env["PATH"] = f"{Path(sys.executable).parent}:{project.env['PATH']}"
    done = subprocess.run(
        ["sh", "-ec", "\n".join(commands)], cwd=tmp_path / "clone", env=project.env
    )
    assert done.returncode == 1
    assert "**regressed**" in (tmp_path / "clone/gate.md").read_text()
    assert "test_a.py:3 now waits for the device" in (tmp_path / "clone/gate.xml").read_text()
