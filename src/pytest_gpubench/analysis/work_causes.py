"""Names the user's lines that account for the growth of a step's counted work."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from pytest_gpubench.analysis.line_pairs import earlier_lines
from pytest_gpubench.analysis.work_counts import COUNTS, cost, waits
from pytest_gpubench.base.text import amount_of_bytes, short
from pytest_gpubench.results.record import Cause, Counts, LineWork, Work
from pytest_gpubench.results.work import ON_HOST

_MOST_CAUSES = 4
_MOST_OPERATORS = 3
# A further line is named for a count if it has this share of the first line's growth.
_NOTABLE = 0.3
_FUSED_ATTENTION = {
    "_scaled_dot_product_flash_attention": "flash attention",
    "_scaled_dot_product_efficient_attention": "memory-efficient attention",
}
_PLAIN_ATTENTION = {"_softmax", "_safe_softmax", "bmm"}


@dataclass(frozen=True)
class _Grown:
    """A line at which one count has grown."""

    line: LineWork
    earlier: LineWork
    """What stood for the line in the baseline. It has no work if the line is new."""
    growth: float
    base: Work
    new: Work


def causes_of(base: Work, new: Work, regressed: Mapping[str, float]) -> tuple[Cause, ...]:
    """`regressed` has the names of the counts that regressed, each with the new side's scale."""
    earlier = _earlier(base, new) if regressed else []
    found: list[tuple[tuple[int, float, float], LineWork, str]] = []
    for position, (name, scale) in enumerate(regressed.items()):
        count = COUNTS[name]
        grown = [
            _Grown(line, old, count.of(line.counts) * scale - count.of(old.counts), base, new)
            for line, old in zip(new.lines, earlier, strict=True)
        ]
        largest = max((each.growth for each in grown), default=0)
        for each in grown:
            if largest > 0 and each.growth >= _NOTABLE * largest:
                order = _order(name, position, each)
                found.append((order, each.line, _words(name, each)))
    causes: dict[object, Cause] = {}
    for _, line, words in sorted(found, key=lambda entry: entry[0]):
        source = line.source
        cause = Cause(text=f"{source} {words}", file=source.file or None, line=source.line or None)
        causes.setdefault(source, cause)
    return tuple(causes.values())[:_MOST_CAUSES]


def _order(name: str, position: int, grown: _Grown) -> tuple[int, float, float]:
    """What is never traded comes first, then the lines that add most cost, and peak memory last."""
    if COUNTS[name].rule == "traded":
        added = cost(grown.line.counts) - cost(grown.earlier.counts)
        return 1, -added, -grown.growth * COUNTS[name].weight
    return (2 if name == "memory" else 0), position, -grown.growth


def _earlier(base: Work, new: Work) -> list[LineWork]:
    """For each of the new lines, the baseline's."""
    old = {line.source: line for line in base.lines}
    pairs = earlier_lines(
        {line.source: _calls(line) for line in base.lines},
        {line.source: _calls(line) for line in new.lines},
    )
    return [
        old[pairs[line.source]]
        if line.source in pairs
        else LineWork(source=line.source, counts=Counts())
        for line in new.lines
    ]


def _calls(line: LineWork) -> dict[str, float]:
    """What a line is recognised by once its text has changed. A wait launches nothing."""
    others = {reason: getattr(line.counts, name, 0) for name, reason in line.reasons.items()}
    return {**line.operators, **others}


def _waits(grown: _Grown) -> str:
    now, before, reasons = grown.line.counts, grown.earlier.counts, grown.line.reasons
    is_copy = now.blocking_copies - before.blocking_copies > now.waits - before.waits
    reason = reasons.get("blocking_copies" if is_copy else "waits")
    return f"now waits for the device {_how_often(grown, waits(before))}{_why(reason)}"


def _collectives(grown: _Grown) -> str:
    often = _how_often(grown, grown.earlier.counts.collectives)
    return f"now runs a collective {often}{_why(grown.line.reasons.get('collectives'))}"


def _graph_breaks(grown: _Grown) -> str:
    return f"now breaks the compiled graph{_why(grown.line.reasons.get('graph_breaks'))}"


def _recompilations(grown: _Grown) -> str:
    times = "once" if grown.growth == 1 else f"{short(grown.growth)} times"
    return f"is now compiled {times} more{_why(grown.line.reasons.get('recompilations'))}"


def _kept_graphs(grown: _Grown) -> str:
    size = grown.line.counts.kept_bytes
    held = f", with {amount_of_bytes(size)}" if size >= COUNTS["kept_bytes"].least else ""
    return f"now keeps each step's autograd graph alive{held}; detach the tensor that is kept"


def _kept_bytes(grown: _Grown) -> str:
    return f"now keeps {amount_of_bytes(grown.growth)} more of the device's memory in every step"


def _work(grown: _Grown) -> str:
    now, before = grown.line.counts.flop, grown.earlier.counts.flop
    share = sum(now.values()) / sum(grown.new.total.flop.values())
    of_step = f"{share:.0%} of the step's FLOP"
    kind = max(now, key=lambda name: now[name] - before.get(name, 0))
    was = max(before, key=lambda name: before[name] - now.get(name, 0), default=kind)
    if was != kind and before[was] > now.get(was, 0):
        return f"multiplies {_in(kind)}, was {was}: {of_step}"
    if not sum(before.values()):
        return f"adds products {_in(kind)}: {of_step}"
    return (
        f"does {short(sum(now.values()) / sum(before.values()))} times its earlier FLOP: {of_step}"
    )


def _in(arithmetic: str) -> str:
    return "on the host" if arithmetic == ON_HOST else f"in {arithmetic}"


def _traffic(grown: _Grown) -> str:
    return f"reads and writes {amount_of_bytes(grown.growth)} more in every step{_operators(grown)}"


def _cloned_bytes(grown: _Grown) -> str:
    # Each byte is read once and written once.
    return f"copies {amount_of_bytes(grown.growth / 2)} more on the device in every step"


def _launches(grown: _Grown) -> str:
    now, before = grown.line.counts.launches, grown.earlier.counts.launches
    kernels = "kernel" if now == 1 else "kernels"
    return f"launches {short(now)} {kernels} in every step, was {short(before)}{_operators(grown)}"


def _copied_bytes(grown: _Grown) -> str:
    why = _why(grown.line.reasons.get("copied_bytes"))
    return f"copies {amount_of_bytes(grown.growth)} more in every step{why}"


def _collective_bytes(grown: _Grown) -> str:
    why = _why(grown.line.reasons.get("collective_bytes"))
    return f"exchanges {amount_of_bytes(grown.growth)} more with other ranks in every step{why}"


def _memory(grown: _Grown) -> str:
    return f"holds {amount_of_bytes(grown.growth)} more at the step's peak of memory"


_WORDS: dict[str, Callable[[_Grown], str]] = {
    "waits": _waits,
    "collectives": _collectives,
    "graph_breaks": _graph_breaks,
    "recompilations": _recompilations,
    "kept_graphs": _kept_graphs,
    "kept_bytes": _kept_bytes,
    "work": _work,
    "traffic": _traffic,
    "cloned_bytes": _cloned_bytes,
    "launches": _launches,
    "uncompiled_launches": _launches,
    "copied_bytes": _copied_bytes,
    "collective_bytes": _collective_bytes,
    "memory": _memory,
}


def _words(name: str, grown: _Grown) -> str:
    """What the line now does, after the loss of a faster path that explains it, if there is one."""
    words = _WORDS[name](grown)
    if COUNTS[name].rule == "any":
        return words
    if grown.earlier.counts.has_compiled_code and not grown.line.counts.has_compiled_code:
        return f"is no longer compiled, and {words}"
    if _PLAIN_ATTENTION.intersection(_new_operators(grown)):
        for operator, label in _FUSED_ATTENTION.items():
            if _launched(grown.new, operator) < _launched(grown.base, operator):
                return f"computes attention on the plain path, was {label}, and {words}"
    return words


def _launched(work: Work, operator: str) -> float:
    return sum(line.operators.get(operator, 0) for line in work.lines)


def _new_operators(grown: _Grown) -> Iterator[str]:
    """The operators that the line launches more often than before, by how much."""
    before = grown.earlier.operators
    more = {name: count - before.get(name, 0) for name, count in grown.line.operators.items()}
    return (name for name in sorted(more, key=lambda name: -more[name]) if more[name] > 0)


def _operators(grown: _Grown) -> str:
    names = list(_new_operators(grown)) or list(grown.line.operators)
    return _why(", ".join(names[:_MOST_OPERATORS]))


def _how_often(grown: _Grown, before: float) -> str:
    if grown.growth == 1 and not before:
        return "in every step"
    if grown.growth < 1 and not before:
        return f"in {grown.growth:.0%} of the steps"
    was = f", was {short(before)}" if before else ""
    return f"{short(before + grown.growth)} times in every step{was}"


def _why(reason: str | None) -> str:
    return f" ({reason})" if reason else ""
