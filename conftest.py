"""Shared by benches/ and tests/."""

import pytest

pytest_plugins = ["pytester"]


def pytest_configure(config):
    if not config.pluginmanager.has_plugin("gpubench"):
        raise pytest.UsageError("pytest-gpubench is not installed here: pip install -e '.[all]'")
