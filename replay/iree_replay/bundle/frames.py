"""The container: a preamble, then frames that each carry their own checksums."""

from __future__ import annotations

import enum
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from iree_replay.bundle import codec
from iree_replay.bundle.records import Digest, Dispatch, Pass, Stage, Variant
from iree_replay.errors import DamagedBundleError, UsageError
from iree_replay.values.tensor import Bytes

FORMAT_VERSION = 1
MAGIC = b"\x89IREEBUNDLE\r\n\x1a\n\0"
PREAMBLE_SIZE = 24

CHUNK = 1 << 20
MAX_RECORD = 16 << 20
MAX_BLOB = 1 << 40
# No frame may expand more than this, so memory stays in proportion to the file.
MAX_EXPANSION = 256

_WINDOW = 1 << 16
_SYNC = b"\xf7IRF"
_HEAD = struct.Struct("<4sBBxxII32sQ")
HEAD_SIZE = _HEAD.size + 8
BLOB_KEY = struct.Struct("<16sQQ")
_SCOPE_KEY = struct.Struct("<IBBHIIII8x")
_VARIANTS: tuple[Variant, ...] = ("untraced", "traced", "poisoned")
_STAGES: tuple[Stage, ...] = ("init", "execute", "deinit")

# The index has one of these for each frame that starts a record or a blob.
ROW = np.dtype([("offset", "<u8"), ("kind", "u1"), ("key", "V32")])


class Kind(enum.IntEnum):
    METADATA = 1
    BLOB = 2
    BEGIN = 3
    DISPATCHES = 4
    END = 5
    INDEX = 6
    TRAILER = 7


class Health(enum.IntFlag):
    """What a frame's dispatch results hold, so that a summary can pass over healthy frames."""

    NAN = 1
    INFINITY = 2
    ALL_ZERO = 4


def health_of(batch: Iterable[Dispatch]) -> int:
    health = 0
    for result in (result for record in batch for result in record.results or ()):
        health |= Health.NAN.value * bool(result.statistics.nans)
        health |= Health.INFINITY.value * bool(result.statistics.infinities)
        health |= Health.ALL_ZERO.value * result.all_zero
    return health


class ScopeKey(NamedTuple):
    """Names a scope in the head of each of its frames. `ordinal` is unique in the bundle."""

    ordinal: int
    run: Pass
    stage: Stage
    context: int
    # Counts a context's scopes of this stage: for `execute`, the call.
    number: int

    def pack(self, count: int = 0, health: int = 0) -> bytes:
        variant, stage = _VARIANTS.index(self.run.variant), _STAGES.index(self.stage)
        return _SCOPE_KEY.pack(
            self.ordinal, variant, stage, self.run.repeat, self.context, self.number, count, health
        )

    @staticmethod
    def unpack(key: bytes) -> ScopeKey | None:
        """Returns None for a pass or stage of a later version."""
        ordinal, variant, stage, repeat, context, number, _, _ = _SCOPE_KEY.unpack(key)
        if variant >= len(_VARIANTS) or stage >= len(_STAGES):
            return None
        return ScopeKey(ordinal, Pass(_VARIANTS[variant], repeat), _STAGES[stage], context, number)


class Head(NamedTuple):
    offset: int
    kind: int
    codec: int
    stored: int
    length: int
    key: bytes
    checksum: int

    @property
    def end(self) -> int:
        return self.offset + HEAD_SIZE + self.stored


def digest_of(data: Bytes | bytes) -> Digest:
    return xxhash.xxh3_128_digest(data.data if isinstance(data, np.ndarray) else data)


def preamble(version: int = FORMAT_VERSION) -> bytes:
    start = MAGIC + struct.pack("<I", version)
    return start + struct.pack("<I", xxhash.xxh32_intdigest(start))


def frame(
    offset: int, kind: int, key: bytes, codec_id: int, parts: Sequence[Any], length: int
) -> list[Any]:
    """The buffers of one frame that is to stand at `offset`."""
    stored = sum(map(len, parts))
    parts = [*parts, bytes(max(0, -(-length // MAX_EXPANSION) - stored))]
    checksum = xxhash.xxh3_64()
    for part in parts:
        checksum.update(part)
    padded = stored + len(parts[-1])
    head = _HEAD.pack(_SYNC, kind, codec_id, padded, length, key, checksum.intdigest())
    # Seeding with the offset keeps a frame from counting anywhere else, as inside a tensor.
    return [head + struct.pack("<Q", xxhash.xxh3_64_intdigest(head, seed=offset)), *parts]


class FrameFile:
    """Reads frames at any offset, from any thread, checking all that it reads."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.size = os.fstat(descriptor).st_size
        # The offsets of the frames that have passed their checksums, and are slow to check again.
        self.sound: set[int] = set()

    def head(self, offset: int) -> Head:
        if self.descriptor < 0:
            raise UsageError("the bundle has been closed; open it again to read from it")
        inside = 0 <= offset <= self.size - HEAD_SIZE
        raw = self._read(offset, HEAD_SIZE) if inside else b""
        if len(raw) < HEAD_SIZE:
            raise DamagedBundleError(f"the file ends inside the frame at byte {offset}")
        body, checksum = raw[: _HEAD.size], int.from_bytes(raw[_HEAD.size :], "little")
        if not raw.startswith(_SYNC) or xxhash.xxh3_64_intdigest(body, seed=offset) != checksum:
            raise DamagedBundleError(f"the frame head at byte {offset} fails its checksum")
        head = Head(offset, *_HEAD.unpack(body)[1:])
        limit = CHUNK if head.kind in (Kind.BLOB, Kind.INDEX) else MAX_RECORD
        if not head.stored <= head.length <= min(limit, head.stored * MAX_EXPANSION):
            raise DamagedBundleError(f"the frame at byte {offset} has a length past the limits")
        if head.end > self.size:
            raise DamagedBundleError(f"the file ends inside the frame at byte {offset}")
        return head

    def payload(self, head: Head, into: Bytes | None = None) -> Bytes:
        into = np.empty(head.length, np.uint8) if into is None else into
        raw = head.codec == codec.Codec.RAW and head.stored == head.length
        stored = self.stored(head, into if raw else None)
        if not raw:
            codec.decode(head.codec, stored, into)
        return into

    def stored(self, head: Head, into: Bytes | None = None) -> Bytes:
        """The payload as it lies in the file, not decoded."""
        into = np.empty(head.stored, np.uint8) if into is None else into
        try:
            read = os.preadv(self.descriptor, [into.data], head.offset + HEAD_SIZE)
        except OSError as error:
            raise _unreadable(head.offset, error) from None
        if read != head.stored or xxhash.xxh3_64_intdigest(into.data) != head.checksum:
            raise DamagedBundleError(f"the frame at byte {head.offset} fails its checksum")
        if head.stored > 4096:
            self.sound.add(head.offset)
        return into

    def scan(self) -> Iterator[Head | range]:
        """Every frame with a sound head, and between them the ranges of bytes that are none."""
        offset = PREAMBLE_SIZE
        while offset < self.size:
            try:
                head = self.head(offset)
            except DamagedBundleError:
                resumed = self._next_head(offset + 1)
                yield range(offset, resumed)
                offset = resumed
            else:
                yield head
                offset = head.end

    def _read(self, offset: int, length: int) -> bytes:
        try:
            return os.pread(self.descriptor, length, offset)
        except OSError as error:
            raise _unreadable(offset, error) from None

    def _next_head(self, start: int) -> int:
        for base in range(start, self.size, _WINDOW):
            try:
                window = self._read(base, _WINDOW + len(_SYNC) - 1)
            except DamagedBundleError:
                continue
            found = -1
            while (found := window.find(_SYNC, found + 1)) >= 0:
                try:
                    return self.head(base + found).offset
                except DamagedBundleError:
                    continue
        return self.size


def _unreadable(offset: int, error: OSError) -> DamagedBundleError:
    return DamagedBundleError(f"the frame at byte {offset} cannot be read: {error.strerror}")
