"""Finishing the bundle of a child that died. Imports nothing heavy until it has to."""

from __future__ import annotations

import os
import zlib
from pathlib import Path
from typing import Literal

from iree_replay.errors import DamagedBundleError

# The milestone of a job that has created its bundle.
OPENED = "opened"


def set_aside(path: Path) -> Path:
    """Where the file that `--force` replaces waits until something is recorded."""
    # The whole name might leave no room for more.
    return path.with_name(f".{path.name[:40]}.{zlib.crc32(os.fsencode(path.name)):08x}.old")


def seal_after(
    path: Path, status: Literal["crashed", "timeout", "interrupted"], message: str
) -> bool:
    """Whether there is a bundle to read. If not, any older file is back in its place."""
    from iree_replay.bundle.reader import BundleReader
    from iree_replay.bundle.records import Ending
    from iree_replay.bundle.recover import seal

    old = set_aside(path)
    if status == "interrupted" and os.path.lexists(old):
        old.replace(path)  # No call began, and unlike a crash, this says nothing of the program.
        return False
    try:
        seal(path, Ending(status, message))
        with BundleReader(path) as bundle:
            began = bool(bundle.passes)
    except DamagedBundleError:
        began = False
    if began:
        old.unlink(missing_ok=True)
    elif os.path.lexists(old):
        old.replace(path)
    else:
        path.unlink()
    return began
