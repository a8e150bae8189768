"""Where a matrix's cells run. Each is the same call of `replay`, here or on a Dask worker."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from iree_replay.drift.findings import Report
from iree_replay.errors import Error
from iree_replay.options import Judging, Level, Running
from iree_replay.workflows.replayer import replay


@dataclass(frozen=True)
class Task:
    bundle: Path
    running: Running
    judging: Judging
    level: Level | None = None
    trace_operands: bool = False


@dataclass(frozen=True)
class Outcome:
    result: Report | Error
    worker: str | None = None


class Executor(Protocol):
    # How many tasks to hand it at once, unless the user says otherwise.
    jobs: int

    def run(self, task: Task) -> Outcome:
        """Blocks until the task is done. It is called from several threads."""


class Local:
    # Cells that share a device also share its memory, and slow each other towards a timeout.
    jobs = 1

    def run(self, task: Task) -> Outcome:
        try:
            report = replay(
                task.bundle,
                task.running,
                task.judging,
                level=task.level,
                trace_operands=task.trace_operands,
            )
        except Error as error:
            return Outcome(error)
        return Outcome(report)
