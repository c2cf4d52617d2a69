"""When the sides of a timed gate take turns, and what the waiting side does meanwhile."""

import signal
from types import SimpleNamespace

import psutil
import pytest

from pytest_gpubench.gate import turn_taking
from pytest_gpubench.launch.supervise.conclusion import Conclusion
from pytest_gpubench.results.record import Device, Replica
from tests.gate.projects import PACE, QUICK, commit, verdicts
from tests.launch.scripted import spec
from tests.project import wait_until

GIB = 1 << 30
CARD = Device(uuid="GPU-0", label="GPU 0", name="Card", memory_mib=10 << 10)
UNIFIED = Device(uuid="GPU-0", label="GPU 0", name="Card", memory_mib=10 << 10, unified=True)


def alone(peak_gib=1, host_gib=1, starved=None, prefetches=False):
    peak_mib = peak_gib and peak_gib * 1024
    replica = Replica(devices=(), outcome="ok", peak_memory_mib=peak_mib, starved=starved)
    result = spec().result("ok", replicas=(replica,))
    return Conclusion(result, host_bytes=host_gib * GIB, prefetches=prefetches)


def target(*requires, **fields):
    return SimpleNamespace(spec=spec(**fields), requires=requires)


@pytest.mark.parametrize(
    ("case", "new", "cards", "expected"),
    [
        (target(), alone(4), [CARD], None),
        (target(), alone(5.5), [CARD], "both would not fit on GPU 0"),
        (target("jax"), alone(4), [CARD], "both would not fit on GPU 0"),
        (target(), alone(None), [CARD], "it is not known whether both fit on GPU 0"),
        (target(), alone(4), [UNIFIED], "both would not fit in the host's memory"),
        (target(), alone(host_gib=7), [], None),
        (target(), alone(host_gib=8), [], "both would not fit in the host's memory"),
    ],
)
def test_both_sides_must_fit_with_room_to_spare(case, new, cards, expected):
    assert turn_taking.lack_of_memory(case, [alone(), new], cards, GIB, 16 * GIB) == expected


@pytest.mark.parametrize(
    ("case", "new", "expected"),
    [
        (target(), alone(prefetches=True), ""),
        (target(), alone(starved=0.5), ""),
        (target(), alone(starved=0.5, prefetches=True), "it waits for its loader"),
        (target(metrics={"ms": "lower"}), alone(), "a wait could become part of a declared metric"),
        (target(nodes=2), alone(), "it runs on several nodes"),
    ],
)
def test_a_case_whose_figures_a_wait_would_change_takes_no_turns(case, new, expected):
    found = turn_taking.obstacle_in_case(case, [alone(), new])
    assert (found or "").partition(",")[0] == expected


BENCHES = """
    import fcntl, pace, subprocess, sys, torch

    TICKS = "while :; do echo $0 >> $LOG.ticks; sleep 0.002; done"

    @pytest.mark.gpubench(gpus=2)
    def test_idle(gpubench):
        # The steps, and a helper in a session of its own, note when this side is running.
        side = str(os.getpid())
        if gpubench.rank == 0:
            subprocess.Popen(["sh", "-c", TICKS, side], start_new_session=True)
        for step in gpubench.steps():
            start = time.perf_counter()
            torch.distributed.barrier()
            if gpubench.rank == 0:
                with open(os.environ["LOG"] + ".ticks", "a") as log:
                    print(side, "step", step, file=log, flush=True)
                    time.sleep(0.005)
                    print(side, "end", step, file=log)
            gpubench.count(1000 * (time.perf_counter() - start))

    @pytest.mark.gpubench(gpus=1)
    def test_clocked(gpubench):
        last = time.perf_counter()
        for _ in gpubench.steps():
            time.sleep(0.002)
            now = time.perf_counter()
            gpubench.count(1000 * (now - last))
            last = now

    @pytest.mark.gpubench(gpus=1)
    def test_exclusive(gpubench):
        with open(os.environ["LOG"], "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            pace.run(gpubench, 1000)
"""


@pytest.fixture(scope="module")
def folder(new_project):
    project = new_project().write("pace.py", PACE).bench(BENCHES)
    commit(project.path)
    project.env["LOG"] = f"{project.path}.log"
    return project


OPTIONS = (*QUICK, "--gpubench-against=HEAD", "--gpubench-gpus=2", "--gpubench-replicas=1")


@pytest.fixture(scope="module")
def gated(folder):
    result = folder.run(*OPTIONS)
    result.ticks = [line.split() for line in folder.read(f"{folder.path}.log.ticks").splitlines()]
    return result


def test_the_sides_interleave_and_the_waiting_sides_processes_stand_still(gated):
    running, turns, ticks = None, [], 0
    for side, *event in gated.ticks:
        if event:
            running = side if event[0] == "step" else None
            turns += [side] if turns[-1:] != [side] else []
        elif running:
            assert side == running
            ticks += 1
    assert ticks
    assert len(turns) > 2 * len(set(turns))
    assert not [note for note in gated.case("idle")["notes"] if "turns" in note]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("clocked", "its steps are faster after a wait"), ("exclusive", "BlockingIOError")],
)
def test_a_case_that_turns_disturb_is_judged_one_side_after_the_other(gated, name, cause):
    assert (gated.code, verdicts(gated)[name]) == (0, "unchanged")
    (note,) = (note for note in gated.case(name)["notes"] if "did not take turns" in note)
    assert cause in note
    assert gated.case(name)["comparison"]["new"]["perf"] == pytest.approx(1000, rel=0.2)


def test_an_interrupt_leaves_no_stopped_process(folder):
    # A shell ignores SIGINT in what it starts in the background.
    process = folder.start(
        *OPTIONS,
        "-kidle",
        "--gpubench-steps=100",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(lambda: any(p.info["status"] == psutil.STATUS_STOPPED for p in folder.processes()))
    process.send_signal(signal.SIGINT)
    assert folder.finish(process).code == pytest.ExitCode.INTERRUPTED
    assert not folder.processes()
