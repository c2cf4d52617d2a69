"""Copies a commit into a folder. It only reads the repository: no worktree, stash or index."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from pytest_gpubench.base.errors import UserError

# A hook or another tool may have set these for a repository that is not the one meant.
_LOCATING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
_PLAIN = (
    "core.fsmonitor=false",
    "core.hooksPath=/dev/null",
    "core.sparseCheckout=false",
    "core.splitIndex=false",
    "index.sparse=false",
)
_SUBMODULE_MODE, _SYMLINK_MODE = "160000", "120000"
_CACHES = re.compile(r"(^|/)(__pycache__|\.gpubench|\.(pytest|mypy|ruff)_cache)(/|$)|\.pyc$")


@dataclass(frozen=True)
class Logged:
    hash: str
    parents: tuple[str, ...]
    """Empty for a first commit, and where a shallow clone ends."""
    subject: str


def top_of(folder: Path) -> Path:
    return Path(_git(folder, "rev-parse", "--show-toplevel")).resolve()


def commit_of(tree: Path, ref: str) -> str | None:
    try:
        named = _git(tree, "rev-parse", "--verify", "--end-of-options", ref)
        return _git(tree, "rev-parse", "--verify", "--end-of-options", f"{named}^{{commit}}")
    except UserError:
        return None


def resolve(tree: Path, ref: str) -> str | None:
    """The ref's commit. As in `git switch`, a branch that only the remote has will do."""
    remote = _remote(tree)
    return commit_of(tree, ref) or (commit_of(tree, f"{remote}/{ref}") if remote else None)


def how_to_get(tree: Path, ref: str) -> str:
    """Why the clone does not have this commit, and the command that fetches it."""
    if ".." in ref:
        return f"{ref} is a range; for the fork point, give $(git merge-base BRANCH HEAD)"
    shallow = is_shallow(tree)
    clone = "shallow clone" if shallow else "clone"
    problem = f"this {clone} has no commit {ref}"
    name, remote = re.split(r"[~^]", ref)[0], _remote(tree)
    if not remote or name.startswith("-") or (resolve(tree, name) and not shallow):
        return f"{problem}. These are the ones that it has: git log --oneline --all"
    named, _, branch = name.removeprefix("refs/remotes/").partition("/")
    unshallow = ["--unshallow"] if shallow else []
    depth = ["--depth=1"] if shallow and name == ref else unshallow
    if branch and named in _git(tree, "remote").split():
        fetch = [*depth, named, f"+{branch}:refs/remotes/{named}/{branch}"]
    elif re.fullmatch(r"[0-9a-f]{40,}", name):
        fetch = [*depth, remote, name]
    elif name.startswith("refs/"):
        fetch = [*depth, remote, f"{name}:{name}"]
    else:
        # The name may be a branch, a tag or the start of a hash.
        everything = f"+refs/heads/*:refs/remotes/{remote}/*"
        fetch = [*unshallow, "--tags", remote, everything]
    return f"{problem}. If the remote has it, this gets it: {shlex.join(['git', 'fetch', *fetch])}"


def is_shallow(tree: Path) -> bool:
    return _git(tree, "rev-parse", "--is-shallow-repository") == "true"


def log(tree: Path, base: str, head: str) -> list[Logged]:
    """The commits that `head` has and `base` has not, each after its parents."""
    order = ("--topo-order", "--reverse")
    form = ("-z", "--no-show-signature", "--encoding=UTF-8", "--format=%H %P%n%s")
    found = []
    for entry in _git(tree, "log", *order, *form, head, f"^{base}", "--").split("\0"):
        if entry:
            hashes, _, subject = entry.partition("\n")
            commit, *parents = hashes.split()
            found.append(Logged(commit, tuple(parents), subject))
    return found


def merge_base(tree: Path, one: str, other: str) -> str | None:
    """The newest commit that both have; None if their histories are unrelated."""
    try:
        return _git(tree, "merge-base", one, other)
    except UserError:
        return None


def has_changes(tree: Path) -> bool:
    """Whether the working tree differs from HEAD, in more than caches and ignored files."""
    every = ("--no-renames", "--untracked-files=all", "--ignore-submodules=none")
    entries = _git(tree, "status", "--porcelain", "-z", *every).split("\0")
    return any(entry and not _CACHES.search(entry[3:]) for entry in entries)


def is_ignored(tree: Path, file: Path) -> bool:
    try:
        return bool(_git(tree, "check-ignore", "--", str(file)))
    except UserError:
        return False


def tracked_files(tree: Path) -> list[Path]:
    return [Path(name) for name in _git(tree, "ls-files", "-z").split("\0") if name]


def export(tree: Path, commit: str, folder: Path) -> None:
    """Copy a commit and its submodules, with links to what git ignores: data, generated files."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        _git(tree, "read-tree", commit, index=f"{scratch}/index")
        _git(tree, "checkout-index", "--all", f"--prefix={folder}/", index=f"{scratch}/index")
    for entry in _git(tree, "ls-tree", "-r", "-z", commit).split("\0"):
        about, _, name = entry.partition("\t")
        if about.startswith(_SUBMODULE_MODE) and (tree / name / ".git").exists():
            wanted = about.split()[2]
            if not commit_of(tree / name, wanted):
                fetch = shlex.join(["git", "-C", str(tree / name), "fetch", "origin", wanted])
                raise UserError(f"the submodule {name} lacks the base's commit. Run: {fetch}")
            export(tree / name, wanted, folder / name)
        elif about.startswith(_SYMLINK_MODE) and (folder / name).is_symlink():
            _mend_link(Path(name), tree, folder)
    ignored = _git(tree, "ls-files", "-z", "-o", "-i", "--exclude-standard", "--directory")
    for name in ignored.split("\0"):
        if not name or _CACHES.search(name):
            continue
        link = folder / name
        if not (os.path.lexists(link) or _is_blocked(link, folder)):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(_target_for_ignored(Path(name), tree, folder))


def _remote(tree: Path) -> str | None:
    remotes = _git(tree, "remote").split()
    return "origin" if "origin" in remotes else next(iter(remotes), None)


def _mend_link(name: Path, tree: Path, folder: Path) -> None:
    """Mend a link of the commit that would point to the wrong place from the copy.

    A relative link that leaves the repository, as to a data set, would point nowhere. An absolute
    link into the repository would point to the working tree.
    """
    link = folder / name
    written = link.readlink()
    target = Path(os.path.normpath(tree / name.parent / written))
    if not target.is_relative_to(tree):
        link.unlink()
        link.symlink_to(target)
    elif written.is_absolute() and os.path.lexists(folder / target.relative_to(tree)):
        link.unlink()
        link.symlink_to(folder / target.relative_to(tree))


def _target_for_ignored(name: Path, tree: Path, folder: Path) -> Path:
    """What git ignores is shared, except for a link to something that the commit has."""
    real = Path(os.path.realpath(tree / name))
    if real.is_relative_to(tree) and os.path.lexists(folder / real.relative_to(tree)):
        return folder / real.relative_to(tree)
    return tree / name


def _is_blocked(link: Path, folder: Path) -> bool:
    parents = (parent for parent in link.parents if parent.is_relative_to(folder))
    return any(parent.is_symlink() or parent.is_file() for parent in parents)


def _git(folder: Path, *args: str, index: str | None = None) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in _LOCATING}
    if index:
        environment["GIT_INDEX_FILE"] = index
    settings = (word for setting in _PLAIN for word in ("-c", setting))
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *settings, *args],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
    except OSError as error:
        raise UserError(f"cannot run git: {error.strerror}") from error
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").split()).removeprefix("fatal: ")
        raise UserError(f"git {args[0]} failed in {folder}: {said}")
    return os.fsdecode(done.stdout).removesuffix("\n")
