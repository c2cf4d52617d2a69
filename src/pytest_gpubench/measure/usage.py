"""What a benchmark did with its fixture, apart from the timed loop."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_gpubench.precision import PRECISIONS


@dataclass
class Usage:
    metrics: dict[str, object] = field(default_factory=dict)
    prepared: bool = False
    autocast: bool = False
    named_precision: bool = False
    """Whether it asked which precision it has, and so may have applied that itself."""

    def notes(self, name: str) -> list[str]:
        precision = PRECISIONS[name]
        if self.named_precision:
            return []
        if precision.autocast and not self.autocast:
            return ["never called gpubench.autocast(), so probably ran in fp32"]
        if precision.weights != "float32" and not self.prepared:
            return ["never called gpubench.prepare(), so probably ran in fp32"]
        return []
