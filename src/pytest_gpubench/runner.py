"""Runs a collected case in its ranks, and makes an ordinary test report of it."""

from __future__ import annotations

import builtins
import getpass
import os
import time
import warnings
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from pytest_gpubench import requirements
from pytest_gpubench.cases import Case, case_of
from pytest_gpubench.devices import leases
from pytest_gpubench.errors import UserError
from pytest_gpubench.launch.conclusion import Conclusion
from pytest_gpubench.launch.launcher import run_case
from pytest_gpubench.launch.messages import Caught
from pytest_gpubench.launch.template import Template, TemplateLost
from pytest_gpubench.live import Live
from pytest_gpubench.plan import Plan, name_of
from pytest_gpubench.report.junit import properties_of
from pytest_gpubench.results.record import CaseResult, Entry, Failure, Replica
from pytest_gpubench.results.secrets import redact
from pytest_gpubench.session import run_id

_CONCLUSION = pytest.StashKey[Conclusion]()


class Runner:
    def __init__(self, config: pytest.Config, plan: Plan) -> None:
        self.positions: dict[str, int] = {}
        """Each item's place in the collection, by node id."""
        self._config, self._plan = config, plan
        self._hardware = plan.hardware
        self._template: Template | None = None

    def start(self) -> Template:
        """The template, started if need be. Raises UserError if torch cannot use the devices."""
        if self._template and not self._template.broken:
            return self._template
        self.pytest_sessionfinish()
        if requirements.is_missing("torch"):
            raise UserError("benchmarks need torch, which is not installed: pip install torch")
        plan, plugins = self._plan, self._config.pluginmanager.list_plugin_distinfo()
        folder = self._config.invocation_params.dir
        self._template = Template(plan.backend, plan.hardware.devices, folder)
        try:
            libraries = self._template.warm_up(getattr(p, "__name__", "") for p, _ in plugins)
        except TemplateLost as error:
            raise UserError(" ".join(str(error).split())) from error
        notes = (*plan.hardware.notes, *self._template.notes)
        self._hardware = replace(plan.hardware, libraries=libraries, notes=notes)
        return self._template

    def pytest_sessionfinish(self) -> None:
        if self._template:
            self._template.close()
            self._template = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if isinstance(item, pytest.Function) and case_of(item):
            # Its fixtures are set up in its ranks.
            item.fixturenames = []
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        if (case := case_of(pyfuncitem)) is None:
            return None
        try:
            conclusion = self._run(pyfuncitem, case)
        except (UserError, TemplateLost) as error:
            conclusion = Conclusion("error", message=f"{name_of(pyfuncitem)} failed: {error}")
        pyfuncitem.stash[_CONCLUSION] = conclusion
        pyfuncitem.add_report_section("call", "stdout", conclusion.output)
        pyfuncitem.user_properties += conclusion.properties
        for caught in conclusion.warnings:
            _warn_again(caught)
        if conclusion.xfail_reason is not None:
            pytest.xfail(conclusion.xfail_reason)
        if conclusion.outcome == "skipped":
            pytest.skip(conclusion.message)
        if conclusion.outcome != "ok":
            pytest.fail(conclusion.message, pytrace=False)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        case = case_of(item)
        if case is None or not isinstance(item, pytest.Function):
            return report
        if report.when == "teardown" or (report.when == "setup" and report.passed):
            return report
        if conclusion := item.stash.get(_CONCLUSION, None):
            del item.stash[_CONCLUSION]
            _amend(report, item, conclusion)
        result = self._result(item, case, report, conclusion)
        # The JUnit writer reads these from the teardown report, which is made from the item.
        item.user_properties[:] = [
            *(pair for pair in item.user_properties if not pair[0].startswith("gpubench.")),
            *properties_of(result, self._hardware),
        ]
        report.user_properties = list(item.user_properties)
        entry = Entry(
            self.positions.get(item.nodeid, 0), result, self._hardware, self._plan.settings
        )
        vars(report)["gpubench"] = msgspec.json.encode(entry).decode()
        return report

    def _run(self, item: pytest.Function, case: Case) -> Conclusion:
        template = self.start()
        template.preload(case.marker.requires)
        devices = {device.uuid: device for device in self._hardware.devices}
        ticket = leases.Ticket(
            _user(), os.getpid(), run_id(self._config), name_of(item), tuple(devices)
        )
        count = case.gpus * self._plan.replicas_of(case)
        with (
            Live(self._config, name_of(item), case.marker.unit, devices) as live,
            leases.lease(self._lease_folder(template), ticket, count, live.waiting) as uuids,
        ):
            leased, started = [devices[uuid] for uuid in uuids], time.monotonic()
            conclusion = run_case(item, case, self._plan, template, leased, live.running, live.echo)
            conclusion.duration_s = time.monotonic() - started
            return conclusion

    def _lease_folder(self, template: Template) -> Path:
        """GPUs belong to the machine. CPU devices belong to the run, with all of its workers."""
        if self._plan.backend.name != "cpu":
            return leases.machine_folder()
        if not hasattr(self._config, "workerinput"):
            return template.scratch / "leases"
        if base := self._config.getoption("basetemp", None):
            return Path(base).parent / "gpubench-leases"
        return leases.machine_folder() / run_id(self._config)

    def _result(
        self,
        item: pytest.Function,
        case: Case,
        report: pytest.TestReport,
        conclusion: Conclusion | None,
    ) -> CaseResult:
        """The record never contradicts the report, whichever plugin had the last word on that."""
        xfail_reason = getattr(report, "wasxfail", None) if report.skipped else None
        conclusion = conclusion or Conclusion("skipped" if report.skipped else "error")
        if conclusion.outcome == "skipped" and report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else xfail_reason
            blank = self._plan.blank_result(item, case, "skipped")
            return replace(blank, reason=redact(reason or "").removeprefix("Skipped: "))
        outcome, replicas = conclusion.outcome, conclusion.replicas
        if not replicas or (report.failed and outcome == "ok"):
            message = conclusion.message or report.longreprtext or "the case did not run"
            failure = Failure(rank=0, kind="Error", message=redact(message)[-2000:])
            outcome = "error"
            replicas = [Replica(devices=(), outcome="error", failure=failure)]
            replicas *= max(self._plan.replicas_of(case), 1)
        return replace(
            self._plan.blank_result(item, case, outcome),
            reason=xfail_reason,
            expected_failure=xfail_reason is not None,
            replicas=tuple(replicas),
            notes=tuple(conclusion.notes),
            duration_s=conclusion.duration_s,
        )


def _amend(report: pytest.TestReport, item: pytest.Function, conclusion: Conclusion) -> None:
    if conclusion.unexpected:
        # The rank has weighed the xfail marks against the real exception.
        report.outcome = "failed"
        vars(report).pop("wasxfail", None)
    if isinstance(report.longrepr, tuple):
        report.longrepr = (str(item.path), (item.location[1] or 0) + 1, report.longrepr[2])
    elif conclusion.details and (add := getattr(report.longrepr, "addsection", None)):
        add("In the rank", conclusion.details)


def _warn_again(caught: Caught) -> None:
    """Show a rank's warning in the summary. The rank has applied the filters already."""
    category = getattr(builtins, caught.category, None)
    if not (isinstance(category, type) and issubclass(category, Warning)):
        category, caught.message = UserWarning, f"{caught.category}: {caught.message}"
    warnings.showwarning(category(redact(caught.message)), category, caught.file, caught.line)


def _user() -> str:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return f"uid {os.getuid()}"
