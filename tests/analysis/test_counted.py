"""The rules of the gate on counted work, and how it names lines."""

import random
from collections import Counter

import pytest
from msgspec.structs import asdict

from pytest_gpubench.analysis import counted
from pytest_gpubench.analysis.line_pairs import earlier_lines
from pytest_gpubench.analysis.verdict import Rules
from pytest_gpubench.results.record import Counts, LineWork, SourceLine, Work

RULES, GIB = Rules(5.0, 5.0, 1), 1 << 30


def source(number, text=None, file="net.py", function="forward"):
    return SourceLine(file=file, line=number, function=function, digest=text or str(number))


def line(number, text=None, operators=None, reasons=None, **counts):
    found = {"operators": operators or {}, "reasons": reasons or {}}
    return LineWork(source=source(number, text), counts=Counts(**counts), **found)


def work(*lines, items=1):
    numbers, flop = Counter(), Counter()
    for each in lines:
        fields = asdict(each.counts)
        flop.update(fields.pop("flop"))
        numbers.update(fields)
    return Work(steps=1, items=items, total=Counts(flop=dict(flop), **numbers), lines=lines)


def step(items=1, **changes):
    usual = {"flop": {"fp32": 1e12}, "bytes_read": 10 * GIB, "launches": 100, "peak_bytes": GIB}
    return work(line(1, **usual | changes), items=items)


AUTOCAST = {"flop": {"bf16": 1e12}, "launches": 160, "casts": 60, "bytes_read": 11 * GIB}


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ({}, {}, "unchanged"),
        ({}, {"launches": 105}, "unchanged"),
        ({}, {"launches": 106}, "regressed"),
        ({}, {"launches": 94}, "improved"),
        ({}, {"bytes_written": GIB}, "regressed"),
        ({}, {"flop": {"fp32": 1.06e12}}, "regressed"),
        ({}, {"peak_bytes": 1.06 * GIB}, "regressed"),
        ({"peak_bytes": 1}, {"peak_bytes": 8 << 20}, "unchanged"),
        ({"waits": 100}, {"waits": 101}, "regressed"),
        ({}, {"blocking_copies": 0.25}, "regressed"),
        ({"waits": 9}, {"blocking_copies": 1}, "improved"),
        ({"collectives": 100}, {"collectives": 101}, "regressed"),
        ({}, {"copies": 1, "copied_bytes": 64}, "unchanged"),
        ({}, {"copies": 1, "copied_bytes": GIB}, "regressed"),
        ({}, {"bytes_written": 0.11 * GIB, "cloned_bytes": 0.11 * GIB}, "regressed"),
        ({}, {"bytes_written": 0.09 * GIB, "cloned_bytes": 0.09 * GIB}, "unchanged"),
        ({}, {"kept_graphs": 1}, "regressed"),
        ({}, {"kept_bytes": 512}, "unchanged"),
        ({}, {"kept_bytes": 1 << 20}, "regressed"),
        ({}, {"flop": {"fp32": 0.9e12, "cpu": 0.1e12}}, "regressed"),
        # Trades.
        ({}, AUTOCAST, "improved"),
        (AUTOCAST, {}, "regressed"),
        ({}, {**AUTOCAST, "waits": 1}, "regressed"),
        ({}, {**AUTOCAST, "peak_bytes": 1.5 * GIB}, "improved"),
        ({}, {**AUTOCAST, "peak_bytes": 2 * GIB}, "regressed"),
        ({}, {"launches": 9000, "bytes_read": 5 * GIB}, "regressed"),
        ({}, {"launches": 110, "bytes_read": 9 * GIB}, "unchanged"),
        # Compiled code.
        ({"compiled_launches": 90}, {"compiled_launches": 90, "graph_breaks": 1}, "regressed"),
        ({"compiled_launches": 90}, {"compiled_launches": 90, "recompilations": 1}, "regressed"),
        ({"compiled_launches": 99}, {"compiled_launches": 98}, "unchanged"),
        ({"compiled_launches": 90}, {}, "regressed"),
        ({}, {"compiled_launches": 90, "graph_breaks": 2}, "improved"),
        # Steps of another size.
        ({"waits": 1}, {"items": 2, "flop": {"fp32": 2e12}, "launches": 200, "waits": 2,
                        "bytes_read": 20 * GIB}, "unchanged"),
        ({"items": 2}, {}, "regressed"),
        ({"items": None}, {"items": 2, "launches": 200}, "regressed"),
        # Steps with no work on the device.
        ({}, {"launches": 0}, "missing"),
        ({"launches": 0}, {"launches": 0}, "uncounted"),
        ({"launches": 0}, {}, "new"),
    ],
)  # fmt: skip
def test_the_verdict(before, after, verdict):
    comparison = counted.compare(step(**before), step(**after), RULES)
    assert comparison.verdict == verdict
    assert bool(comparison.causes) == (verdict == "regressed")


def test_the_tolerances_are_the_rules_own_and_never_excuse_a_wait():
    lax = Rules(50, 50, 1)
    assert counted.compare(step(), step(launches=140, peak_bytes=1.4 * GIB), lax).causes == ()
    assert counted.compare(step(waits=9), step(waits=10), lax).verdict == "regressed"
    assert counted.compare(step(), step(launches=101), Rules(0, 0, 1)).verdict == "regressed"


def test_more_of_anything_never_improves_and_the_same_work_never_changes():
    generator = random.Random(0)
    names = ("bytes_read", "launches", "waits", "copied_bytes", "collective_bytes", "peak_bytes")
    for _ in range(300):
        before = {name: 10 ** generator.uniform(0, 10) for name in names}
        after = {name: n * generator.choice([1, 1, 1.01, 2]) for name, n in before.items()}
        assert counted.compare(step(**before), step(**before), RULES).verdict == "unchanged"
        verdict = counted.compare(step(**before), step(**after), RULES).verdict
        assert verdict in ("unchanged", "regressed")
        assert verdict == "regressed" or after["waits"] == before["waits"]


def causes(before, after):
    return [cause.text for cause in counted.compare(work(*before), work(*after), RULES).causes]


def test_an_old_wait_that_has_moved_is_not_blamed_for_a_new_one():
    waits = {"launches": 1, "waits": 1, "reasons": {"waits": ".item()"}}
    after = [line(10, "new", **waits), line(41, "old", **waits)]
    assert causes(
        [line(10, "old", **waits), line(5, launches=99)], [*after, line(5, launches=99)]
    ) == ["net.py:10 now waits for the device in every step (.item())"]


def test_a_changed_type_is_named_with_its_share():
    def products(kind):
        return [
            line(n, launches=1, flop={kind: flop}) for n, flop in ((7, 9e9), (88, 61e9), (9, 30e9))
        ]

    assert causes(products("bf16"), products("fp32")) == [
        "net.py:88 multiplies in fp32, was bf16: 61% of the step's FLOP",
        "net.py:9 multiplies in fp32, was bf16: 30% of the step's FLOP",
    ]


def test_an_edited_line_is_blamed_for_its_growth_and_not_for_its_size():
    def edited(text, launches):
        return line(3, text, {"mm": launches}, launches=launches)

    loop = line(4, "loop", {"mul": 64}, launches=64)
    assert causes([edited("a", 500)], [edited("b", 501), loop]) == [
        "net.py:4 launches 64 kernels in every step, was 0 (mul)"
    ]


def test_lines_are_found_again_however_they_are_moved_or_renamed():
    generator = random.Random(0)
    for _ in range(100):
        base = {source(n): {f"op{n}": 1, "mm": generator.randint(1, 3)} for n in range(1, 12)}
        new, expected = {}, {}
        for old, number in zip(base, generator.sample(range(100, 200), len(base)), strict=True):
            text = generator.choice([old.digest, f"renamed {number}"])
            moved = source(number, text, *generator.choice([(), ("other.py", "helper")]))
            new[moved], expected[moved] = base[old], old
        assert earlier_lines(base, new) == expected
