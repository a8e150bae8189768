"""`record` and `prepare`, which start a child process, and `show`. Imports nothing heavy."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from iree_replay.drift.contents import Contents, DispatchDetail
from iree_replay.options import Invocation, Keeping, Running
from iree_replay.workflows.child import ChildDiedError, OnStep, Supervisor
from iree_replay.workflows.sealing import OPENED, seal_after


@dataclass(frozen=True)
class Recorded:
    contents: Contents
    # What `iree-run-module` would print: the results, and the allocator's statistics.
    printed: str = ""
    statistics: str = ""


def record(
    path: Path,
    invocation: Invocation,
    running: Running,
    keeping: Keeping,
    on_step: OnStep | None = None,
) -> Recorded:
    """A crash or a timeout is no error here: the bundle's contents tell of it."""
    with Supervisor(running.timeout, on_step, path if keeping.force else None) as supervisor:
        try:
            arguments = path, invocation, running, keeping
            recorded: Recorded = supervisor.run(
                "record_job:record", *arguments, python=running.build.python
            )
            return recorded
        except ChildDiedError as died:
            if supervisor.milestone != OPENED or not seal_after(path, died.status, str(died)):
                raise
        except KeyboardInterrupt:
            if supervisor.milestone == OPENED:
                seal_after(path, "interrupted", "it was interrupted")
            raise
    return Recorded(show(path))


def prepare(
    path: Path,
    invocation: Invocation,
    running: Running,
    keeping: Keeping,
    on_step: OnStep | None = None,
) -> Contents:
    with Supervisor(None, on_step, path if keeping.force else None) as supervisor:
        arguments = path, invocation, running, keeping
        contents: Contents = supervisor.run(
            "record_job:prepare", *arguments, python=running.build.python
        )
        return contents


def show(path: Path, *, whole: bool = False) -> Contents:
    from iree_replay.bundle.reader import BundleReader
    from iree_replay.drift.summary import contents_of

    with BundleReader(path) as bundle:
        return contents_of(bundle, whole=whole)


def show_dispatch(path: Path, ordinal: int) -> DispatchDetail:
    from iree_replay.bundle.reader import BundleReader
    from iree_replay.drift.summary import detail_of

    with BundleReader(path) as bundle:
        return detail_of(bundle, ordinal)
