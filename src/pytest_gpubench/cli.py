"""The `pytest-gpubench` command. It never imports torch."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from pytest_gpubench import options, values
from pytest_gpubench.devices import inventory, leases
from pytest_gpubench.devices.backend import Backend, Inventory
from pytest_gpubench.errors import UserError
from pytest_gpubench.gate import offline, runs
from pytest_gpubench.gate.baseline import Baseline
from pytest_gpubench.launch.template import Template, TemplateLost
from pytest_gpubench.report import github, markdown, terminal
from pytest_gpubench.report.text import UNKNOWN, printable, table
from pytest_gpubench.results.record import Run


def main(args: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pytest-gpubench")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    text = "show the accelerators, what the mask hides, who holds a lease, and what is unusable"
    commands.add_parser("devices", help=text, description=text).set_defaults(run=_devices)
    text = "gate a stored run against a baseline: exit 1 if the gate fails, and 4 if it refuses"
    _add_compare(commands.add_parser("compare", help=text, description=text))
    given = parser.parse_args(args)
    try:
        code: int = given.run(given)
    except UserError as error:
        print(printable(f"ERROR: {error}"), file=sys.stderr)
        return pytest.ExitCode.USAGE_ERROR
    return code


def _add_compare(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_compare)
    parser.add_argument("base", nargs="+", metavar="BASE", help="a run, or a folder of runs")
    parser.add_argument("new", metavar="NEW", type=Path)
    for flag, what in (("--tolerance", "slowdown"), ("--memory-tolerance", "growth of memory")):
        text = f"{what} that the gate accepts (default: {options.DEFAULT_TOLERANCE:g})"
        parser.add_argument(flag, metavar="PCT", default=str(options.DEFAULT_TOLERANCE), help=text)
    for name in ("fail_inconclusive", "allow_mismatch"):
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, action="store_true", help=options.SWITCHES[name])
    parser.add_argument("--markdown", metavar="PATH", help="write a short table for a comment")


def _compare(given: argparse.Namespace) -> int:
    report = values.report_path(given.markdown) if given.markdown else None
    try:
        run = _judged(given)
    except UserError as error:
        markdown.publish(markdown.failure(str(error)), report, "--markdown", os.environ)
        raise
    lines = [line.text for line in terminal.comparison(run, shutil.get_terminal_size().columns)]
    lines += github.commands(run, Path.cwd(), os.environ)
    print("\n".join(lines).encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))
    markdown.publish(markdown.summary(run), report, "--markdown", os.environ)
    return run.exit_code or 0


def _judged(given: argparse.Namespace) -> Run:
    tolerances = values.tolerance(given.tolerance), values.tolerance(given.memory_tolerance)
    new = runs.read_measured(given.new)

    def is_earlier(run: Run) -> bool:
        """A folder may hold the new run too, under another name."""
        return run.started_at <= new.started_at and run.cases != new.cases

    sources = [source for name in given.base for source in runs.named(name, is_earlier)]
    sources = [source for source in sources if Path(source.path).resolve() != given.new.resolve()]
    if not sources:
        raise UserError(f"{given.new} cannot be its own baseline")
    strict, allow = given.fail_inconclusive, given.allow_mismatch
    base = Baseline(sources)
    return offline.compare(base, new, *tolerances, fail_inconclusive=strict, allow_mismatch=allow)


def _devices(_: argparse.Namespace) -> int:
    usable = unusable = False
    for backend in inventory.accelerators(_plugin_backends()):
        try:
            found = backend.discover(os.environ)
            if found is None:
                print(f"{backend.name}: none found")
                continue
            print(*map(printable, _describe(backend, found)), sep="\n")
            if found.visible:
                print(f"  usable with {_try_torch(backend, found)}")
                usable = True
        except (UserError, TemplateLost) as error:
            print(printable(f"{backend.name}: unusable: {error}"))
            unusable = True
    if not (usable or unusable):
        print("Benchmarks will run on the CPU.")
    return int(unusable)


def _plugin_backends() -> Iterator[Backend]:
    for entry in importlib.metadata.entry_points(group="pytest11"):
        # Other plugins cannot have the hook, and some of them are slow to import.
        needs = " ".join((entry.dist and entry.dist.requires) or []).replace("_", "-").lower()
        if "pytest-gpubench" in needs:
            hook = getattr(entry.load(), "pytest_gpubench_backend", None)
            yield from filter(None, [hook()] if hook else [])


def _describe(backend: Backend, found: Inventory) -> Iterator[str]:
    facts = [f"driver {found.driver}" if found.driver else None, found.mask]
    yield f"{backend.name}: {', '.join(filter(None, facts))}"
    tickets = leases.tickets(leases.machine_folder()).values()
    rows = [("device", "name", "MiB", "uuid", "state")]
    for device in (*found.visible, *found.hidden):
        states = ["hidden by the mask"] if device in found.hidden else []
        states += [f"leased by {t.owner}" for t in tickets if t.holds and device.uuid in t.uuids]
        memory = str(device.memory_mib or UNKNOWN)
        rows.append((device.label, device.name, memory, device.uuid, ", ".join(states) or "free"))
    yield from (f"  {line}" for lines in table(rows, {0, 1, 3, 4}, 1000) for line in lines)
    uuids = {device.uuid for device in (*found.visible, *found.hidden)}
    yield from (f"  waiting: {t.owner}" for t in tickets if not t.holds and uuids & set(t.uuids))


def _try_torch(backend: Backend, found: Inventory) -> str:
    """Asked in another process, as a run does."""
    template = Template(backend, found.visible, threads=1)
    try:
        return ", ".join(
            f"{name} {version}" for name, version in template.warm_up(sys.path).items()
        )
    finally:
        template.close()
