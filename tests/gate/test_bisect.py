"""`--gpubench-bisect`: one real history under the gate on counted work, and scripted ones."""

import json
import re
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from pytest_gpubench.analysis import symptoms, verdict
from pytest_gpubench.analysis.symptoms import GONE, State
from pytest_gpubench.cases.target import Target
from pytest_gpubench.gate.bisect import Search
from pytest_gpubench.gate.commits import Commits
from pytest_gpubench.gate.judge import Judged
from pytest_gpubench.gate.side import Version
from pytest_gpubench.report import comparisons
from pytest_gpubench.results.record import (
    Bisection,
    Commit,
    Comparison,
    Measurement,
    MetricValue,
    key_of,
)
from pytest_gpubench.results.redaction import redacted_case
from tests.gate.projects import git, snapshot
from tests.records import case, replica

BENCHES = """
    import torch, net

    @pytest.mark.gpubench(metrics={"accuracy": "higher"})
    def test_waits(gpubench):
        x = torch.ones(8, device=gpubench.device)
        for _ in gpubench.steps():
            net.step(x)
        gpubench.record(accuracy=1)

    def test_breaks(gpubench):
        assert net.WORKS
        gpubench(torch.ones(8, device=gpubench.device).neg)
"""
REMOVED = "    def test_removed(gpubench): gpubench(torch.ones(8, device=gpubench.device).neg)\n"
NET = "WORKS = True\ndef step(x):\n    y = x + 1\n"
WAITS = NET + "    y.sum().item()\n"
SUBJECT = "Log the <b>loss</b>"


def commit(folder, subject, **files):
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    git(folder, "add", "--all")
    git(folder, "commit", "--allow-empty", f"--message={subject}")
    return git(folder, "rev-parse", "HEAD")


@pytest.fixture(scope="module")
def bisected(new_project):
    project = new_project().bench(BENCHES + REMOVED)
    project.write(".gitignore", "*.json\n*.xml\n*.md\n*.html\n__pycache__")
    folder, scratch = project.path, new_project().path
    git(folder, "init", "--initial-branch=main")
    base = commit(folder, "Base", net=NET)
    commit(folder, "Reword", net=NET + "# A comment\n")
    waits = commit(folder, SUBJECT, net=WAITS)
    unfinished = commit(folder, "Unfinished", net="def (")
    breaks = commit(folder, "Finish", net=f"\n\n{WAITS}WORKS = False\n")
    project.bench(BENCHES)
    project.env |= {"GITHUB_ACTIONS": "true", "TMPDIR": str(scratch)}
    before = snapshot(folder)
    result = project.run(
        "--gpubench-dry-run",
        f"--gpubench-against={base}",
        "-ogpubench_bisect=true",
        "--gpubench-markdown=comment.md",
        "--gpubench-html=run.html",
        # pytest-benchmark runs git describe, which refreshes the index.
        "-pno:benchmark",
        "-n1",
    )
    result.project, result.before, result.scratch = project, before, scratch
    result.hashes = SimpleNamespace(waits=waits, unfinished=unfinished, breaks=breaks)
    return result


def suspects(result, name):
    return [each["hash"] for each in result.case(name)["comparison"]["bisection"]["suspects"]]


def test_every_report_names_the_commit(bisected):
    short = bisected.hashes.waits[:12]
    line = f'First regressed at {short} "{SUBJECT}" (2 comparisons)'
    assert suspects(bisected, "waits") == [bisected.hashes.waits]
    assert line in bisected.section("Gate")
    assert line in bisected.junit("waits").find("failure").get("message")
    assert f"`{line}`" in bisected.project.read("comment.md")
    assert re.search(rf"^::error .*{re.escape(line)}", bisected.out, re.M)
    assert re.search(f"{short} .*Log the &lt;b&gt;loss", bisected.project.read("run.html"))


def test_the_commit_s_own_lines_are_shown_but_only_today_s_are_annotated(bisected):
    assert f"At {bisected.hashes.waits[:12]}: net.py:4 " in bisected.section("Gate")
    assert re.findall(r"^::error .*file=net.py,line=(\d+)", bisected.out, re.M) == ["6"]


def test_a_failure_behind_a_commit_that_cannot_run_gets_a_range(bisected):
    assert suspects(bisected, "breaks") == [bisected.hashes.unfinished, bisected.hashes.breaks]
    failure = bisected.junit("breaks").find("failure")
    for text in (failure.get("message"), failure.text):
        assert re.search(r"one of 2 commits .*\"Finish\".*\"Unfinished\".*SyntaxError", text)


def test_a_case_that_the_working_tree_removed_is_blamed_on_that(bisected):
    assert suspects(bisected, "removed") == [""]
    assert "First regressed in the uncommitted changes" in bisected.section("Gate")


def test_the_gate_on_counted_work_says_that_it_left_a_metric_out(bisected):
    assert "accuracy was not judged: a dry run has no values" in bisected.section("Gate")
    assert "gpubench.metric.accuracy" not in bisected.properties("waits")


def test_the_repository_is_untouched_and_the_copies_are_gone(bisected):
    after = snapshot(bisected.project.path)
    assert {path: after[path] for path in bisected.before} == bisected.before
    assert not [path for path in after.keys() - bisected.before.keys() if ".git" in path.parts]
    assert not list(bisected.scratch.glob("gpubench-base-*"))


class Repository:
    """A real repository whose case is scripted: its latency is the product of the .py files."""

    def __init__(self, folder):
        self.folder = folder
        self.subject = case(replica(100))
        self.target = Target(spec=self.subject, file="")

    def commit(self, subject, **factors):
        return commit(self.folder, subject, **{k: json.dumps(v) for k, v in factors.items()})

    def git(self, *args):
        return git(self.folder, *args)

    def merge(self, branch):
        self.git("merge", "--no-ff", "--message=Merge", branch)

    def measured(self, commit):
        if commit:
            names = self.git("ls-tree", "--name-only", commit).split()
            texts = [self.git("show", f"{commit}:{name}") for name in names]
        else:
            texts = [file.read_text() for file in self.folder.glob("*.py")]
        latencies = [1.0] * 6
        for factor in map(json.loads, texts):
            # A list is a latency that differs between processes.
            factors = factor * 3 if isinstance(factor, list) else [factor] * 6
            latencies = [latency * each for latency, each in zip(latencies, factors, strict=True)]
        values = (MetricValue(name="ms", better="lower", value=each) for each in latencies)
        return [Measurement(perf=1, metrics=(value,)) for value in values]

    def bisect(self, ref):
        base, rules = self.git("rev-parse", ref), verdict.Rules(5, 5, 1)
        commits = Commits(None, None, SimpleNamespace(commit=base, tree=self.folder), None)
        commits.side = lambda commit: SimpleNamespace(
            targets={key_of(self.subject.id)}, version_of=lambda target: Version(target, commit)
        )
        executor = SimpleNamespace(lease=nullcontext, own_origin=str)

        def compare(old, new, rules):
            return verdict.of_pairs(self.measured(old), self.measured(new), rules)

        def method(executor, lease, old, new, rules):
            # Otherwise the sides take turns, in which no metric is measured.
            assert new.target.spec.metrics == {"ms": "lower"}
            return Judged(None, compare(old.origin, new.origin, rules))

        result = replace(self.subject, comparison=compare(base, "", rules))
        assert result.comparison.verdict == "regressed"
        found = Search(executor, commits, method, rules, self.target, result).run()
        return [each.subject for each in found.suspects], found


@pytest.fixture
def repository(tmp_path):
    git(tmp_path, "init", "--initial-branch=main")
    repository = Repository(tmp_path)
    repository.commit("Fork", a=1)
    repository.git("branch", "topic")
    return repository


def test_a_pull_request_is_not_blamed_for_what_the_base_has_gained_since_it_forked(repository):
    fork = repository.git("rev-parse", "HEAD")
    repository.commit("Faster", a=0.5)
    repository.git("switch", "topic")
    for subject, factor in (("One", 1), ("Two", 1), ("Slow", 2), ("Four", 2)):
        repository.commit(subject, b=factor)
    assert repository.bisect("main")[0] == ["Slow"]
    repository.git("switch", "main")
    repository.merge("topic")
    subjects, found = repository.bisect("HEAD^1")
    assert (subjects, found.fork_point) == (["Slow"], fork)
    said = comparisons.first_commit(Comparison(verdict="regressed", bisection=found))
    assert f"against the fork point {fork[:12]}: ms 1.00 -> 2.00" in said[1]


def test_a_merge_of_two_good_parents_is_itself_the_culprit(repository):
    repository.commit("Left", a=1.04)
    repository.git("switch", "topic")
    repository.commit("Right", b=1.04)
    repository.merge("main")
    repository.commit("Later")
    assert repository.bisect("main^")[0] == ["Merge"]


def test_a_branch_that_only_lacks_the_base_s_gain_has_no_culprit(repository):
    repository.commit("Faster", a=0.5)
    repository.git("switch", "topic")
    assert "the base is ahead of HEAD" in repository.bisect("main")[1].reason
    repository.commit("Harmless")
    subjects, found = repository.bisect("main")
    assert subjects == []
    assert "where this branch forked. So the base has changed since" in found.reason


def test_an_inconclusive_commit_is_neither_cleared_nor_blamed(repository):
    for subject, factor in (("One", 1), ("Noisy", [0.5, 3]), ("Slow", 2), ("Four", 2)):
        repository.commit(subject, a=factor)
    subjects, found = repository.bisect("topic")
    assert (subjects, found.reason) == (["Noisy", "Slow"], "the comparison is inconclusive")


def test_noise_that_is_small_beside_the_regression_does_not_hide_the_commit(repository):
    for subject, factor in (("One", [0.9, 1.1]), ("Two", [0.9, 1.1]), ("Slow", 9), ("Four", 9)):
        repository.commit(subject, a=factor)
    assert repository.bisect("topic")[0] == ["Slow"]


def test_a_small_regression_before_a_large_one_is_the_first(repository):
    for subject, factor in (("One", 1), ("Slower", 1.2), ("Three", 1.2), ("Slowest", 9)):
        repository.commit(subject, a=factor)
    subjects, found = repository.bisect("topic")
    assert (subjects, found.comparisons) == (["Slower"], 3)


def test_an_untracked_file_is_an_uncommitted_change(repository):
    (repository.folder / "b.py").write_text("2")
    found = repository.bisect("main")[1]
    assert (found.suspects, found.comparisons) == ((Commit(hash="", subject=""),), 0)


def test_a_shallow_clone_says_how_to_get_the_commits(repository, tmp_path_factory):
    repository.commit("Slow", a=2)
    repository.commit("Innocent")
    clone = tmp_path_factory.mktemp("clone")
    git(clone, "clone", "--depth=1", "--no-single-branch", repository.folder.as_uri(), ".")
    subjects, found = Repository(clone).bisect("origin/topic")
    assert subjects == []
    assert "git fetch --unshallow" in found.reason


def test_a_commit_that_regressed_in_another_figure_is_not_blamed():
    def compared(perf, peak):
        base, new = (
            Measurement(perf=1, peak_memory_mib=100),
            Measurement(perf=perf, peak_memory_mib=peak),
        )
        return verdict.of_pairs([base] * 6, [new] * 6, verdict.Rules(5, 5, 1))

    slower, fatter = compared(0.5, 100), compared(1, 200)
    assert symptoms.of_figures(slower, fatter) == "good"
    assert symptoms.of_figures(slower, compared(0.5, 200)) == "bad"
    assert symptoms.of_figures(slower, replace(slower, verdict="inconclusive")) == "unknown"


def test_only_the_same_failure_is_blamed():
    passes, oom, other = State("ok", "items"), State("oom", "OOM"), State("error", "KeyError")
    found = [symptoms.of_states(oom, passes, after) for after in (passes, oom, other, GONE)]
    assert found == ["good", "bad", "unknown", "unknown"]
    assert symptoms.of_states(GONE, GONE, GONE) == "good"


def test_a_secret_in_a_subject_is_blanked(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "s3cr3t-s3cr3t")
    found = Bisection(suspects=(Commit(hash="abc", subject="Use s3cr3t-s3cr3t"),))
    subject = case(comparison=Comparison(verdict="regressed", bisection=found))
    assert redacted_case(subject).comparison.bisection.suspects[0].subject == "Use ***"
