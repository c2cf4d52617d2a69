"""The options, from the command line or the ini file, checked before anything runs."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import pytest

from pytest_gpubench import internals
from pytest_gpubench.errors import UserError
from pytest_gpubench.precision import precision_name
from pytest_gpubench.results.weights import Weights, read_weights

_T = TypeVar("_T")

SIZES = ("full", "tiny")


@dataclass(frozen=True)
class Options:
    """None stands for an option that was not given and whose default depends on the run."""

    gpus: tuple[int, ...] | None = None
    device: str = "auto"
    size: str | None = None
    precision: tuple[str, ...] | None = None
    batch_size: tuple[int, ...] | None = None
    replicas: int | str | None = None
    steps: int | None = None
    timeout: float = 1800.0
    weights: Weights = ()
    max_failure_rate: float = 0.0
    json: Path | None = None
    resume: bool = False
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)
    """As the run was given it: importing a test file may change the real one."""


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < len(text.lstrip("0")) < 16):
        raise UserError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _seconds(text: str) -> float:
    seconds = _number(text.removesuffix("s"))
    if not 0 < seconds < math.inf:
        raise UserError(f"{text!r} is not a number of seconds above 0")
    return seconds


def _percent(text: str) -> float:
    percent = _number(text.removesuffix("%"))
    if not 0 <= percent <= 100:
        raise UserError(f"{text!r} is not a percentage from 0 to 100")
    return percent


def _size(text: str) -> str:
    if text.lower() not in SIZES:
        raise UserError(f"{text!r} is not a size; choose full or tiny")
    return text.lower()


def _replicas(text: str) -> int | str:
    return "all" if text.lower() == "all" else _count(text)


def _list_of(parse: Callable[[str], _T]) -> Callable[[str], tuple[_T, ...]]:
    def parse_list(text: str) -> tuple[_T, ...]:
        words = text.replace(",", " ").split()
        return tuple(dict.fromkeys(parse(word) for word in words or [text]))

    return parse_list


def _report_path(text: str) -> Path:
    path = Path(text)
    if os.path.isdir(path):  # noqa: PTH112  # Path.is_dir raises on an unreadable parent.
        raise UserError(f"cannot write {path}: it is a folder")
    nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
    if nearest != path and not os.path.isdir(nearest):  # noqa: PTH112
        raise UserError(f"cannot write {path}: {nearest} is not a folder")
    try:
        if nearest == path:
            if path.is_file():
                path.open("ab").close()
        else:
            # Only trying tells: os.access is wrong for root and on some network file systems.
            trial = nearest / f".gpubench-{os.getpid()}"
            trial.touch()
            trial.unlink()
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror} in {nearest}") from error
    return path


# Field of Options: its placeholder in --help, its parser and its help.
_OPTIONS: dict[str, tuple[str, Callable[[str], Any], str]] = {
    "gpus": (
        "N",
        _list_of(_count),
        "devices that the run uses (default: all visible; 1 on a CPU). A list such as 1,2,4 runs "
        'each "all" case at each count. Also spelt --gpus, unless the project defines that',
    ),
    "device": ("KIND", str.lower, "auto (default), cuda, rocm or cpu"),
    "size": ("SIZE", _size, "full or tiny (default: full on a GPU, tiny on a CPU)"),
    "precision": ("LIST", _list_of(precision_name), "keep only the cases in these precisions"),
    "batch_size": ("LIST", _list_of(_count), "replace the declared batch sizes"),
    "replicas": (
        "N",
        _replicas,
        "copies of a case that run at once: a number or all (default: all; 1 under xdist)",
    ),
    "steps": ("N", _count, "measure exactly N steps, in place of the adaptive rule"),
    "timeout": ("S", _seconds, "seconds that one case may take (default: 1800)"),
    "weights": ("FILE", lambda text: read_weights(Path(text)), "TOML file of other weights"),
    "max_failure_rate": ("PCT", _percent, "percentage of failed replicas that passes (default: 0)"),
    "json": ("PATH", _report_path, "write the run as JSON"),
}
_PATHS = ("weights", "json")


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpubench", "GPU benchmarks")
    for name, (metavar, _, text) in _OPTIONS.items():
        group.addoption(_flag(name), dest=f"gpubench_{name}", metavar=metavar, help=text)
        parser.addini(f"gpubench_{name}", f"default for {_flag(name)}", default=None)
    text = "continue the last run: keep the cases that passed, and run the others"
    group.addoption("--gpubench-resume", action="store_true", help=text)
    parser.addini("gpubench_resume", "default for --gpubench-resume", type="bool")


def read_options(config: pytest.Config) -> Options:
    values = {}
    for name, (_, parse, _) in _OPTIONS.items():
        source, folder = _flag(name), config.invocation_params.dir
        value = config.getoption(f"gpubench_{name}")
        if value is None:
            source, folder = f"gpubench_{name}", config.rootpath
            value = internals.ini_value(config, source)
        if value is None:
            continue
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value).strip()
        if name in _PATHS:
            text = str(folder / os.path.expanduser(text))  # noqa: PTH111
        try:
            values[name] = parse(text)
        except UserError as error:
            label = "--gpus" if source == "--gpubench-gpus" else source
            raise UserError(f"{label}: {error}") from None
    try:
        resume = config.getoption("gpubench_resume") or config.getini("gpubench_resume")
    except (TypeError, ValueError) as error:
        raise UserError(f"gpubench_resume: {error}; write true or false") from None
    return Options(**values, resume=resume, environ=dict(os.environ))


def check_junit_path(config: pytest.Config) -> None:
    """pytest opens this file only after the last test, when an hour of results depends on it."""
    if text := config.getoption("xmlpath", None):
        text = os.path.expanduser(os.path.expandvars(text))  # noqa: PTH111
        try:
            _report_path(str(config.invocation_params.dir / text))
        except UserError as error:
            raise UserError(f"--junitxml: {error}") from None


def _flag(name: str) -> str:
    return f"--gpubench-{name.replace('_', '-')}"
