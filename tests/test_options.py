"""Options, and living beside other projects."""

import sys

import pytest

from tests.project import refusal

ALL = "@pytest.mark.gpubench(gpus='all')\ndef test_a(gpubench): pass\n"
OWN_FLAG = "def pytest_addoption(parser): parser.addoption('--gpus', default='none')"
READS_FLAG = "def test_flag(pytestconfig): print('GOT', pytestconfig.getoption('gpus'))"


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--gpus", "x"], "--gpus: 'x' is not a whole number"),
        (["--gpus=0"], "--gpus: '0' is not"),
        (["--gpubench-precision=fp17"], "'fp17' is not a precision"),
        (["--gpubench-batch-size=0"], "--gpubench-batch-size: '0'"),
        (["--gpubench-size=huge"], "full or tiny"),
        (["--gpubench-device=tpu"], "'tpu' is not one of auto"),
        (["--gpubench-device=cuda"], "--gpubench-device cpu"),
        (["--gpubench-timeout=nan"], "seconds above 0"),
        (["--gpubench-max-failure-rate=101"], "from 0 to 100"),
        (["--gpubench-weights=absent.toml"], "absent.toml: No such file"),
        (["--gpubench-json=test_bench.py/run.json"], "is not a folder"),
        (["--gpubench-json=/proc/run.json"], "cannot write /proc/run.json"),
        (["--gpubench-json=."], "it is a folder"),
        (["--gpubench-profile=test_bench.py"], "is not a folder"),
        (["--gpubench-compile=benches/"], "'benches/' is not a back end"),
        (["--gpubench-peak-tflops=fast"], "--gpubench-peak-tflops: 'fast'"),
        (["--gpubench-memory-limit=24"], "'24' has no unit; write 24GiB"),
        (["--junitxml=/proc/out.xml"], "--junitxml: cannot write"),
        (["--gpubench-bisect"], "it needs --gpubench-against with a git ref"),
        (["--gpubench-bisect", f"--gpubench-against={sys.executable}"], "is an environment, but"),
        (["-o", "gpubench_steps=many"], "gpubench_steps: 'many'"),
    ],
)
def test_a_bad_option_stops_the_run_with_one_line(project, args, cause):
    assert cause in refusal(project.bench(ALL).pytest(*args))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", "[pytest]\ngpubench_gpus = 2, 3"),
        ("pytest.ini", "[pytest]\naddopts = --gpus 2,3"),
        ("pyproject.toml", "[tool.pytest.ini_options]\ngpubench_gpus = [2, 3]"),
        ("pyproject.toml", "[tool.pytest]\ngpubench_gpus = [2, 3]\ngpubench_timeout = 60"),
    ],
)
def test_settings_come_from_the_ini_file_unless_the_command_line_has_them(project, name, text):
    project.bench(ALL).write(name, text)
    assert project.collect().ids == ["test_a[fp32-bs1-2gpu]", "test_a[fp32-bs1-3gpu]"]
    assert project.collect("--gpus", "4").ids == ["test_a[fp32-bs1-4gpu]"]


@pytest.mark.parametrize("place", ["conftest.py", "checks/conftest.py"])
def test_gpus_yields_to_a_project_that_defines_it(project, place):
    project.write("pytest.ini", "[pytest]\ntestpaths = checks").write(place, OWN_FLAG)
    project.bench(ALL + READS_FLAG, "checks/test_it.py")
    assert "GOT 3" in project.pytest("--gpus", "3", "-sk", "flag").out
    assert "test_a[fp32-bs1-2gpu]" in project.collect("--gpus=3", "--gpubench-gpus=2").ids


def test_a_nested_conftest_may_define_gpus_but_never_loses_its_value_silently(project):
    project.write("a/b/conftest.py", OWN_FLAG).write("a/b/test_it.py", READS_FLAG)
    assert "GOT none" in project.pytest("-s").out
    assert "GOT 3" in project.pytest("-s", "a/b", "--gpus", "3").out
    assert "also defined by a conftest.py" in refusal(project.pytest("--gpus", "3"))


def test_other_suites_see_no_import_no_output_and_no_file(project):
    project.bench("""
        import sys
        @pytest.fixture(params=[8])
        def batch_size(request): return request.param
        @pytest.mark.parametrize("precision", ["fp17"])
        def test_own(batch_size, precision):
            assert (batch_size, precision) == (8, "fp17")
            assert not {"torch", "pynvml", "msgspec", "pytest_gpubench.cases"} & set(sys.modules)
    """)
    project.env["PYTHONDONTWRITEBYTECODE"] = "1"
    result = project.pytest("-v", "-p", "no:cacheprovider", "-p", "no:benchmark", "--no-header")
    assert result.code == 0
    assert "test_own[8-fp17] PASSED" in result.out
    assert "gpubench" not in result.out
    assert [path.name for path in project.path.iterdir()] == ["test_bench.py"]
