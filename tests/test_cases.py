"""Which cases a benchmark becomes."""

import pytest

from tests.project import refusal

WEIGHTS = """
    def pytest_collection_finish(session):
        for item in session.items:
            print(f"\\nWEIGHT {item.name} {item.callspec.params['gpubench'].weight:g}")
"""


def weights(project, *args):
    lines = project.write("conftest.py", WEIGHTS).collect(*args).out.splitlines()
    return {line.split()[1]: float(line.split()[2]) for line in lines if line.startswith("WEIGHT")}


def test_cases_are_the_product_of_the_axes(project):
    project.bench("""
        @pytest.mark.gpubench(precision=["FP32", "fp16, bf16"], batch_size=[2, 4], gpus="all")
        def test_a(gpubench): pass
        def test_bare(gpubench): pass
        @pytest.mark.gpubench
        def test_marked_only(): pass
    """)
    assert project.collect("--gpus", "4").ids == [
        *(f"test_a[{p}-bs{b}-4gpu]" for p in ("fp32", "fp16", "bf16") for b in (2, 4)),
        "test_bare[fp32-bs1-1gpu]",
        "test_marked_only[fp32-bs1-1gpu]",
    ]


def test_batch_size_follows_the_size(project):
    project.bench("""
        @pytest.mark.gpubench(batch_size={"full": [64, 128], "tiny": 4})
        def test_a(gpubench): pass
    """)
    assert project.collect().ids == ["test_a[fp32-bs4-1gpu]"]
    assert project.collect("--gpubench-size=full").ids == [
        "test_a[fp32-bs64-1gpu]",
        "test_a[fp32-bs128-1gpu]",
    ]


def test_equal_cases_collapse_and_a_sweep_shares_the_weight(project):
    project.bench("""
        @pytest.mark.gpubench(gpus=[1, "all"], weight=lambda gpus: 6 if gpus == "all" else 1)
        def test_a(gpubench): pass
    """)
    assert weights(project) == {"test_a[fp32-bs1-1gpu]": 7}
    assert weights(project, "--gpus=1,2,4", "--gpubench-batch-size=8,16") == {
        f"test_a[fp32-bs{batch}-{gpus}gpu]": 1.5 if gpus == 1 else 1
        for batch in (8, 16)
        for gpus in (1, 2, 4)
    }


def test_plain_parametrize_gives_an_axis_and_the_id_states_what_runs(project):
    project.bench("""
        @pytest.mark.parametrize("layers", [8])
        @pytest.mark.parametrize(("model", "batch_size"), [("a", 8), ("a", 16), ("b", 16)])
        @pytest.mark.parametrize("precision", ["tf32-fp16"])
        @pytest.mark.gpubench(weight=lambda model, **_: {"a": 1, "b": 5}[model])
        def test_a(gpubench, layers, model): pass
    """)
    assert list(weights(project)) == [
        "test_a[tf32-fp16-bs8-1gpu-a-8]",
        "test_a[tf32-fp16-bs16-1gpu-a-8]",
        "test_a[tf32-fp16-bs16-1gpu-b-8]",
    ]
    assert weights(project, "--gpubench-batch-size=3") == {
        "test_a[tf32-fp16-bs3-1gpu-a-8]": 2,
        "test_a[tf32-fp16-bs3-1gpu-b-8]": 5,
    }


def test_an_axis_is_taken_out_of_an_id_by_its_place_and_a_param_may_have_a_marker(project):
    project.bench("""
        mark = pytest.mark.gpubench(gpus=2)
        rows = [(4, 2, 4), (2, 4, 4), pytest.param(8, 2, 8, marks=mark)]
        @pytest.mark.parametrize("layers,heads,batch_size", rows)
        def test_a(gpubench, layers, heads): pass
    """)
    ids = ["bs4-1gpu-4-2", "bs4-1gpu-2-4", "bs8-2gpu-8-2"]
    assert project.collect().ids == [f"test_a[fp32-{rest}]" for rest in ids]


def test_a_chosen_id_stays_and_a_numbered_one_goes(project):
    project.bench("""
        sizes = [{"full": 8, "tiny": 2}, pytest.param(4, id="big")]
        @pytest.mark.parametrize("batch_size", sizes)
        def test_a(gpubench): pass
    """)
    assert project.collect().ids == ["test_a[fp32-bs2-1gpu]", "test_a[fp32-bs4-1gpu-big]"]


def test_markers_of_module_class_and_function_merge(project):
    project.bench("""
        pytestmark = pytest.mark.gpubench(precision="bf16", batch_size=2)
        @pytest.mark.gpubench(batch_size=3)
        class TestA:
            @pytest.mark.gpubench(gpus=2)
            def test_a(self, gpubench): pass
    """)
    assert project.collect().ids == ["TestA::test_a[bf16-bs3-2gpu]"]


def test_selection_by_precision_and_marker_leaves_ordinary_tests(project):
    project.bench("""
        @pytest.mark.gpubench(precision=["fp32", "fp16", "tf32-fp16", "bf16"])
        def test_a(gpubench): pass
        def test_bare(gpubench): pass
        def test_plain(): pass
    """)
    assert project.collect("--gpubench-precision", "FP16, bf16").ids == [
        "test_a[fp16-bs1-1gpu]",
        "test_a[bf16-bs1-1gpu]",
        "test_plain",
    ]
    assert project.collect("-m", "not gpubench").ids == ["test_plain"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("precision='fp17'", "'fp17' is not a precision"),
        ("batch_size=0", "batch_size: 0 is not"),
        ("batch_size=[]", "the list is empty"),
        ("batch_size={'full': 0, 'tiny': 1}", "batch_size: 0 is not"),
        ("batch_size={'small': 1}", "'full' and 'tiny'"),
        ("gpus='x'", "or 'all'"),
        ("batchsize=2", "'batchsize' is no argument"),
        ("'fp16'", "keyword arguments only"),
        ("weight=-1", "weight: -1"),
        ("weight=lambda size: 1", "asks for 'size'"),
        ("timeout='soon'", "timeout: 'soon'"),
        ("requires=['torch>=2']", "not a module's name"),
    ],
)
def test_a_bad_marker_stops_the_run_with_one_line(project, arguments, cause):
    project.bench(f"""
        def test_first(): pass
        @pytest.mark.gpubench({arguments})
        def test_a(gpubench): pass
    """)
    line = refusal(project.pytest())
    assert "test_bench.py::test_a" in line
    assert cause in line


def test_a_bad_marker_gets_the_same_line_under_xdist(project):
    project.bench("@pytest.mark.gpubench(precision='fp17')\ndef test_a(gpubench): pass")
    assert "'fp17' is not a precision" in refusal(project.pytest("-n2"))


def test_an_axis_given_twice_is_refused(project):
    project.bench("""
        @pytest.mark.parametrize("gpus", [1])
        @pytest.mark.gpubench(gpus=2)
        def test_a(gpubench): pass
    """)
    assert "gpus is given twice" in refusal(project.pytest())


def test_a_marked_unittest_is_refused_rather_than_passed_unmeasured(project):
    project.bench("""
        import unittest
        class Suite(unittest.TestCase):
            @pytest.mark.gpubench
            def test_a(self): pass
    """)
    assert "plain pytest function" in refusal(project.pytest())


def test_an_empty_parametrization_skips_as_in_any_test(project):
    project.bench("@pytest.mark.parametrize('model', [])\ndef test_a(gpubench, model): pass")
    result = project.run()
    assert (result.code, result.case("a")["outcome"]) == (0, "skipped")
