import subprocess
import sys

import pytest

from benches import test_transformers as transformers
from benches import test_vision as vision
from tests.project import ROOT
from tests.published import TABLES

# Each case at its full size on four devices, and its row in milabench's table.
ROWS = {
    **{f"matmul[{p}-bs20-1gpu]": p for p in ("fp32", "tf32", "fp16", "bf16")},
    **{f"bert[{p}-bs32-1gpu]": f"bert-{p}" for p in ("fp32", "tf32", "fp16", "tf32-fp16")},
    **{
        f"convnext_large[{p}-bs128-1gpu]": f"convnext_large-{p}"
        for p in ("fp32", "tf32", "fp16", "tf32-fp16")
    },
    "resnet50[tf32-fp16-bs256-1gpu]": "resnet50",
    "resnet50_noio[tf32-fp16-bs256-1gpu]": "resnet50-noio",
    "resnet152_ddp[bf16-bs256-4gpu]": "resnet152-ddp-gpus",
    "regnet_y_128gf[tf32-fp16-bs64-1gpu]": "regnet_y_128gf",
    "focalnet[bf16-bs128-1gpu]": "focalnet",
    "t5[tf32-fp16-bs16-1gpu]": "t5",
    "reformer[tf32-fp16-bs32-1gpu]": "reformer",
    "whisper[tf32-fp16-bs64-1gpu]": "whisper",
    "llm_lora[bf16-true-bs8-1gpu]": "llm-lora-single",
    "llm_lora[bf16-true-bs8-4gpu]": "llm-lora-ddp-gpus",
    "llm_lora_mp[bf16-true-bs8-4gpu]": "llm-lora-mp-gpus",
    "llm_full_mp[bf16-true-bs2-4gpu]": "llm-full-mp-gpus",
    "llama[bf16-true-bs1-1gpu]": "llama",
    "llava[bf16-true-bs1-1gpu]": "llava-single",
}
OTHERS = {"llama3_pretrain", "simple_gpt"}
LADDERS = {"vit_ladder", "distilbert", "bigbird"}
# Compiling takes half a minute a case, and at the tiny size the two models differ only in this.
PRETRAINING = "not pretrain or (8b and eager) or 8b-selective or debug-selective-eager"


@pytest.fixture(scope="module")
def folder(new_project):
    project = new_project()
    project.env["GPUBENCH_CACHE_DIR"] = str(project.path / "cache")
    return project


@pytest.fixture(scope="module")
def result(folder):
    args = ("--gpus=2", "--gpubench-steps=2", "-p", "no:cacheprovider", f"--rootdir={folder.path}")
    # The ladders have tests of their own.
    chosen = ("-k", PRETRAINING, f"--ignore={ROOT / 'benches' / 'test_ladder.py'}")
    return folder.run(ROOT / "benches", *chosen, "--gpubench-count-flops", *args)


def test_every_benchmark_runs_at_the_tiny_size(folder, result):
    assert result.code == 0
    skipped = {case["precision"] for case in result.cases.values() if case["outcome"] != "ok"}
    assert skipped == {"tf32"}
    functions = {name.partition("[")[0] for name in result.cases}
    assert functions == {name.partition("[")[0] for name in ROWS} | OTHERS
    for name, case in result.cases.items():
        trains = not name.startswith(("matmul[", "llama[", "simple_gpt["))
        assert all(r["flops"] and bool(r["losses"]) == trains for r in case["replicas"])
    assert len(list((folder.path / "cache").glob("*/*/*.jpg"))) == 40


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("llama[fp32", 8),
        ("simple_gpt", 10),
        ("llama3_pretrain[bf16-bs2-2gpu-8b-none-eager", 2 * 2 * 16),
    ],
)
def test_a_step_counts_the_tokens_that_it_generated_or_read(result, name, tokens):
    assert set(result.replica(name)["samples"]["items"]) == {tokens}


def test_generation_reports_its_latencies(result):
    counts = {
        name: seen["count"] for name, seen in result.replica("llama[fp32")["observed"].items()
    }
    assert counts == {"first_token_ms": 2, "between_tokens_ms": 2 * 7}


def test_the_compiled_model_compiles_once(result):
    replica = result.replica("llama3_pretrain[bf16-bs2-2gpu-8b-selective-compiled")
    assert replica["compiled_steps"] == [1]


def test_the_weights_are_the_published_ones_and_collecting_imports_no_library(project):
    project.write(
        "spy.py",
        """
        import sys
        def pytest_collection_finish(session):
            assert not {"torch", "torchtune", "torchvision", "transformers"} & set(sys.modules)
            for item in session.items:
                print("\\nWEIGHT", item.name[5:], item.callspec.params["gpubench"].weight)
        """,
    )
    out = project.collect(ROOT / "benches", "-p", "spy", "--gpus=4", "--gpubench-size=full").out
    words = [line.split() for line in out.splitlines() if line.startswith("WEIGHT")]
    weights = {name: float(weight) for _, name, weight in words}
    assert weights.keys() >= ROWS.keys()
    assert {name.partition("[")[0] for name in weights.keys() - ROWS.keys()} >= OTHERS | LADDERS
    assert weights == {name: TABLES[ROWS[name]][0][3] if name in ROWS else 0 for name in weights}


@pytest.mark.parametrize(
    ("build", "millions"),
    [
        (lambda size: vision.resnet(vision.RESNET50, size), 25.6),
        (lambda size: vision.resnet(vision.RESNET152, size), 60.2),
        (vision.convnext_large, 197.8),
        (vision.regnet_y_128gf, 644.8),
        (vision.focalnet, 88.7),
        (transformers.bert, 109.5),
        (transformers.t5, 60.5),
        (transformers.reformer, 6.0),
        (transformers.whisper, 8.3),
    ],
)
def test_the_full_size_has_the_known_number_of_parameters(build, millions, monkeypatch):
    import torch

    # Constructors read the values of these, which the meta device does not have.
    for name in ("arange", "linspace", "tensor"):
        real = getattr(torch, name)
        monkeypatch.setattr(
            torch, name, lambda *a, real=real, **k: real(*a, **k | {"device": "cpu"})
        )
    with torch.device("meta"):
        model = build("full")
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 1) == millions


def test_generated_data_is_made_once_and_never_seen_half_done(tmp_path):
    script = """if True:
        import sys, time
        from benches.cache import cached_folder
        def fill(folder):
            print("made")
            (folder / "first").touch()
            time.sleep(0.3)
            (folder / "last").touch()
        assert sorted(p.name for p in cached_folder("data", fill).iterdir()) == ["first", "last"]
    """
    (tmp_path / "data.draft").mkdir()
    (tmp_path / "data.draft" / "left-by-a-killed-run").touch()
    options = {"cwd": ROOT, "env": {"GPUBENCH_CACHE_DIR": str(tmp_path)}, "stdout": subprocess.PIPE}
    runs = [subprocess.Popen([sys.executable, "-c", script], **options) for _ in range(4)]
    assert b"".join(run.communicate()[0] for run in runs) == b"made\n"
    assert [run.returncode for run in runs] == [0] * 4
