"""Writing chosen records of one bundle into another, with just the bytes that they refer to."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from iree_replay.bundle import frames, links
from iree_replay.bundle import records as r
from iree_replay.bundle.frames import Kind, ScopeKey
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.writer import BundleWriter, unchanged
from iree_replay.errors import Error, UsageError, WriteError


class Copier:
    """`wanted` says which tensors' bytes to take along; the others must resolve by reference."""

    def __init__(
        self, source: BundleReader, writer: BundleWriter, wanted: Callable[[r.Digest], bool]
    ) -> None:
        self._source, self._writer, self._wanted = source, writer, wanted
        self._copied: set[r.Digest] = set()

    def metadata(self, *records: r.Metadata) -> None:
        for record in records:
            for digest, _ in links.embedded_by(record):
                self._blob(digest)
            self._tensors(record)
            self._writer.metadata(record)

    def scope(
        self, key: ScopeKey, begin: r.Begin, dispatches: Iterable[r.Dispatch], end: r.End | None
    ) -> None:
        self._tensors(begin)
        self._writer.begin(key, begin)
        for dispatch in dispatches:
            self._tensors(dispatch)
            self._writer.dispatch(key, dispatch)
        if end is not None:
            self._tensors(end)
            self._writer.end(key, end)

    def _tensors(self, record: r.Metadata | r.Begin | r.Dispatch | r.End) -> None:
        for ref in links.kept_by(record):
            if self._wanted(ref.digest):
                self._blob(ref.digest)

    def _blob(self, digest: r.Digest) -> None:
        if digest not in self._copied:
            self._copied.add(digest)
            self._writer.copy(digest, self._source.file, self._source.blobs.heads(digest))


@contextlib.contextmanager
def copying(
    source: BundleReader, destination: Path, ending: r.Ending, wanted: Callable[[r.Digest], bool]
) -> Iterator[Copier]:
    """`destination` appears only once it is whole and on disk, so it may be the source."""
    temporary = destination.with_name(f".iree-replay-{secrets.token_hex(6)}.partial")
    writer = None
    try:
        writer = BundleWriter(temporary)
        copier = Copier(source, writer, wanted)
        yield copier
        copier.metadata(*_left_behind(source))
        writer.close(ending)
        _publish(temporary, destination)
    except (WriteError, OSError) as error:
        raise unchanged(destination, error) from None
    except UsageError as error:
        raise UsageError(str(error).replace(str(temporary), str(destination))) from None
    finally:
        if writer is not None:
            with contextlib.suppress(Error):
                writer.close(r.Ending("cut"))
        with contextlib.suppress(OSError):
            temporary.unlink()


def _publish(temporary: Path, destination: Path) -> None:
    with temporary.open("rb") as file:
        os.fsync(file.fileno())
    if destination.is_file():
        shutil.copymode(destination, temporary)  # A private bundle stays private.
    temporary.replace(destination)


def _left_behind(source: BundleReader) -> list[r.Note]:
    """A newer version's frames may refer to anything, so they cannot be carried over."""
    rows = np.frombuffer(source.index.rows, frames.ROW)
    begins = rows["key"][rows["kind"] == Kind.BEGIN].tolist()
    if np.isin(rows["kind"], list(Kind)).all() and all(map(ScopeKey.unpack, begins)):
        return []
    return [r.Note("frames of a newer iree-replay were left out when this bundle was rewritten")]
