"""From two profiles to the sentences that explain a timed regression."""

import pytest

from pytest_gpubench.analysis import profile_causes
from pytest_gpubench.analysis.profile_causes import Slowdown
from pytest_gpubench.analysis.profiles import LineCost, Profile
from pytest_gpubench.base.errors import UserError
from pytest_gpubench.gate import explain
from pytest_gpubench.launch.supervise.conclusion import Conclusion
from pytest_gpubench.results.record import Change, Comparison, SourceLine
from tests.launch.scripted import spec

MIB = 1 << 20


def line(text, number, host_ms=0.0, activity="running", **fields):
    source = SourceLine(file="net.py", line=number, function=text, digest=text)
    return LineCost(source=source, host_s={activity: host_ms / 1000}, **fields)


def explained(base, new, base_ms=10, new_ms=20, items_ratio=1.0, **fields):
    slowdown = Slowdown(base_ms / 1000, new_ms / 1000, items_ratio)
    found = profile_causes.of_time(Profile(lines=base), Profile(lines=new, **fields), slowdown)
    return [cause.text for cause in found]


def test_lines_are_found_again_and_ordered_by_what_they_add():
    base = [line("a", 1, 5), line("b", 2, 5, operators_s={"linear": 0.004})]
    grown = line("b", 12, 8, operators_s={"linear": 0.007}, has_backward=True)
    assert explained(base, [line("a", 11, 5), grown, line("c", 13, 7)]) == [
        "net.py:13 takes 7 ms in each step, was next to none: about 70% of the slowdown.",
        "net.py:12 takes 8 ms in each step (linear, with the backward pass), was 5 ms: "
        "about 30% of the slowdown.",
    ]


def test_a_machine_that_was_busy_during_one_profile_blames_no_other_line():
    found = explained([line("a", 1, 5), line("b", 2, 5)], [line("a", 1, 15), line("b", 2, 45)])
    assert found == ["net.py:2 takes 15 ms in each step, was 5 ms: all of the slowdown."]


def test_growth_within_the_samples_error_names_no_line():
    base = [line("a", 1, 5, host_variance=4e-6), line("b", 2, 5, host_variance=4e-6)]
    (text,) = explained(base, [line("a", 1, 6), line("b", 2, 5)], new_ms=11)
    assert text.startswith("A profile of both sides found no line")


@pytest.mark.parametrize(
    ("activity", "words"),
    [("loading", "waits 10 ms for the loader"), ("compiling", "recompiles for 10 ms")],
)
def test_a_wait_for_the_loader_or_the_compiler_is_called_so(activity, words):
    (text,) = explained([line("a", 1, 10)], [line("a", 1, 10), line("b", 2, 10, activity)])
    assert text.startswith(f"net.py:2 {words} in each step")


def test_the_limit_on_recompiles_comes_first():
    found = explained([line("a", 1, 10)], [line("a", 1, 20)], gave_up_compiling=True)
    assert "limit on recompiles" in found[0]


def test_on_a_gpu_slower_kernels_are_named_and_not_the_line_that_waits_for_them():
    base = [line("mm", 1, 1, device_s=0.01, operators_s={"mm": 0.01}), line("item", 2, 9)]
    new = [line("mm", 1, 1, device_s=0.02, operators_s={"mm": 0.02}), line("item", 2, 19)]
    assert explained(base, new, on_cpu=False) == [
        "net.py:1 takes 20 ms on the GPU in each step (mm), was 10 ms: all of the slowdown."
    ]


def test_on_a_gpu_with_the_same_kernels_the_host_is_named():
    base = [line("mm", 1, 1, device_s=0.01)]
    assert explained(base, [*base, line("item", 2, 12)], on_cpu=False) == [
        "net.py:2 holds up the host for 12 ms in each step, was next to none."
    ]


def test_a_step_with_other_items_is_compared_for_as_many():
    base, new = [line("mm", 1, device_s=0.005)], [line("mm", 1, device_s=0.02)]
    (text,) = explained(base, new, items_ratio=2, on_cpu=False)
    assert "was 10 ms for as many items: all of" in text


def test_more_memory_names_the_setup_and_the_lines_that_make_more():
    base = Profile(lines=[line("a", 1, made_bytes=MIB), line("b", 2)], setup_bytes=10 * MIB)
    lines = [line("a", 1, made_bytes=61 * MIB), line("b", 2, made_bytes=MIB)]
    found = profile_causes.of_memory(base, Profile(lines=lines, setup_bytes=50 * MIB), 100 * MIB)
    assert [(cause.text, cause.line) for cause in found] == [
        ("net.py:1 makes 61 MiB of tensors in each step, was 1 MiB.", 1),
        ("The setup holds 40 MiB more before the first step.", None),
    ]


def crashes(mode):
    return Conclusion(spec().result("crashed"), "a crashed\nAdvice.")


def does_not_start(mode):
    raise UserError("cannot start ranks")


@pytest.mark.parametrize(
    ("run", "why"), [(crashes, "a crashed"), (does_not_start, "cannot start ranks")]
)
def test_a_profile_that_fails_is_only_mentioned(run, why):
    time = Change(verdict="regressed", value=1, low=0.5, high=2, tolerance=0.05)
    (cause,) = explain.causes_of(Comparison(verdict="regressed", time=time), run, run)
    assert cause.text == f"The cause is unknown, since profiling failed: {why}."
