"""Dry runs of benchmarks whose memory can be worked out by hand, and of a sample of the suite."""

import pytest

from tests.project import ROOT, refusal

BENCHES = """
import torch
from torch import nn

def layers():
    "256 MiB in fp32."
    return nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(4)))

def train(gpubench, model, optimizer=torch.optim.Adam, rows=1):
    optimizer = optimizer(model.parameters(), lr=0.1)
    for _ in gpubench.steps():
        with gpubench.autocast():
            loss = model(torch.randn(rows, 4096, device=gpubench.device)).float().mean()
        gpubench.backward(loss)
        gpubench.update(optimizer, clip_norm=1.0)
    raise AssertionError("what follows the loop is not run")

@pytest.mark.gpubench(gpus=[1, "all"])
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_adam(gpubench, parallel):
    assert (gpubench.device.type, gpubench.size, gpubench.rank) == ("cuda", "full", 0)
    train(gpubench, gpubench.prepare(layers(), parallel=parallel))

@pytest.mark.gpubench(gpus="all")
def test_offloaded(gpubench):
    train(gpubench, gpubench.prepare(layers(), parallel="fsdp", offload=True))

@pytest.mark.gpubench(precision=["fp32", "fp16"])
def test_activations(gpubench):
    "1 GiB for each layer's input in fp32."
    train(gpubench, gpubench.prepare(layers()), torch.optim.SGD, rows=65536)

@pytest.mark.gpubench(precision="bf16")
def test_cudas_choices(gpubench):
    x = torch.ones(1, 8, 32768, 64, device="cuda", requires_grad=True)
    for _ in gpubench.steps():
        with gpubench.autocast():
            mixed = nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)
            assert "Flash" in mixed.grad_fn.name()
            assert (mixed.dtype, mixed.softmax(-1).dtype) == (torch.bfloat16, torch.float32)
        assert "NativeDropout" in nn.functional.dropout(x).grad_fn.name()
        assert "Efficient" in nn.functional.scaled_dot_product_attention(x, x, x).grad_fn.name()

def test_by_hand(gpubench):
    model = nn.Sequential(nn.Embedding(16384, 4096), nn.Linear(4096, 16384, bias=False))
    nn.init.trunc_normal_(model[0].weight)
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    assert model.cuda()[0].weight.device == gpubench.device
    loader = torch.utils.data.DataLoader(range(9), 3, shuffle=True, num_workers=1, pin_memory=True)
    for tokens in gpubench.steps(loader):
        tokens = tokens.to(gpubench.device).to(gpubench.device)
        loss = model(tokens[tokens >= 0][: int((tokens < 100).sum())]).sum()
        loss.backward()
        optimizer.step()
        print(loss.item())

@pytest.mark.parametrize("lengths", [(1, 2, 8, 3), range(1, 99)], ids=["cycle", "growing"])
def test_lengths(gpubench, lengths):
    "64 MiB for each row."
    for rows in gpubench.steps([torch.ones(length) for length in lengths]):
        rows.to(gpubench.device).repeat(1 << 24)

def test_tuned(gpubench, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    gpubench(torch.ones, 1000, device=gpubench.device)

def test_compiled(gpubench):
    train(gpubench, gpubench.prepare(layers(), compile=True))

def test_huge(gpubench):
    gpubench(torch.empty, 1 << 40, dtype=torch.uint8, device=gpubench.device)

def test_branches(gpubench):
    gpubench(lambda: bool(torch.randn(1000, device=gpubench.device).sum() > 0))

def test_numpy(gpubench):
    gpubench(lambda: torch.randn(1000, device=gpubench.device).cpu().numpy())

def test_overwritten(gpubench):
    known = torch.zeros(4, dtype=torch.long, device=gpubench.device)
    known[:2].copy_(torch.randn(2, 1000, device=gpubench.device).argmax(1))
    gpubench(lambda: int(known.sum()))

def test_idioms(gpubench):
    accelerator = torch.accelerator
    device = accelerator.current_accelerator() if accelerator.is_available() else "cpu"
    model = layers().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for step in gpubench.steps():
        with torch.cuda.device(0), torch.cuda.nvtx.range(torch.cuda.get_device_name()):
            loss = model(torch.ones(4096, device=device)).sum()
        loss.backward()
        if step % 4 == 3:
            optimizer.step()
        print(f"{loss:.3f}", start.elapsed_time(end), torch.cuda.memory_allocated())

@pytest.fixture
def ends_well():
    yield (done := [])
    assert done

def test_teardown(gpubench, ends_well):
    gpubench(int)
    ends_well.append(True)

@pytest.fixture
def reads():
    return torch.randn(1000, device="cuda").cpu().numpy()

def test_fixture(gpubench, reads): pass

def test_asserts(gpubench):
    assert torch.randn(1000, device="cuda").sum().item() < 0.5

@pytest.mark.gpubench(gpus="all")
def test_reduced(gpubench):
    torch.distributed.all_reduce(count := torch.ones(1, dtype=torch.long, device="cuda"))
    gpubench(torch.empty, int(count) << 30, device="cuda")

def test_wrong_name(gpubench):
    torch.cuda.synchronise()

def test_wrong_numpy(gpubench):
    torch.ones(1000, device="cuda").numpy()

def test_wrong_type(gpubench):
    gpubench(gpubench.prepare(layers()), torch.ones(5, 4096, device="cuda").half())

def test_wrong_id(gpubench):
    gpubench(gpubench.prepare(nn.Embedding(5, 4096)), torch.arange(6, device="cuda"))

def test_wrong_move(gpubench):
    gpubench(nn.Linear(1, 1, device="meta").to, "cuda")

def test_wrong_shape(gpubench):
    gpubench(gpubench.prepare(layers()), torch.ones(5, 7, device=gpubench.device))
"""
DRY = ("--gpubench-dry-run", "--gpus=4")


@pytest.fixture(scope="module")
def folder(new_project):
    return new_project().bench(BENCHES)


@pytest.fixture(scope="module")
def result(folder):
    return folder.run(*DRY, "--gpubench-memory-limit=24 GB", "--gpubench-markdown=dry.md")


def predicted(result, name, *parts):
    found = result.case(name)["prediction"]
    return [round(found[f"{part}_mib"]) for part in parts]


def test_the_peak_is_split_into_its_parts(result):
    parts = ("weights", "gradients", "optimizer")
    # Adam on CUDA takes the roots of all its second moments at once.
    assert predicted(result, "adam[fp32-bs1-1gpu-ddp", *parts) == [256, 256, 3 * 256]
    assert predicted(result, "adam[fp32-bs1-4gpu-ddp", *parts) == [256, 2 * 256, 3 * 256]
    assert predicted(result, "by_hand", "weights", "optimizer") == [256, 256]


def test_a_sharded_rank_holds_its_share(result):
    assert predicted(result, "adam[fp32-bs1-4gpu-fsdp", "optimizer") == [2 * 64]
    on_device, on_host = predicted(result, "offloaded", "optimizer", "host")
    assert on_device == 0
    assert on_host >= 4 * 64


def test_autocast_halves_the_activations_and_attention_keeps_no_square(result):
    (wide,), (narrow,) = (
        predicted(result, f"activations[{p}", "activations") for p in ("fp32", "fp16")
    )
    assert 5 * 1024 <= wide < 7 * 1024
    assert 0.5 <= narrow / wide < 0.7
    assert predicted(result, "cudas_choices", "peak_memory") < [1024]


def test_what_does_not_fit_fails(result):
    assert result.code == 1
    assert result.case("huge")["outcome"] == "oom"
    assert "predicted not to fit" in result.junit("huge").find("failure").get("message")
    assert result.properties("huge")["gpubench.predicted_to_fit"] == "0"
    assert result.case("offloaded")["prediction"]["fits"] is True


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("branches", "it depends on the values in a tensor"),
        ("overwritten", "it depends on the values in a tensor"),
        ("reduced", "it depends on the values in a tensor"),
        ("numpy", "it needs a real tensor"),
        ("fixture", "it needs a real tensor"),
        ("asserts", "it checks numbers that it read"),
    ],
)
def test_what_cannot_be_traced_is_not_predictable(result, name, reason):
    assert result.case(name)["reason"].startswith(f"not predictable: {reason}")


@pytest.mark.parametrize("fault", ["shape", "name", "numpy", "type", "id", "move"])
def test_a_fault_of_the_benchmark_is_an_error(result, fault):
    assert result.case(f"wrong_{fault}")["outcome"] == "error"


def test_ordinary_habits_are_traced_up_to_a_late_update(result):
    assert predicted(result, "idioms", "weights", "optimizer") == [256, 3 * 256]


def test_inputs_that_change_their_shape_are_traced_until_they_repeat(result):
    cycle, growing = (f"lengths[fp32-bs1-1gpu-{name}" for name in ("cycle", "growing"))
    # The segments of the shorter inputs are too small to be used again.
    assert predicted(result, cycle, "activations", "peak_memory") == [8 * 64, 11 * 64 + 2]
    assert not result.case(cycle)["notes"]
    assert predicted(result, growing, "activations") == [16 * 64]
    assert "still had new shapes after 16 steps" in result.case(growing)["notes"][0]


def test_what_was_assumed_is_said(result):
    assert "cudnn.benchmark" in result.case("tuned")["notes"][0]
    assert result.case("compiled")["notes"] == [
        "predicted without the fusion of compiled operators"
    ]
    assert "made up" in result.case("by_hand")["notes"][0]
    assert result.case("teardown")["notes"] == ["put nothing on the device"]
    assert result.case("teardown")["outcome"] == "ok"


def test_a_prediction_is_labelled_and_never_scored_stored_or_a_baseline(folder, result):
    assert "Predicted memory" in result.out
    assert "Score" not in result.out + folder.read("dry.md")
    assert "A dry run" in folder.read("dry.md")
    names = {name for case in result.cases for name in result.properties(case)}
    assert "gpubench.predicted_memory_mib" in names
    assert not names & {"gpubench.perf", "gpubench.score", "gpubench.peak_memory_mib"}
    assert not (folder.path / ".gpubench").exists()
    folder.write("dry.json", result.json_text)
    assert "is a dry run" in refusal(folder.pytest("--gpubench-compare=dry.json"))


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--gpubench-batch-size=auto", "a dry run measures nothing"),
        ("--gpubench-memory-limit=500MiB", "leaves nothing beside a GPU's context"),
    ],
)
def test_what_makes_no_sense_in_a_dry_run_is_refused(folder, option, cause):
    assert cause in refusal(folder.pytest(*DRY, option))


def test_a_limit_too_small_for_nccl_is_refused_only_for_a_job_of_several_gpus(project):
    project.bench("""
        @pytest.mark.gpubench(gpus=[1, 2])
        def test_a(gpubench):
            gpubench(print)
    """)
    options = ("--gpubench-dry-run", "--gpus=2", "--gpubench-memory-limit=2GiB")
    assert "context and NCCL take in a[fp32-bs1-2gpu]" in refusal(project.pytest(*options))
    assert len(project.collect(*options, "-k", "1gpu").ids) == 1


def test_a_sample_of_the_suite_at_its_full_size(project):
    project.env["GPUBENCH_CACHE_DIR"] = str(project.path / "cache")
    sample = (
        "(convnext and [fp16 and 1gpu) or llava or simple_gpt or debug-selective-eager or 01-fp32"
    )
    options = ("-k", sample, "--gpubench-memory-limit=46068MiB", "--rootdir=.")
    result = project.run(ROOT / "benches", *DRY, *options)
    fits = {
        name.partition("[")[0]: case["prediction"]["fits"] for name, case in result.cases.items()
    }
    assert fits.pop("llava") is False
    assert fits == dict.fromkeys(
        ["convnext_large", "simple_gpt", "llama3_pretrain", "vit_ladder"], True
    )
    # What milabench recorded on an L40S, and what the ladder's author published.
    assert sum(predicted(result, "convnext_large", "peak_memory", "context")) == pytest.approx(
        26866, rel=0.1
    )
    assert predicted(result, "vit_ladder", "peak_memory") == [
        pytest.approx(26.79e9 / 2**20, rel=0.1)
    ]
