"""pytest-benchmark's options and command on our cases. This fails if its private API moves."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project import refusal

BENCHES = """
    @pytest.mark.benchmark(group="sleep")
    @pytest.mark.gpubench(batch_size=4, gpus="all")
    @pytest.mark.parametrize("path", [os.sep.encode()], ids=["root"])
    def test_ours(gpubench, path):
        for _ in gpubench.steps():
            with open(f"steps{gpubench.rank}", "a") as steps:
                steps.write("x")
            time.sleep(0.001)

    def test_theirs(benchmark):
        benchmark.pedantic(time.sleep, (0.001,), rounds=3)

    def test_plain(): pass
"""


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_its_files_and_its_command_cover_our_cases(project, workers):
    options = ["--benchmark-json=theirs.json", "--benchmark-save=first", "--benchmark-histogram=h"]
    result = project.bench(BENCHES).run(workers, "--gpubench-steps=7", "--benchmark-only", *options)
    assert result.code == 0
    assert result.junit_text.count("<skipped") == 1
    found = {each["name"]: each for each in json.loads(project.read("theirs.json"))["benchmarks"]}
    ours = found.pop("test_ours[fp32-bs4-1gpu-root]")
    # It cannot time its own tests under xdist.
    assert list(found) == ["test_theirs"] * (workers == "-n0")
    assert ours["stats"]["rounds"] == 7
    assert 4 / ours["stats"]["mean"] == pytest.approx(result.replica("ours")["rate"]["value"])
    assert (ours["group"], ours["params"]["batch_size"]) == ("sleep", 4)
    assert "test_ours" in project.read("h-sleep.svg")
    assert "benchmark 'sleep'" not in result.out
    assert ("benchmark: 1 tests" in result.out) == (workers == "-n0")

    command = [Path(sys.executable).with_name("pytest-benchmark"), "compare"]
    assert "test_ours" in subprocess.check_output(command, cwd=project.path, text=True)
    again = project.pytest(workers, "--gpubench-steps=7", "--benchmark-compare")
    assert "test_ours[fp32-bs4-1gpu-root] (NOW)" in again.out


def test_skip_runs_none_of_our_cases(project):
    result = project.bench(BENCHES).run("--benchmark-skip")
    assert (result.code, result.json_text, project.read("steps0")) == (0, "", "")
    assert "1 passed, 2 skipped" in result.out


def test_disable_runs_one_step_and_gives_no_figure(project):
    result = project.bench(BENCHES).run("--benchmark-disable", "--gpus=2")
    assert (result.code, project.read("steps0"), project.read("steps1")) == (0, "x", "x")
    assert "Score:        -" in result.out
    assert result.properties("ours")["gpubench.fail"] == "0"
    assert not {"gpubench.perf", "gpubench.score"} & result.properties("ours").keys()
    (project.path / "run.json").rename(project.path / "smoke.json")
    assert "measured nothing" in project.pytest("--gpubench-compare=smoke.json").out


def test_only_under_xdist_is_still_refused_where_nothing_would_be_timed(project):
    project.write("test_theirs.py", "def test_theirs(benchmark): benchmark(int)")
    assert "needs a gpubench case" in refusal(project.pytest("-n1", "--benchmark-only"))
