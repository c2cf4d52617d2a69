"""The hook that this plugin adds to pytest."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_gpubench.devices.backend import Backend


@pytest.hookspec
def pytest_gpubench_backend() -> Backend | None:
    """Give the back end of another accelerator. Its class must be importable."""
