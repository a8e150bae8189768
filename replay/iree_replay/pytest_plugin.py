"""Collects `*.ireebundle` files as tests when `--replay-device` is given.

pytest loads this in every run of the environment, so it imports nothing else until it is needed.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("iree-replay")
    group.addoption(
        "--replay-device",
        action="append",
        metavar="URI",
        help="replay each *.ireebundle file as a test on this device (repeatable)",
    )
    group.addoption(
        "--replay-timeout",
        type=float,
        metavar="SECONDS",
        help="fail a bundle whose call takes longer than this on the device",
    )
    group.addoption(
        "--replay-time-limit",
        type=float,
        metavar="SECONDS",
        help="fail a bundle that takes longer than this in all, compiling included",
    )


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> BundleFile | None:
    # As `run` does, this leaves out hidden files, such as the `._NAME` that macOS adds.
    is_bundle = file_path.suffix.lower() == ".ireebundle" and not file_path.name.startswith(".")
    if is_bundle and parent.config.getoption("replay_device"):
        return BundleFile.from_parent(parent, path=file_path)
    return None


class BundleFile(pytest.File):
    def collect(self) -> Iterator[ReplayItem]:
        for device in dict.fromkeys(self.config.getoption("replay_device")):
            yield ReplayItem.from_parent(self, name=device)


class ReplayItem(pytest.Item):
    """One bundle on the device that the item is named for. It passes only on a match."""

    def runtest(self) -> None:
        from iree_replay.options import Judging, Running
        from iree_replay.report.phrases import account
        from iree_replay.report.text import printable
        from iree_replay.workflows.matrix.cells import run_cell
        from iree_replay.workflows.matrix.executors import Local, Task

        timeout, limit = map(self.config.getoption, ("replay_timeout", "replay_time_limit"))
        running = Running(self.name, timeout=timeout, time_limit=limit)
        cell = run_cell(Task(self.path, running, Judging()), self.path.name, Local())
        if cell.verdict != "match":
            lines = "\n".join(map(printable, account(cell)))
            pytest.fail(f"{cell.verdict}: {lines}", pytrace=False)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        from iree_replay.errors import Error

        if isinstance(excinfo.value, Error):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        # A mark that skips the item needs a line.
        return self.path, 0, f"{self.path.name} on {self.name}"
