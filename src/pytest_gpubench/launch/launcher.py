"""Starts a case's ranks on its leased devices, and sees them to the end."""

from __future__ import annotations

import os
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import pytest

from pytest_gpubench import cgroup, internals
from pytest_gpubench.cases import Case
from pytest_gpubench.devices.backend import path_of
from pytest_gpubench.launch.conclusion import Circumstances, Conclusion, conclude
from pytest_gpubench.launch.job import Job, Rank
from pytest_gpubench.launch.messages import Assignment
from pytest_gpubench.launch.output import Output
from pytest_gpubench.launch.pacer import Pacer
from pytest_gpubench.launch.supervisor import Supervisor
from pytest_gpubench.launch.template import Template
from pytest_gpubench.plan import Plan, class_names, name_of
from pytest_gpubench.results.record import Device
from pytest_gpubench.results.stopping import LIMITS


def run_case(
    item: pytest.Function,
    case: Case,
    plan: Plan,
    template: Template,
    devices: Sequence[Device],
    on_tick: Callable[[Sequence[Job]], None],
    echo: Callable[[str], None] | None,
) -> Conclusion:
    groups = [devices[at : at + case.gpus] for at in range(0, len(devices), case.gpus)]
    timeout_s = case.marker.timeout_s or plan.options.timeout
    started, kills_before = time.monotonic(), cgroup.oom_kills()
    scratch = Path(tempfile.mkdtemp(dir=template.scratch))
    temp = internals.make_temp_folder(item.config, "gpubench") or scratch
    supervisor = Supervisor(template, on_tick)
    try:
        for replica, (group, port) in enumerate(zip(groups, _free_ports(len(groups)), strict=True)):
            job = Job([], Pacer(case.gpus, LIMITS[plan.sweep.size], plan.options.steps))
            for rank, device in enumerate(group):
                label = f"replica {replica} rank {rank}" if len(groups) > 1 else f"rank {rank}"
                folder = label.replace(" ", "-")
                assignment = Assignment(
                    args=[str(arg) for arg in item.config.invocation_params.args],
                    sys_path=[str(entry) for entry in sys.path],
                    file=str(item.path),
                    node_names=[*class_names(item), item.name],
                    sweep=plan.sweep,
                    requires=list(case.marker.requires),
                    precision=case.precision,
                    tf32=plan.uses_tf32(case),
                    batch_size=case.batch_size,
                    backend=path_of(plan.backend),
                    device=device,
                    rank=rank,
                    world_size=case.gpus,
                    threads=plan.threads,
                    rendezvous_file=str(scratch / f"rendezvous-{replica}"),
                    stack_file=str(scratch / f"{folder}.stacks"),
                    base_temp=str(temp / folder),
                )
                process = template.spawn(group, _variables(assignment, port))
                output = Output(label, echo if replica == rank == 0 else None)
                supervisor.adopt(job, Rank(assignment, process, output))
        try:
            supervisor.run(timeout_s)
        except pytest.fail.Exception:
            # pytest-timeout raises this from its signal handler.
            timeout_s = round(time.monotonic() - started, 1)
            supervisor.time_out(supervisor.jobs)
    finally:
        supervisor.close()
    killed = cgroup.oom_kills() != kills_before
    conclusion = conclude(supervisor.jobs, Circumstances(name_of(item), timeout_s, killed))
    shutil.rmtree(scratch, ignore_errors=True)
    return conclusion


def _variables(assignment: Assignment, port: int) -> dict[str, str]:
    """What torchrun would set."""
    rank, size = str(assignment.rank), str(assignment.world_size)
    defaults = {
        "OMP_NUM_THREADS": str(assignment.threads),
        # One machine needs no other interface, and its host name may not resolve.
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    return {
        **{name: os.environ.get(name, value) for name, value in defaults.items()},
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), size),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": Path(assignment.rendezvous_file).parent.name,
    }


def _free_ports(count: int) -> list[int]:
    """For libraries that make a process group of their own."""
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.socket()) for _ in range(count)]
        for server in servers:
            server.bind(("127.0.0.1", 0))
        return [server.getsockname()[1] for server in servers]
