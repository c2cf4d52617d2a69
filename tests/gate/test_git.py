import shlex

import pytest

from pytest_gpubench.gate.git import commit_of, export, how_to_get, resolve
from tests.gate.projects import commit, git, snapshot


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    folder = tmp_path_factory.mktemp("remote")
    commit(folder)
    git(folder, "tag", "--annotate", "--message=First", "v1.0")
    commit(folder)
    git(folder, "switch", "--create", "2.5-release")
    commit(folder)
    git(folder, "tag", "aside")
    git(folder, "switch", "--create", "feature", "main")
    (folder / "file").touch()
    commit(folder)
    commit(folder)
    return folder


@pytest.mark.parametrize("depth", [["--depth=1"], ["--single-branch"]])
@pytest.mark.parametrize(
    "ref",
    [
        *("main", "origin/main", "origin/main~1", "main^", "HEAD~2", "v1.0", "2.5-release"),
        *("refs/remotes/origin/main", "refs/tags/v1.0", "FULL", "SHORT"),
    ],
)
def test_the_command_in_the_message_gets_the_commit(remote, tmp_path, depth, ref):
    full = git(remote, "rev-parse", "aside")
    ref = {"FULL": full, "SHORT": full[:8]}.get(ref, ref)
    git(tmp_path, "clone", "--no-tags", *depth, remote.as_uri(), ".")
    git(tmp_path, "switch", "--detach")
    if resolve(tmp_path, ref) is None:
        message = how_to_get(tmp_path, ref)
        assert ("shallow clone" in message) == (depth == ["--depth=1"])
        git(tmp_path, *shlex.split(message.rpartition(": git ")[2]))
    assert resolve(tmp_path, ref) == git(remote, "rev-parse", ref.split("origin/")[-1] + "^0")


def test_a_ref_is_never_an_option_or_shell_text(remote, tmp_path):
    git(tmp_path, "clone", remote.as_uri(), ".")
    assert commit_of(tmp_path, "--all") is None
    assert "fetch" not in how_to_get(tmp_path, "--all")
    assert how_to_get(tmp_path, "origin/a;b").endswith(" origin '+a;b:refs/remotes/origin/a;b'")
    assert "merge-base" in how_to_get(tmp_path, "main...HEAD")


def test_an_export_is_the_whole_commit_and_changes_nothing(project, tmp_path):
    tree, library, copy = project.path, tmp_path / "library", tmp_path / "copy"
    project.write("../library/version", "1").write("../outside/data", "far")
    commit(library)
    project.write("kept", "old").write("sparse/file", "old").write(".gitignore", "*.bin\n*.pyc")
    project.write(".gitattributes", "kept export-ignore")
    (tree / "far").symlink_to("../outside")
    commit(tree)
    git(tree, "submodule", "add", str(library), "library")
    base = commit(tree)
    project.write("library/version", "2").write("kept", "new").write("added", "new")
    commit(tree / "library")
    commit(tree)
    git(tree, "sparse-checkout", "set", "--skip-checks", "library")
    project.write("weights.bin", "ignored").write("stale.pyc", "").write("untracked", "")
    before = snapshot(tree)

    export(tree, base, copy / "deeper")

    assert snapshot(tree) == before
    read = {"kept": "old", "sparse/file": "old", "library/version": "1", "far/data": "far"}
    for name, text in {**read, "weights.bin": "ignored"}.items():
        assert (copy / "deeper" / name).read_text() == text
    assert not any(
        (copy / "deeper" / name).exists() for name in ("added", "untracked", "stale.pyc")
    )
