"""Run the gate on counted work on public commits that fixed or caused a GPU slowdown.

    python scripts/real_commits.py CLONES [HASH ...] 2> pytest.log

CLONES is a folder with your own clone of each repository, under the repository's name, such as
CLONES/nanoGPT. The script only reads the clones, and fetches and builds nothing. It imports their
code from a temporary copy, where the faster side is HEAD and the slower side is the working tree.
So the right verdict is always `regressed`. The benchmarks are in scripts/real.

The table has every commit that was tried. The exit code is 1 if the gate sees fewer than 3.
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from counted_gate import commit_all, explanation, run_gate, verdict

BENCHMARKS = Path(__file__).with_name("real")
TARGET = 3


@dataclass(frozen=True)
class Commit:
    repository: str
    hash: str
    effect: Literal["fixed", "caused"]
    slowdown: str
    source: str
    """The file or folder of the repository that the benchmark imports."""
    benchmark: str

    @property
    def project(self) -> str:
        return self.repository.partition("/")[2]


COMMITS = [
    Commit(
        "karpathy/nanoGPT",
        "ae06d0b15a9111cbe2ce66b0f1be9ae29c1ecbbe",
        "fixed",
        "plain attention in place of flash attention",
        "model.py",
        "bench_nanogpt.py::test_train",
    ),
    Commit(
        "karpathy/nanoGPT",
        "77e7e04c2657846ddf30c1ca2dd9f7cbb93ddeab",
        "fixed",
        "a vocabulary that is no multiple of 64",
        "model.py",
        "bench_nanogpt.py::test_train",
    ),
    Commit(
        "Lightning-AI/litgpt",
        "ed1314f62584f1d5d66f0e413703685f7f06434d",
        "fixed",
        "a mask that rules out flash attention",
        "lit_parrot",
        "bench_litgpt.py::test_train",
    ),
    # Its message does not mention the sync. The next row's commit removes it as one.
    Commit(
        "Lightning-AI/litgpt",
        "7b867e96cc4215144b34c9e756b79a36e9209fc6",
        "caused",
        "a sync in the chunked loss",
        "lit_gpt",
        "bench_litgpt.py::test_chunked_loss",
    ),
    Commit(
        "Lightning-AI/litgpt",
        "47806045a376cd4dbf48d6bfc41c97659239de4d",
        "fixed",
        "syncs in LoRA and the chunked loss",
        "litgpt",
        "bench_litgpt.py::test_lora",
    ),
    Commit(
        "huggingface/diffusers",
        "8ae8008b0d096d2b093f5b7c660715a93f74f17a",
        "fixed",
        "a causal mask filled row by row",
        "src/diffusers",
        "bench_diffusers.py::test_hunyuan_encoder",
    ),
    Commit(
        "huggingface/diffusers",
        "9f3c0fdcd859905c2c13ec47f10eb0250d2576ac",
        "fixed",
        "a graph break in the VAE's decoder",
        "src/diffusers",
        "bench_diffusers.py::test_compiled_decoder",
    ),
    Commit(
        "huggingface/diffusers",
        "ebaa18714715daaa12c9e51944edfa16ec2218f1",
        "fixed",
        "syncs from boolean indexing in LTX2's connector",
        "src/diffusers",
        "bench_diffusers.py::test_ltx2_connector",
    ),
    Commit(
        "kornia/kornia",
        "5877e7c683559c3221badef4540d774e2af00ff4",
        "fixed",
        "a 2-D convolution with a separable kernel",
        "kornia",
        "bench_kornia.py::test_elastic",
    ),
    Commit(
        "kornia/kornia",
        "922507989ddb86aab1bbc56fd0dac119ec2ffe18",
        "fixed",
        "channels shuffled image by image",
        "kornia",
        "bench_kornia.py::test_channel_shuffle",
    ),
    Commit(
        "kornia/kornia",
        "44c44b05bd45f7e6ad947d39e46e55a767091a37",
        "fixed",
        "a histogram and syncs for each plane",
        "kornia",
        "bench_kornia.py::test_equalize",
    ),
]


def export(clone: Path, revision: str, source: str, root: Path) -> None:
    """Replace `source` under `root` with its version at `revision`."""
    if (root / source).is_dir():
        shutil.rmtree(root / source)
    command = ["git", "archive", revision, source]
    archive = subprocess.run(command, cwd=clone, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-xm"], cwd=root, input=archive, check=True)


def prepare(commit: Commit, clone: Path, root: Path) -> None:
    """Commit the faster side in `root`, and leave the slower side in the working tree."""
    parent = f"{commit.hash}^"
    faster, slower = (commit.hash, parent) if commit.effect == "fixed" else (parent, commit.hash)
    (root / "pytest.ini").write_text(f"[pytest]\npythonpath = {Path(commit.source).parent}\n")
    shutil.copy(BENCHMARKS / commit.benchmark.partition("::")[0], root)
    export(clone, faster, commit.source, root)
    commit_all(root)
    export(clone, slower, commit.source, root)


def gate(commit: Commit, clones: Path) -> tuple[str, str]:
    """Return the verdict on one commit, and its first cause or its reason."""
    clone = clones / commit.project
    if not clone.is_dir():
        return "not run", f"Clone https://github.com/{commit.repository} to {clone}."
    with tempfile.TemporaryDirectory() as folder:
        prepare(commit, clone, Path(folder))
        cases = run_gate(Path(folder), commit.benchmark, "--gpus=1")
    if not cases:
        return "not run", "pytest ran no case. Its output is on stderr."
    return verdict(cases[0]), explanation(cases[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=Path)
    parser.add_argument("hashes", nargs="*", default=[""], help="their first digits (default: all)")
    args = parser.parse_args()
    commits = [commit for commit in COMMITS if commit.hash.startswith(tuple(args.hashes))]
    if not commits:
        parser.error(f"no commit in the table starts with {' or '.join(args.hashes)}")
    seen = 0
    for commit in commits:
        found, why = gate(commit, args.clones)
        print(f"{commit.repository} {commit.hash[:8]} {commit.effect} {commit.slowdown}: {found}")
        if why:
            print(f"    {why}")
        if found == "regressed":
            seen += 1
    print(f"\nThe gate sees {seen} of {len(commits)} commits.")
    return 0 if seen >= min(TARGET, len(commits)) else 1


if __name__ == "__main__":
    sys.exit(main())
