"""`extract`: a replay, then a repro of what it found. The work runs in child processes."""

from __future__ import annotations

import dataclasses
import os
import shutil
import tempfile
from pathlib import Path

from iree_replay.drift.extraction import Extraction
from iree_replay.errors import UsageError, WriteError
from iree_replay.options import Judging, Running
from iree_replay.report import repro
from iree_replay.workflows import replayer
from iree_replay.workflows.child import ChildDiedError, OnStep, Supervisor

README = "README.md"


def extract(
    bundle: Path,
    folder: Path,
    running: Running,
    judging: Judging,
    *,
    dispatch: int | None = None,
    device_given: bool = False,
    force: bool = False,
    on_step: OnStep | None = None,
) -> Extraction:
    """Nothing reaches `folder` before the whole repro is made."""
    _check_destination(folder, force)
    with Supervisor(running.timeout, on_step) as supervisor:
        only_device = supervisor.run("extract.job:check", bundle, dispatch)
        if only_device and not device_given:
            running = dataclasses.replace(running, device=only_device)
        replayed, draft = supervisor.scratch / "replay.ireebundle", supervisor.scratch / "repro"
        job = replayer.Replay(bundle, running, judging, replayed, False, False, None, False)
        report = replayer.supervise(supervisor, job)
        draft.mkdir()
        made: Extraction = supervisor.run("extract.job:write", job, report, dispatch, draft)
        files = sorted([*(each.name for each in draft.iterdir()), README])
        python = running.build.python if made.side == "replayed" else None
        try:
            made = supervisor.run("extract.job:attempt", job, report, made, draft, python=python)
        except ChildDiedError as died:
            # The script is a process of its own, so only a hang of the program ends up here.
            made = dataclasses.replace(made, fails=died.status == "timeout" or None)
            made = made.warn(f"When the repro was tried, {died}.")
        made = dataclasses.replace(made, folder=str(folder), files=files)
        with (draft / README).open("w", encoding="utf-8", errors="replace") as stream:
            repro.write_readme(made, report, stream)
        _check_destination(folder, force)
        if others := _publish(draft, files, folder):
            made = made.warn(
                f"{folder} also holds files that are no part of this repro, such as {min(others)}."
            )
    return made


def _check_destination(folder: Path, force: bool) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder; give -o a new folder's name")
    if not folder.absolute().parent.is_dir():
        raise UsageError(f"cannot write {folder}: there is no folder {folder.parent}")
    if folder.is_dir() and any(folder.iterdir()) and not force:
        raise UsageError(f"{folder} is not empty; give --force to write over the files in it")


def _publish(draft: Path, files: list[str], folder: Path) -> set[str]:
    """Returns the names of what else the folder holds, which stays."""
    existed = folder.is_dir()
    if blocked := next((name for name in files if (folder / name).is_dir()), None):
        raise UsageError(f"{folder / blocked} is a folder; move it, or give -o another folder")
    try:
        # A copy can fail half-way, and a rename within one file system cannot.
        beside = folder if existed else folder.parent
        with tempfile.TemporaryDirectory(prefix=".iree-replay-", dir=beside) as near:
            ready = Path(near, "repro")
            ready.mkdir()
            for name in files:
                shutil.move(draft / name, ready / name)
            if existed:
                for name in files:
                    (ready / name).replace(folder / name)
            else:
                ready.rename(folder)
    except OSError as error:
        raise WriteError(f"cannot write {folder}: {error.strerror}") from None
    return {each.name for each in folder.iterdir()} - set(files)
