"""Explains a timed regression from a profile of each side."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_gpubench.analysis.line_pairs import earlier_lines
from pytest_gpubench.analysis.profiles import Activity, LineCost, Profile
from pytest_gpubench.base.text import amount_of_bytes, short
from pytest_gpubench.results.record import Cause

_MOST_CAUSES = 3
_MOST_OPERATORS = 2
# The least part of a change that a cause accounts for.
_NOTABLE = 0.2
# The standard errors by which a line's sampled time must have grown.
_SURE = 2.0
# Steps whose items differ by more than this factor are not the same step.
_SAME_ITEMS = 1.2
_UNEXPLAINED = "A profile of both sides found no line that accounts for much of the slowdown."
_Pair = tuple[LineCost, LineCost]


@dataclass(frozen=True)
class Slowdown:
    """What the gate measured. The base's time is for as many items as the new step has."""

    base_s: float
    new_s: float
    items_ratio: float = 1.0
    """The items of a new step over those of the base's."""

    @property
    def added_s(self) -> float:
        return self.new_s - self.base_s


def of_time(base: Profile, new: Profile, slowdown: Slowdown) -> tuple[Cause, ...]:
    pairs = _pairs(base, new)
    added_on_device_s = _device_s(new) - slowdown.items_ratio * _device_s(base)
    # A host that waits for slower kernels is not to blame.
    if added_on_device_s > slowdown.added_s / 2:
        found = list(_on_device(pairs, slowdown))
    else:
        found = list(_on_host(pairs, slowdown, *_host_scales(base, new, slowdown), new.on_cpu))
    causes = [cause for _, cause in sorted(found, key=lambda each: -each[0])]
    if new.gave_up_compiling and not base.gave_up_compiling:
        text = "torch.compile now reaches its limit on recompiles, so a part runs eagerly."
        causes.insert(0, Cause(text=text))
    return tuple(causes[:_MOST_CAUSES]) or (Cause(text=_UNEXPLAINED),)


def of_memory(base: Profile, new: Profile, added_bytes: float) -> tuple[Cause, ...]:
    """What is known to have grown. Which tensors were alive at the peak is not known."""
    found = []
    if base.setup_bytes is not None and new.setup_bytes is not None:
        grown: float = new.setup_bytes - base.setup_bytes
        text = f"The setup holds {amount_of_bytes(max(grown, 0))} more before the first step."
        found.append((grown, Cause(text=text)))
    for old, line in _pairs(base, new):
        now, was = amount_of_bytes(line.made_bytes), amount_of_bytes(old.made_bytes)
        words = f"makes {now} of tensors in each step, was {was}"
        found.append((line.made_bytes - old.made_bytes, _cause(line, words)))
    found.sort(key=lambda each: -each[0])
    return tuple(cause for grown, cause in found if grown > _NOTABLE * added_bytes)[:_MOST_CAUSES]


def _pairs(base: Profile, new: Profile) -> list[_Pair]:
    """Each new line after the base's line that it stands for, or after an empty one."""
    before = {line.source: line for line in base.lines}
    earlier = earlier_lines(
        {line.source: dict.fromkeys(line.operators_s, 1.0) for line in base.lines},
        {line.source: dict.fromkeys(line.operators_s, 1.0) for line in new.lines},
    )
    return [
        (before[earlier[line.source]] if line.source in earlier else _empty(line), line)
        for line in new.lines
    ]


def _empty(line: LineCost) -> LineCost:
    return LineCost(source=line.source)


def _device_s(profile: Profile) -> float:
    return sum(line.device_s for line in profile.lines)


def _host_scales(base: Profile, new: Profile, slowdown: Slowdown) -> tuple[float, float]:
    """What each side's sampled times are multiplied by.

    On a CPU they add up to the step, so the measured steps correct for a machine that was busier
    during one profile. A GPU's host works beside the device.
    """
    base_s, new_s = (sum(sum(line.host_s.values()) for line in side.lines) for side in (base, new))
    if new.on_cpu and base_s and new_s:
        return slowdown.base_s / base_s, slowdown.new_s / new_s
    return slowdown.items_ratio, 1.0


def _on_device(pairs: list[_Pair], slowdown: Slowdown) -> Iterator[tuple[float, Cause]]:
    for old, line in pairs:
        was_s = slowdown.items_ratio * old.device_s
        added_s = line.device_s - was_s
        if added_s > _NOTABLE * slowdown.added_s:
            what = f"takes {_time(line.device_s)} on the GPU"
            details = _operators(old, line, slowdown.items_ratio, added_s)
            words = _words(what, details, was_s, slowdown) + _share(added_s, slowdown)
            yield added_s, _cause(line, words)


def _on_host(
    pairs: list[_Pair], slowdown: Slowdown, base_scale: float, new_scale: float, on_cpu: bool
) -> Iterator[tuple[float, Cause]]:
    for old, line in pairs:
        now = {activity: new_scale * seconds for activity, seconds in line.host_s.items()}
        was = {activity: base_scale * seconds for activity, seconds in old.host_s.items()}
        now_s, was_s = sum(now.values()), sum(was.values())
        added_s = now_s - was_s
        variance = new_scale**2 * line.host_variance + base_scale**2 * old.host_variance
        if on_cpu:
            # Only the line's share of the step was sampled, and a share near 1 is near certain.
            variance *= max(1 - (now_s + was_s) / (slowdown.new_s + slowdown.base_s), 0)
        if added_s <= max(_NOTABLE * slowdown.added_s, _SURE * math.sqrt(variance)):
            continue
        activity: Activity = max(now, key=lambda each: now[each] - was.get(each, 0))
        details = ""
        if activity == "loading":
            what, was_s = f"waits {_time(now[activity])} for the loader", was.get(activity, 0)
        elif activity == "compiling":
            what, was_s = f"recompiles for {_time(now[activity])}", was.get(activity, 0)
        elif on_cpu:
            what = f"takes {_time(now_s)}"
            details = _operators(old, line, slowdown.items_ratio, added_s)
        else:
            what = f"holds up the host for {_time(now_s)}"
        words = _words(what, details, was_s, slowdown)
        # Beside a busy GPU, an unknown part of the host's time costs nothing.
        yield added_s, _cause(line, words + _share(added_s, slowdown) if on_cpu else words)


def _operators(old: LineCost, line: LineCost, base_scale: float, added_s: float) -> str:
    grown = {
        name: seconds - base_scale * old.operators_s.get(name, 0)
        for name, seconds in line.operators_s.items()
    }
    names = sorted(grown, key=lambda name: -grown[name])[:_MOST_OPERATORS]
    words = [name for name in names if grown[name] > _NOTABLE * added_s]
    if words and line.has_backward:
        words.append("with the backward pass")
    return f" ({', '.join(words)})" if words else ""


def _words(what: str, details: str, was_s: float, slowdown: Slowdown) -> str:
    was = f"was {_time(was_s)}" if was_s else "was next to none"
    if was_s and abs(math.log(slowdown.items_ratio)) > math.log(_SAME_ITEMS):
        was += " for as many items"
    return f"{what} in each step{details}, {was}"


def _share(added_s: float, slowdown: Slowdown) -> str:
    share = added_s / slowdown.added_s
    part = "all" if share > 0.95 else f"about {round(share, 1):.0%}"
    return f": {part} of the slowdown"


def _cause(line: LineCost, words: str) -> Cause:
    source = line.source
    if not source.file:
        return Cause(text=f"Code outside the project {words}.")
    return Cause(text=f"{source} {words}.", file=source.file, line=source.line)


def _time(seconds: float) -> str:
    if seconds >= 1:
        return f"{short(seconds)} s"
    return f"{short(seconds * 1e3)} ms" if seconds >= 1e-4 else f"{short(seconds * 1e6)} us"
