"""One change with every kind of case in it, under each gate, serially and under xdist."""

import json
import re

import pytest

from tests.gate.projects import PACE, QUICK, commit, git, snapshot, verdicts

BENCHES = """
    import pace
    from version import NEW

    def test_same(gpubench):
        with open(os.environ["LOG"], "a") as log:
            print(int(NEW), os.getpid(), file=log)
        pace.run(gpubench, 1000)

    @pytest.mark.gpubench(metrics={"accuracy": "higher"} if NEW else {})
    def test_slower(gpubench):
        pace.run(gpubench, 20 if NEW else 1000)
        gpubench.record(accuracy=0.9 if NEW else 0.1)

    @pytest.mark.xfail(reason="a mark does not excuse it")
    def test_slower_xfail(gpubench):
        pace.run(gpubench, 20 if NEW else 1000)

    @pytest.mark.gpubench(tolerance=10**6)
    def test_allowed(gpubench):
        pace.run(gpubench, 20 if NEW else 1000)

    @pytest.mark.gpubench(metrics={} if NEW else {"errors": "lower"})
    def test_faster(gpubench):
        pace.run(gpubench, 50_000 if NEW else 1000)
        gpubench.record(errors=0)

    @pytest.mark.gpubench(memory_tolerance=2.5)
    def test_fatter(gpubench):
        held = b"x" * ((300 if NEW else 100) << 20)
        pace.run(gpubench, 1000)

    @pytest.mark.gpubench(metrics={"accuracy": "higher"})
    def test_not_a_number(gpubench):
        pace.run(gpubench, 1000)
        gpubench.record(accuracy=float("nan"))

    def test_breaks(gpubench):
        assert not NEW
        pace.run(gpubench, 1000)

    @pytest.mark.xfail(NEW, reason="known")
    def test_breaks_xfail(gpubench):
        test_breaks(gpubench)

    def test_mended(gpubench):
        assert NEW
        pace.run(gpubench, 1000)

    @pytest.mark.skipif(NEW, reason="turned off")
    def test_marked(gpubench):
        pace.run(gpubench, 1000)

    def test_skips(gpubench):
        if NEW:
            pytest.skip("not today")
        pace.run(gpubench, 1000)

    @pytest.mark.skip(reason="never")
    def test_never(gpubench): pass

    @pytest.mark.gpubench(unit="tokens" if NEW else "images")
    def test_recounted(gpubench):
        pace.run(gpubench, 1000)

    def test_added(gpubench):
        pace.run(gpubench, 1000)

    test_removed = test_unwanted = test_added
    if NEW:
        del test_removed, test_unwanted
    else:
        del test_added, test_not_a_number

    def test_plain(): pass
"""
EXPECTED = {
    "same": "unchanged",
    "slower": "regressed",
    "slower_xfail": "regressed",
    "allowed": "unchanged",
    "faster": "improved",
    "fatter": "regressed",
    "breaks": "regressed",
    "breaks_xfail": "regressed",
    "mended": "inconclusive",
    "marked": "missing",
    "skips": "missing",
    "never": None,
    "not_a_number": None,
    "recounted": "missing",
    "added": "new",
    "removed": "missing",
}


@pytest.fixture(
    scope="module",
    params=[("against", "-n0"), ("against", "-n2"), ("compare", "-n0"), ("compare", "-n2")],
    ids="".join,
)
def gated(request, new_project):
    mode, workers = request.param
    project = new_project().write("pace.py", PACE).write("version.py", "NEW = False")
    project.bench(BENCHES).write(".gitignore", "*.json\n*.xml\n*.md\n__pycache__")
    log = project.path.with_name(f"{project.path.name}.log")
    project.env |= {"LOG": str(log), "GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": "job.md"}
    commit(project.path)
    if mode == "compare":
        project.pytest(*QUICK, "--gpubench-json=base.json")
        log.unlink()
    project.write("version.py", "NEW = True").write("job.md", "Earlier step\n")
    git(project.path, "add", "version.py")
    project.write("untracked.txt", "mine")
    before = snapshot(project.path)
    result = project.run(
        *QUICK,
        workers,
        "--gpubench-against=main" if mode == "against" else "--gpubench-compare=base.json",
        # A stored baseline's interval also covers the machine's own changes of speed.
        *["--gpubench-tolerance=400"] * (mode == "compare"),
        "--gpubench-max-failure-rate=100",
        "--gpubench-markdown=comment.md",
        # pytest-benchmark runs git describe, which refreshes the index.
        "-pno:benchmark",
        "-k",
        "not unwanted",
    )
    result.project, result.mode, result.before, result.log = project, mode, before, log.read_text()
    return result


def test_each_case_gets_its_verdict(gated):
    found, expected = verdicts(gated), dict(EXPECTED)
    if gated.mode == "compare":
        # One stored process on a busy machine may prove too little.
        expected |= {"same": "inconclusive"} if found["same"] == "inconclusive" else {}
        expected["mended"] = "new"
    assert found == expected


def test_the_exit_code_and_junit_agree_with_the_verdicts(gated):
    assert gated.code == 1
    for name, verdict in verdicts(gated).items():
        assert gated.properties(name).get("gpubench.verdict") == verdict
        failed = gated.junit(name).find("failure") is not None
        assert failed == (verdict in ("regressed", "missing") or name == "not_a_number"), name
    assert "<error" not in gated.junit_text


def test_a_regression_is_one_line_with_its_figures(gated):
    text = gated.junit("slower").find("failure").text.partition("\n")[0]
    assert re.fullmatch(r"slower\S+ regressed: time for each item \+\d{4}% \(.* to .*\), .*%", text)
    assert "peak memory" in gated.junit("fatter").find("failure").text
    assert "turned off" in gated.junit("marked").find("failure").text


def test_only_a_regression_against_running_code_is_explained(gated):
    explained = {
        name: gated.case(name)["comparison"]["causes"]
        for name, verdict in verdicts(gated).items()
        if verdict and gated.case(name)["comparison"]["causes"]
    }
    if gated.mode == "compare":
        assert not explained
        return
    assert explained.keys() == {"slower", "slower_xfail", "fatter"}
    cause = explained["slower"][0]
    assert "time.sleep" in gated.project.read(cause["file"]).splitlines()[cause["line"] - 1]
    assert cause["text"] in gated.junit("slower").find("failure").text
    assert re.match(r"The setup holds [12]\d\d MiB more", explained["fatter"][0]["text"])


def test_the_figures_are_those_of_the_change(gated):
    time = gated.case("slower")["comparison"]["time"]
    assert time["low"] < time["value"] < time["high"]
    assert time["value"] == pytest.approx(49, rel=0.3)
    assert gated.case("fatter")["comparison"]["memory"]["value"] == pytest.approx(200, abs=20)


def test_a_metric_is_judged_against_a_base_that_did_not_declare_it(gated):
    (metric,) = gated.case("slower")["comparison"]["metrics"]
    assert (metric["base"], metric["new"]) == pytest.approx((0.1, 0.9))
    properties = gated.properties("slower")
    assert properties["gpubench.metric.accuracy"] == "0.9"
    assert properties["gpubench.metric.accuracy.verdict"] == "improved"


def test_a_metric_that_only_the_base_declares_is_judged_but_not_passed_on(gated):
    faster = gated.case("faster")
    assert [metric["verdict"] for metric in faster["comparison"]["metrics"]] == ["unchanged"]
    assert "lower" not in json.dumps([faster["metrics"], faster["repeats"]])


def test_a_declared_metric_that_is_not_a_number_fails_even_a_new_case(gated):
    assert "metric 'accuracy', but its value is NaN" in gated.failure("not_a_number")["message"]


def test_no_case_fails_on_fewer_than_six_processes(gated):
    assert len(gated.case("slower")["repeats"]) >= 6


def test_the_summary_is_worst_first_and_has_the_relative_score(gated):
    shown = re.findall(r"^\S+ +\| (\w+)", gated.section("Gate"), re.M)[1:]
    order = ["regressed", "missing", "inconclusive", "improved", "unchanged", "new"]
    assert len(shown) == len(EXPECTED) - 2
    assert shown == sorted(shown, key=order.index)
    assert re.search(r"Relative score: 0\.\d+ of the baseline's speed, over 6 ", gated.out)


def test_github_gets_the_summary_and_annotations(gated):
    comment = gated.project.read("comment.md")
    assert comment.startswith("### gpubench: FAIL")
    assert gated.project.read("job.md") == f"Earlier step\n\n{comment}"
    errors = re.findall(r"^::error (?!.*file=pace.py).*", gated.out, re.M)
    assert len(errors) == 10
    assert all(re.search(r",file=test_bench.py,line=\d+::", line) for line in errors)


def test_each_measurement_has_fresh_processes(gated):
    sides, pids = zip(*map(str.split, gated.log.splitlines()), strict=True)
    assert len(set(pids)) == len(pids)
    if gated.mode == "against":
        pairs = gated.case("same")["comparison"]["new_count"]
        assert sides.count("0") == sides.count("1") == pairs + 1 > 3
    else:
        assert set(sides) == {"1"}


def test_the_checkout_is_left_as_it_was(gated):
    after = snapshot(gated.project.path)
    ours = re.compile(r"\.gpubench|_cache|__pycache__|\.(json|xml|md)$")
    changed = {
        path for path in {*after, *gated.before} if after.get(path) != gated.before.get(path)
    }
    assert [p for p in changed if not ours.search(str(p.relative_to(gated.project.path)))] == []
    assert not gated.project.processes()


def test_the_stored_run_has_the_verdicts(gated):
    stored = max((gated.project.path / ".gpubench/runs").glob("*.json"))
    assert json.loads(stored.read_text()) == gated.run
