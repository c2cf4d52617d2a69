"""Modules that a benchmark requires, and how to get one that is missing."""

from __future__ import annotations

import importlib.util

# Modules whose package has another name.
_PACKAGES = {"PIL": "pillow", "cv2": "opencv-python", "sklearn": "scikit-learn", "yaml": "pyyaml"}
# It does not ask for torchao, and its last release fails with a later one.
_PACKAGES["torchtune"] = "torchtune==0.6.1 torchao==0.15.0"


def is_missing(module: str) -> bool:
    """Looks at the top level only, since finding a submodule would import its package."""
    try:
        return importlib.util.find_spec(module.partition(".")[0]) is None
    except ValueError:
        return False  # Imported already, and made by hand.


def advice(module: str) -> str:
    top = module.partition(".")[0]
    package = _PACKAGES.get(top, top.replace("_", "-"))
    upgrade = "" if is_missing(module) else "--upgrade "
    return f"needs {module}: pip install {upgrade}{package}"
