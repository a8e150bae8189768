"""Making a sound bundle of one that was cut short or damaged, without hiding what it lost."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from iree_replay.bundle import frames
from iree_replay.bundle import records as r
from iree_replay.bundle.copying import copying
from iree_replay.bundle.index import Index, open_frames, scan_index, stored_index
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.salvage import Salvage
from iree_replay.bundle.writer import BundleWriter, check_destination
from iree_replay.errors import DamagedBundleError


@dataclass(frozen=True)
class Recovery:
    """What the new bundle holds, and what the old one lost."""

    call_count: int
    dispatch_count: int
    lost: tuple[str, ...]
    schema: int = 1


def seal(path: Path, ending: r.Ending) -> None:
    """Finishes, in place, a bundle whose writer died. Leaves a sealed one as it is."""
    with BundleReader(path) as reader:
        index = reader.index
    if index.sealed:
        return
    if index.holes:
        # A new index would list only what survives, and the bundle would look whole.
        raise DamagedBundleError(f"{path} is damaged, not just cut; use `iree-replay recover`")
    BundleWriter(path, unbuffered=True, resume=index).close(ending)


def recover(source: Path, destination: Path, *, force: bool = False) -> Recovery:
    """Copies all that can be trusted. Each loss is also a note in the new bundle."""
    check_destination(destination, force)
    index, holes = _survey(source)
    with BundleReader(source, index, salvage=True) as reader:
        salvage = Salvage(reader, holes)
        with copying(reader, destination, reader.ending or r.Ending("cut"), salvage.sound) as copy:
            copy.metadata(reader.header, *reader.notes, *salvage.metadata)
            for scope, finished in salvage.scopes:
                end = salvage.end(scope) if finished else None
                copy.scope(scope.key, scope.begin, salvage.dispatches(scope), end)
            lost = salvage.losses()
            copy.metadata(*(r.Note(f"lost: {what}", incomplete=True) for what in lost))
    with BundleReader(destination) as reader:
        calls = sum(scope.call is not None for scope in reader.live)
        return Recovery(calls, reader.dispatch_count, lost)


def _survey(path: Path) -> tuple[Index, list[range]]:
    """Every frame that is known to have been there, and the holes that nothing accounts for."""
    file = open_frames(path, salvage=True)
    try:
        scanned = scan_index(file)
        rows = np.frombuffer(scanned.rows, frames.ROW)
        try:
            listed = np.frombuffer(stored_index(file).rows, frames.ROW)
        except DamagedBundleError:
            return Index(scanned.rows, scanned.end, sealed=True), scanned.holes
    finally:
        os.close(file.descriptor)
    # The stored index still says what stood in each gap.
    edges = np.array([(gap.start, gap.stop) for gap in scanned.gaps], np.uint64).reshape(-1)
    in_gap = np.searchsorted(edges, listed["offset"], side="right") % 2 == 1
    rows = np.concatenate([rows, listed[in_gap]])
    rows = rows[np.argsort(rows["offset"])]
    return Index(bytearray(rows.tobytes()), scanned.end, sealed=True), []
