"""Fingerprints of the code that a case ran."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from pathlib import Path


def fingerprints(files: Iterable[str], root: Path) -> dict[str, str]:
    """By path, relative to `root` where the file is under it."""
    paths = {root / file for file in files}
    names = {str(p.relative_to(root) if p.is_relative_to(root) else p): p for p in paths}
    return {name: _digest(path) for name, path in sorted(names.items())}


def _digest(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    except OSError:
        return "absent"
