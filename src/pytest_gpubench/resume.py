"""`--gpubench-resume`: which run is continued, and whether it still can be."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from pytest_gpubench.errors import UserError
from pytest_gpubench.results import store
from pytest_gpubench.results.record import Hardware, Host, Run, Settings
from pytest_gpubench.results.sources import fingerprints

# A job that is queued again gets another id, and other cards of the same model.
_MAY_DIFFER = re.compile(r"SLURM_.*|.*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|.*_(DEBUG|DIR|PATH)")
_MOST_SHOWN = 5


def last_run(root: Path) -> Path:
    folder = store.folder_of(root)
    path = store.latest(folder)
    if path is None:
        raise UserError(f"--gpubench-resume: there is no run in {folder}")
    if store.is_running(path):
        raise UserError(f"--gpubench-resume: the last run, {path.name}, is still going")
    return path


def check(old: Run, hardware: Hardware, settings: Settings, host: Host, root: Path) -> None:
    """Refuse to put results that cannot be compared into one score."""
    both = old.host.packages.keys() & host.packages.keys()
    changes = [
        *_changes("hardware", _machine(old.hardware, old.host), _machine(hardware, host)),
        *_changes("settings", _settings(old.settings, old.host), _settings(settings, host)),
        # A package may be added: that is how a case that skipped comes to run.
        *_changes("software", _software(old.host, both), _software(host, both)),
    ]
    stored = {pair for case in old.cases for pair in case.sources.items()}
    now = fingerprints((name for name, _ in stored), root)
    changes += sorted({f"code: {name}" for name, digest in stored if now[name] != digest})
    if changes:
        more = f"; and {len(changes) - _MOST_SHOWN} more" if len(changes) > _MOST_SHOWN else ""
        raise UserError(
            f"--gpubench-resume: changed since the last run: {'; '.join(changes[:_MOST_SHOWN])}"
            f"{more}. Undo that, or start a new run without the option"
        )


def _machine(hardware: Hardware, host: Host) -> dict[str, object]:
    models = Counter(
        f"{device.name} ({device.memory_mib} MiB)" if device.memory_mib else device.name
        for device in hardware.devices
    )
    return {
        "devices": ", ".join(f"{count} x {model}" for model, count in sorted(models.items())),
        "driver": hardware.driver,
        "cpu": host.cpu,
        "cores": host.cores,
    }


def _settings(settings: Settings, host: Host) -> dict[str, object]:
    values: dict[str, object] = msgspec.to_builtins(settings)
    del values["max_failure_rate"], values["options"]
    variables = {k: v for k, v in host.environment.items() if not _MAY_DIFFER.fullmatch(k)}
    return {**values, "replicas": settings.replicas or "all", **settings.options, **variables}


def _software(host: Host, packages: set[str]) -> dict[str, object]:
    return {"python": host.python, **{name: host.packages[name] for name in sorted(packages)}}


def _changes(kind: str, old: Mapping[str, object], new: Mapping[str, object]) -> Iterator[str]:
    def shown(value: object) -> str:
        listed = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
        return str(listed or "unset")

    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            yield f"{kind}: {name} {shown(old.get(name))} -> {shown(new.get(name))}"
