"""Appending to a bundle. Compression and writes happen off the calling thread."""

from __future__ import annotations

import collections
import functools
import os
import threading
import time
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from iree_replay.bundle import codec, frames, packing
from iree_replay.bundle.frames import FrameFile, Head, Kind, ScopeKey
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

# A frame's codec, the parts of its payload, and its length.
_Encoded: TypeAlias = tuple[int, list[Any], int]

_QUEUE_BYTES = 96 << 20
_BACKLOG_BYTES = 3 << 20
# Dispatches share a frame until they are this many or this old, or have brought this many bytes.
_BATCH_DISPATCHES = 256
_BATCH_SECONDS = 0.05
_BATCH_BYTES = 1 << 20


def check_destination(path: Path, force: bool) -> None:
    if path.is_dir():
        raise UsageError(f"{path} is a folder; name a file to write")
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is a device, a pipe or a socket; name a regular file to write")
    if not force and os.path.lexists(path):
        raise UsageError(f"{path} already exists; give --force to overwrite it")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: its folder is read-only; write elsewhere")


def unchanged(path: Path, error: Exception) -> WriteError:
    """For a failed write whose file was taken away again."""
    cause = error.__cause__ or error
    why = getattr(cause, "strerror", None) or cause
    return WriteError(
        f"cannot write {path}: {why}. No file was changed; free some space, or write elsewhere"
    )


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
        self._batch_due, self._batch_bytes = 0.0, 0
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
        if not array.size or digest in self._known or digest in self._elsewhere:
            return digest
        chunks: Iterable[_Encoded] = (
            self._encode(array[start : start + frames.CHUNK], float_width)
            for start in range(0, array.size, frames.CHUNK)
        )
        if self._queued_bytes > _BACKLOG_BYTES >= array.size:
            chunks = list(chunks)  # The writer is behind, so this thread helps rather than waits.
        with self._changed:
            if digest not in self._known:
                self._known.add(digest)
                self._batch_bytes += array.size
                self._submit(array.size, lambda: self._write_blob(digest, array.size, chunks))
        self._wait(lambda: self._queued_bytes <= _QUEUE_BYTES)
        return digest

    def copy(self, digest: Digest, file: FrameFile, heads: Sequence[Head]) -> None:
        """Takes a blob's chunks from another bundle as they are, one in memory at a time."""
        with self._changed:
            if heads and digest not in self._known:
                self._known.add(digest)
                self._submit(0, lambda: self._copy_blob(file, heads))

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
            self._check_open()
            now = time.monotonic()
            if not self._batches:
                self._batch_due = now + _BATCH_SECONDS
            batch = self._batches.setdefault(scope, [])
            batch.append(record)
            full = len(batch) >= _BATCH_DISPATCHES or self._batch_bytes >= _BATCH_BYTES
            if self._unbuffered or full or now > self._batch_due:
                self._submit_batches()
                self._wait(lambda: self._queued_bytes <= _QUEUE_BYTES)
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
        with self._changed:
            if self._closed:
                return
            try:
                self._submit_batches()
                self.metadata(ending)
                self._submit(0, self._write_index)
            finally:
                self._closed = True
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._queue)
                # Some file systems report a failed write only now.
                try:
                    os.close(self._descriptor)
                except OSError as error:
                    self._failure = self._failure or error
        self._raise_failure()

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
            self.path.unlink()
            raise unchanged(self.path, error) from error
        return descriptor

    def _reopen(self) -> int:
        try:
            os.truncate(self.path, self._index.end)
            return os.open(self.path, os.O_WRONLY | os.O_APPEND)
        except OSError as error:
            raise self._write_error(error) from None

    def _write_error(self, error: BaseException) -> WriteError:
        why, advice = str(error) or repr(error), ""
        if isinstance(error, OSError):
            why, advice = error.strerror or why, "; free some space, or write elsewhere"
        return WriteError(
            f"cannot write {self.path}: {why}. What was written before can be read{advice}"
        )

    def _record(self, kind: Kind, key: bytes, body: bytes) -> None:
        if not _within_limits(body):
            # Going on without this record would leave a bundle that only looks whole.
            with self._changed:
                self._submit(0, _refuse_record)
            self._wait(lambda: not self._queue)
        data = np.frombuffer(body, np.uint8)

        def write() -> None:
            self._index.add(self._write_frame(kind, key, data), kind, key)

        with self._changed:
            self._submit(data.size, write)

    def _submit_batches(self) -> None:
        self._batch_bytes = 0
        while self._batches:
            scope, batch = self._batches.popitem()
            # As a job, a batch that cannot be packed stops the file like any failed write.
            self._enqueue(len(batch) << 10, functools.partial(self._write_batch, scope, batch))

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError(f"the recording to {self.path} has ended")
        self._raise_failure()

    def _submit(self, size: int, job: Callable[[], None]) -> None:
        self._check_open()
        self._enqueue(size, job)
        self._raise_failure()

    def _enqueue(self, size: int, job: Callable[[], None]) -> None:
        if self._unbuffered:
            self._run(job)
        else:
            self._queue.append((size, job))
            self._queued_bytes += size
            self._changed.notify_all()

    def _wait(self, done: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(done)
        self._raise_failure()

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._write_error(self._failure) from self._failure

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
                        self._submit_batches()
                size, job = self._queue[0]
            self._run(job)
            del job  # Its tensor may be device memory, which must not outlive the flush.
            with self._changed:
                self._queue.popleft()
                self._queued_bytes -= size
                self._changed.notify_all()

    def _write_blob(self, digest: Digest, size: int, chunks: Iterable[_Encoded]) -> None:
        offset = self._index.end
        for number, chunk in enumerate(chunks):
            self._append(
                Kind.BLOB, frames.BLOB_KEY.pack(digest, size, number * frames.CHUNK), *chunk
            )
        self._index.add(offset, Kind.BLOB, frames.BLOB_KEY.pack(digest, size, 0))

    def _copy_blob(self, file: FrameFile, heads: Sequence[Head]) -> None:
        offset = self._index.end
        for head in heads:
            self._append(Kind.BLOB, head.key, head.codec, [file.stored(head).data], head.length)
        self._index.add(offset, Kind.BLOB, heads[0].key)

    def _write_batch(self, scope: ScopeKey, batch: list[Dispatch]) -> None:
        body = packing.pack(batch)
        if _within_limits(body):
            key = scope.pack(len(batch), frames.health_of(batch))
            offset = self._write_frame(Kind.DISPATCHES, key, np.frombuffer(body, np.uint8))
            self._index.add(offset, Kind.DISPATCHES, key)
        elif len(batch) == 1:
            _refuse_record()
        else:
            self._write_batch(scope, batch[: len(batch) // 2])
            self._write_batch(scope, batch[len(batch) // 2 :])

    def _write_index(self) -> None:
        rows, start = np.frombuffer(bytes(self._index.rows), np.uint8), self._index.end
        for at in range(0, rows.size, frames.CHUNK):
            self._write_frame(Kind.INDEX, bytes(32), rows[at : at + frames.CHUNK])
        key = TRAILER_KEY.pack(start, rows.size // frames.ROW.itemsize)
        self._write_frame(Kind.TRAILER, key, rows[:0])

    def _write_frame(self, kind: Kind, key: bytes, data: Bytes) -> int:
        return self._append(kind, key, *self._encode(data, raw=kind == Kind.INDEX))

    def _encode(self, data: Bytes, float_width: int = 1, *, raw: bool = False) -> _Encoded:
        if raw or not self._compress:
            return codec.Codec.RAW, [data.data], data.size
        return *codec.encode(data, float_width), data.size

    def _append(self, kind: Kind, key: bytes, codec_id: int, parts: list[Any], length: int) -> int:
        offset = self._index.end
        buffers = frames.frame(offset, kind, key, codec_id, parts, length)
        self._index.end += _write_all(self._descriptor, buffers)
        return offset


def _within_limits(body: bytes) -> bool:
    return len(body) <= packing.MAX_ITEMS or (len(body) <= frames.MAX_RECORD and packing.fits(body))


def _refuse_record() -> None:
    raise ValueError(
        f"a record is past the limits of {frames.MAX_RECORD} bytes and {packing.MAX_ITEMS} items"
    )


def _write_all(descriptor: int, buffers: list[Any]) -> int:
    total = sum(map(len, buffers))
    written = os.writev(descriptor, buffers)
    while written < total:  # A short write: the next one finishes it, or says why it cannot.
        written += os.writev(descriptor, [b"".join(buffers)[written:]])
    return total
