"""The base's side really runs the base's code, or the gate stops."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.gate.projects import PACE, QUICK, commit, verdicts
from tests.project import refusal

BENCH = """
    import pace

    def test_model(gpubench):
        from model import core
        pace.run(gpubench, core.RATE)
"""
SPAWNING = """
    def test_spawned(gpubench):
        import multiprocessing
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pace.run(gpubench, pool.apply(eval, ["__import__('model.core').core.RATE"]))
"""
PACKAGING = """
    [project]
    name = "model"
    version = "1"
    [tool.setuptools]
    packages = ["model"]
    package-dir = {model = "lib/code"}
"""


def environment(folder):
    """A new one that also sees this one's packages. Gives its python and its site-packages."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    ours = sysconfig.get_path("purelib")
    (site / "ours.pth").write_text(f"import site; site.addsitedir({ours!r})")
    return folder / "bin/python", site


def sped_up(project, package, bench=BENCH):
    """A gain shows whose code ran as well as a loss does, and takes half as many processes."""
    project.write(f"{package}/__init__.py", "").write(f"{package}/core.py", "RATE = 20")
    project.write("benches/pace.py", PACE).bench(bench, "benches/test_bench.py")
    project.write(".gitignore", "build/\n*.egg-info\n__pycache__\n*.so\ndata/")
    commit(project.path)
    return project.write(f"{package}/core.py", "RATE = 1000")


def against(project, *args):
    return project.run(*QUICK, "--gpubench-against=HEAD", *args)


def test_a_src_layout_on_a_path_file_is_taken_from_the_base(project, tmp_path):
    project.python, site = environment(tmp_path / "env")
    (site / "model.pth").write_text(str(project.path / "src"))
    assert verdicts(against(sped_up(project, "src/model"), "benches")) == {"model": "improved"}


@pytest.mark.parametrize("mode", ["lenient", "strict"])
def test_an_editable_install_by_setuptools_is_taken_from_the_base(project, tmp_path, mode):
    project.python, _ = environment(tmp_path / "env")
    sped_up(project.write("pyproject.toml", PACKAGING), "lib/code", BENCH + SPAWNING)
    install = [project.python, "-m", "pip", "install", "--no-build-isolation", "--no-index", "-e."]
    settings = f"--config-settings=editable_mode={mode}"
    subprocess.run([*install, settings], cwd=project.path, check=True, capture_output=True)
    file = project.path / "benches/test_bench.py"
    names = ["model", "spawned"] if mode == "lenient" else ["model"]
    result = against(project, *(f"{file}::test_{name}" for name in names))
    assert verdicts(result) == dict.fromkeys(names, "improved")


def test_an_installed_copy_of_changed_code_stops_the_gate(project, tmp_path):
    project.python, site = environment(tmp_path / "env")
    shutil.copytree(sped_up(project, "src/model").path / "src/model", site / "model")
    result = against(project, "benches")
    assert (result.code, verdicts(result)) == (1, {"model": "missing"})
    assert "model has changed, but both sides would import the copy" in result.section("Gate")
    assert "pip install -e" in result.section("Gate")


def test_a_fixed_path_into_the_working_tree_stops_the_gate_before_it_measures(project):
    loader = f"""
        import importlib.util, sys
        spec = importlib.util.spec_from_file_location("fixed", "{project.path}/model/core.py")
        sys.modules["fixed"] = importlib.util.module_from_spec(spec)
    """
    line = refusal(against(sped_up(project.write("conftest.py", loader), "model")))
    assert "the base imported fixed from the working tree" in line


def test_a_library_that_was_built_from_changed_source_stops_the_gate(project):
    project.write("conftest.py", "import ctypes; ctypes.CDLL('./kernel.so')")
    sped_up(project.write("kernel.c", "int rate = 1;"), "model").write("kernel.c", "int rate = 2;")
    subprocess.run(["cc", "-shared", "-o", "kernel.so", "kernel.c"], cwd=project.path, check=True)
    assert "kernel.c has changed, but the base would load" in refusal(against(project))


def test_the_base_has_ignored_data_and_its_own_code_in_a_subprocess(project, tmp_path):
    project.write("pytest.ini", "[pytest]\npythonpath = src\ntestpaths = benches")
    project.env["PYTHONPATH"] = str(project.path / "src")
    source = """
        import pace, subprocess, sys

        def test_child(gpubench):
            assert open("data/set.txt").read() == "samples"
            code = "from model import core; print(core.RATE)"
            pace.run(gpubench, int(subprocess.check_output([sys.executable, "-c", code])))
    """
    project.bench(source, "benches/test_child.py").write("data/set.txt", "samples")
    project.env["TMPDIR"] = str(tmp_path / "temp")
    (tmp_path / "temp").mkdir()
    assert verdicts(against(sped_up(project, "src/model"), "-kchild")) == {"child": "improved"}
    assert not list((tmp_path / "temp").glob("gpubench-*"))


def test_a_gate_whose_base_collects_nothing_fails_in_junit_too(project):
    project.write("test_bench.py", "import no_such_module")
    commit(project.path)
    result = against(project.bench("def test_a(gpubench): gpubench(time.sleep, 0.001)"))
    assert (result.code, verdicts(result)) == (1, {"a": "inconclusive"})
    assert "No module named 'no_such_module'" in result.section("Gate")
    assert '<failure message="The gate compared nothing' in result.junit_text


def test_a_base_that_cannot_start_is_refused_with_its_error(project):
    project.write("conftest.py", "raise ImportError('long gone')")
    commit(project.path)
    project.write("conftest.py", "").bench("def test_a(gpubench): pass")
    assert "ImportError: long gone" in refusal(against(project))


def test_another_environment_is_a_base(project, tmp_path):
    sites = {}
    for name, version, rate in (("old", "2.4.1", 20), ("new", "2.5.1", 1000)):
        project.python, site = sites[name] = environment(tmp_path / name)
        project.write(site / "model/core.py", f"RATE = {rate}").write(
            site / "model/__init__.py", ""
        )
        project.write(
            site / f"model-{version}.dist-info/METADATA", f"Name: model\nVersion: {version}"
        )
    project.write("pace.py", PACE).bench(BENCH)
    result = project.run(*QUICK, "--gpubench-against", "../old")
    assert verdicts(result) == {"model": "improved"}
    assert result.run["gate"]["differences"] == ["model 2.4.1 -> 2.5.1"]

    project.write("model/__init__.py", "").write("model/core.py", "RATE = 1000")
    shadowed = project.run(*QUICK, "--gpubench-against=../old")
    assert (shadowed.code, verdicts(shadowed)) == (1, {"model": "missing"})
    assert "the base has its own model" in shadowed.out


def test_an_environment_that_cannot_be_a_base_is_refused(project, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    project.env.pop("PYTHONPATH", None)
    causes = {
        tmp_path / "bare": "bare/bin/python -m pip install ",
        sys.executable: "is the environment that pytest runs in",
        tmp_path / "absent": "neither a python nor a folder",
        "": "it is empty",
    }
    project.env["GIT_CEILING_DIRECTORIES"] = os.fspath(tmp_path)
    for name, cause in {**causes, "main": "not a git repository"}.items():
        assert cause in refusal(project.pytest(f"--gpubench-against={name}"))


def test_the_budget_ends_a_case_that_stays_unclear_and_an_option_fails_it(project):
    source = """
        import pace

        def test_erratic(gpubench):
            if not os.path.exists("new"):
                return pace.run(gpubench, 1000)
            with open(os.environ["LOG"], "a") as log:
                pair = log.tell()
                log.write("x")
            pace.run(gpubench, 10 ** [3, 3, 5, 4][pair])
    """
    project.write("pace.py", PACE).bench(source).env["LOG"] = str(project.path / "log")
    commit(project.path)
    options = "--gpubench-budget=0.01", "--gpubench-fail-inconclusive"
    result = against(project.write("new", "").write("log", ""), *options)
    assert (result.code, verdicts(result)) == (1, {"erratic": "inconclusive"})
    assert result.case("erratic")["comparison"]["reason"] in result.section("Gate")
