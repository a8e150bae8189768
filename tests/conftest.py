"""What every test shares: a compile cache of the suite's own, and the rule for Vulkan."""

import functools
import os
import subprocess
import sys

import pytest

_OPEN_DEVICES_HERE = {"test_blame", "test_capture_fences", "test_capture_levels", "test_recorder"}


def pytest_configure(config):
    os.environ.setdefault("IREE_REPLAY_CACHE", str(config.rootpath / ".pytest_cache" / "compiled"))


def pytest_runtest_setup(item):
    if _has(item, "vulkan") and not _has_vulkan():
        reason = "no Vulkan driver here; on Debian, install mesa-vulkan-drivers and libvulkan1"
        # CI installs the driver, so there a skip would hide a broken set-up.
        (pytest.fail if os.environ.get("IREE_REPLAY_TEST_ALL") else pytest.skip)(reason)


def pytest_collection_modifyitems(items):
    # The longest test goes first, for balance. Those that open lavapipe in pytest's own process go
    # last: from then on it spins two threads until that process ends.
    def rank(item):
        inside = _has(item, "vulkan") and item.path.stem in _OPEN_DEVICES_HERE
        return -1 if _has(item, "model") else inside

    items.sort(key=rank)


def _has(item, marker):
    return item.get_closest_marker(marker) is not None


@functools.cache
def _has_vulkan():
    probe = "import iree.runtime as rt; rt.get_device('vulkan')"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
