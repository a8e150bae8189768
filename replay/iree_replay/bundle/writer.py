"""Appending to a bundle. Compression and writes happen off the calling thread."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import numpy as np

from iree_replay.bundle import codec, frames, packing
from iree_replay.bundle.frames import Health, Kind, ScopeKey
from iree_replay.bundle.index import TRAILER_KEY, Index
from iree_replay.bundle.records import (
    Begin,
    Digest,
    Dispatch,
    End,
    Ending,
    Metadata,
    Stored,
    TensorRef,
)
from iree_replay.bundle.statistics import summarize
from iree_replay.errors import UsageError, WriteError
from iree_replay.values.tensor import Bytes, Tensor, Value

_QUEUE_BYTES = 32 << 20
_BATCH_DISPATCHES = 256
_BATCH_SECONDS = 0.05


def check_destination(path: Path, force: bool) -> None:
    if path.is_dir():
        raise UsageError(f"{path} is a folder; name a file to write")
    if not force and os.path.lexists(path):
        raise UsageError(f"{path} already exists; give --force to overwrite it")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")


class BundleWriter:
    """Safe to share between threads. Frames reach the file in the order they were given.

    Tensor bytes are not copied: they must stay as they are until `flush` returns.
    """

    def __init__(
        self,
        path: Path,
        *,
        force: bool = False,
        unbuffered: bool = False,
        compress: bool = True,
        elsewhere: Container[Digest] = (),
        resume: Index | None = None,
    ) -> None:
        """Creates the file or, with `resume`, goes on with one. Skips blobs held `elsewhere`."""
        self.path = path
        self._index = Index(bytearray(resume.rows), resume.end) if resume else Index()
        self._unbuffered, self._compress, self._elsewhere = unbuffered, compress, elsewhere
        self._known: set[Digest] = set()
        self._batches: dict[ScopeKey, list[Dispatch]] = {}
        self._queue: collections.deque[tuple[int, Callable[[], None]]] = collections.deque()
        self._queued_bytes = 0
        self._failure: BaseException | None = None
        self._closed = False
        self._changed = threading.Condition()
        self._descriptor = self._reopen() if resume else self._create(force)
        if not unbuffered:
            threading.Thread(target=self._work, name="iree-replay writer", daemon=True).start()

    def assume(self, digest: Digest) -> None:
        """Never stores these bytes: a reader has another way to get them."""
        self._known.add(digest)

    def blob(self, data: Bytes | bytes, float_width: int = 1) -> Digest:
        array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
        digest = frames.digest_of(array)
        with self._changed:
            if array.size and digest not in self._known and digest not in self._elsewhere:
                self._known.add(digest)
                self._submit(array.size, lambda: self._write_blob(digest, array, float_width))
                pending = True
            else:
                pending = False
        if pending:
            self._wait(lambda: self._queued_bytes <= _QUEUE_BYTES)
        return digest

    def tensor(self, tensor: Tensor, *, keep: bool = True, sketch: bool = False) -> TensorRef:
        element = tensor.element
        statistics = summarize(tensor, detailed=sketch or not keep)
        width = element.dtype.itemsize >> element.is_complex if element.is_float else 1
        digest = self.blob(tensor.data, width) if keep else frames.digest_of(tensor.data)
        return TensorRef(element, tensor.shape, digest, statistics, keep, tensor.container)

    def value(self, value: Value) -> Stored:
        if isinstance(value, tuple):
            return tuple(map(self.value, value))
        return self.tensor(value) if isinstance(value, Tensor) else value

    def metadata(self, record: Metadata) -> None:
        self._record(Kind.METADATA, bytes(32), packing.pack_metadata(record))

    def begin(self, scope: ScopeKey, record: Begin) -> None:
        self._record(Kind.BEGIN, scope.pack(), packing.pack(record))

    def dispatch(self, scope: ScopeKey, record: Dispatch) -> None:
        with self._changed:
            batch = self._batches.setdefault(scope, [])
            batch.append(record)
            if self._unbuffered or len(batch) >= _BATCH_DISPATCHES:
                self._submit_batches()
            elif len(batch) == 1:
                self._changed.notify_all()

    def end(self, scope: ScopeKey, record: End) -> None:
        with self._changed:
            self._submit_batches()
            self._record(Kind.END, scope.pack(), packing.pack(record))

    def flush(self) -> None:
        """Returns once the operating system has everything, so a crash can no longer lose it."""
        with self._changed:
            self._submit_batches()
        self._wait(lambda: not self._queue)

    def snapshot(self) -> Index:
        """An index of what is written so far, for reading the bundle while it grows."""
        with self._changed:
            self.flush()
            return Index(bytearray(self._index.rows), self._index.end, sealed=True)

    def close(self, ending: Ending) -> None:
        if self._closed:
            return
        try:
            self.flush()
            self.metadata(ending)
            with self._changed:
                self._submit(0, self._write_index)
            self.flush()
        finally:
            with self._changed:
                self._closed = True
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._queue)
            os.close(self._descriptor)

    def _create(self, force: bool) -> int:
        check_destination(self.path, force)
        try:
            if force:
                # Unlinking, not truncating, spares whoever is still reading the old file.
                self.path.unlink(missing_ok=True)
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except OSError as error:
            raise UsageError(f"cannot write {self.path}: {error.strerror}") from None
        try:
            _write_all(descriptor, [frames.preamble()])
        except OSError as error:
            os.close(descriptor)
            raise self._write_error(error) from None
        return descriptor

    def _reopen(self) -> int:
        try:
            os.truncate(self.path, self._index.end)
            return os.open(self.path, os.O_WRONLY | os.O_APPEND)
        except OSError as error:
            raise self._write_error(error) from None

    def _write_error(self, error: BaseException) -> WriteError:
        return WriteError(
            f"cannot write {self.path}: {getattr(error, 'strerror', None) or repr(error)}. "
            "What was written before can be read; free some space, or write elsewhere"
        )

    def _record(self, kind: Kind, key: bytes, body: bytes) -> None:
        if len(body) > frames.MAX_RECORD:
            raise WriteError(f"a record takes {len(body)} bytes; the limit is {frames.MAX_RECORD}")
        data = np.frombuffer(body, np.uint8)

        def write() -> None:
            self._index.add(self._write_frame(kind, key, data), kind, key)

        with self._changed:
            self._submit(data.size, write)

    def _submit_batches(self) -> None:
        while self._batches:
            scope, batch = self._batches.popitem()
            health = 0
            for result in (result for record in batch for result in record.results or ()):
                health |= Health.NAN.value * bool(result.statistics.nans)
                health |= Health.INFINITY.value * bool(result.statistics.infinities)
                health |= Health.ALL_ZERO.value * result.all_zero
            self._record(Kind.DISPATCHES, scope.pack(len(batch), health), packing.pack(batch))

    def _submit(self, size: int, job: Callable[[], None]) -> None:
        if self._closed:
            raise UsageError(f"the recording to {self.path} has ended")
        if self._unbuffered:
            self._run(job)
        else:
            self._queue.append((size, job))
            self._queued_bytes += size
            self._changed.notify_all()
        self._raise_failure()

    def _wait(self, done: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(done)
        self._raise_failure()

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._write_error(self._failure)

    def _run(self, job: Callable[[], None]) -> None:
        # Nothing follows a failed write, so that the file stays a readable prefix.
        if self._failure is None:
            try:
                job()
            except Exception as error:
                self._failure = error
            except BaseException as error:
                self._failure = error
                raise

    def _work(self) -> None:
        while True:
            with self._changed:
                while not self._queue:
                    if self._closed:
                        return
                    # A lull may be a hang: put down the dispatches that led up to it.
                    if not self._changed.wait(_BATCH_SECONDS if self._batches else None):
                        with contextlib.suppress(WriteError):  # The next caller is told.
                            self._submit_batches()
                size, job = self._queue[0]
            self._run(job)
            del job  # Its tensor may be device memory, which must not outlive the flush.
            with self._changed:
                self._queue.popleft()
                self._queued_bytes -= size
                self._changed.notify_all()

    def _write_blob(self, digest: Digest, data: Bytes, float_width: int) -> None:
        offset = self._index.end
        for start in range(0, data.size, frames.CHUNK):
            key = frames.BLOB_KEY.pack(digest, data.size, start)
            self._write_frame(Kind.BLOB, key, data[start : start + frames.CHUNK], float_width)
        self._index.add(offset, Kind.BLOB, frames.BLOB_KEY.pack(digest, data.size, 0))

    def _write_index(self) -> None:
        rows, start = np.frombuffer(bytes(self._index.rows), np.uint8), self._index.end
        for at in range(0, rows.size, frames.CHUNK):
            self._write_frame(Kind.INDEX, bytes(32), rows[at : at + frames.CHUNK])
        key = TRAILER_KEY.pack(start, rows.size // frames.ROW.itemsize)
        self._write_frame(Kind.TRAILER, key, rows[:0])

    def _write_frame(self, kind: Kind, key: bytes, data: Bytes, float_width: int = 1) -> int:
        codec_id, parts = codec.Codec.RAW, [data.data]
        if self._compress and kind != Kind.INDEX:
            codec_id, parts = codec.encode(data, float_width)
        offset = self._index.end
        buffers = frames.frame(offset, kind, key, codec_id, parts, data.size)
        self._index.end += _write_all(self._descriptor, buffers)
        return offset


def _write_all(descriptor: int, buffers: list[Any]) -> int:
    total = sum(map(len, buffers))
    written = os.writev(descriptor, buffers)
    while written < total:  # A short write: the next one finishes it, or says why it cannot.
        written += os.writev(descriptor, [b"".join(buffers)[written:]])
    return total
