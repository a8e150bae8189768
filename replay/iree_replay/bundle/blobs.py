"""Fetching bytes by their hash, from the bundle or from the parameter files it refers to."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from iree_replay.bundle import frames
from iree_replay.bundle.frames import FrameFile, Head, Kind
from iree_replay.bundle.records import Digest, Parameter, Parameters
from iree_replay.errors import DamagedBundleError, UsageError
from iree_replay.values.tensor import Bytes

EMPTY = frames.digest_of(b"")


class MissingParameterError(UsageError):
    """A weight stored by reference is not where the bundle says, or has other contents."""


class Blobs:
    def __init__(self, file: FrameFile, rows: NDArray[Any], folder: Path) -> None:
        self._file, self._folder = file, folder
        self._rows = rows[rows["kind"] == Kind.BLOB]
        self._referenced: dict[Digest, tuple[Parameters, Parameter]] = {}
        self._lookups = 0
        # A scratch bundle leaves out what the bundle that it replays already holds.
        self.fallback: Blobs | None = None

    def refer(self, parameters: Parameters) -> None:
        """Finds these weights in their file from now on, if the bundle does not hold them."""
        for entry in parameters.entries:
            if entry.digest is not None and parameters.path is not None:
                self._referenced[entry.digest] = parameters, entry

    def __contains__(self, digest: object) -> bool:
        return digest in self._offsets or digest in self._referenced or digest == EMPTY

    def referenced_length(self, digest: Digest) -> int | None:
        """The length of a weight that is stored by reference, whether or not its file is here."""
        return self._referenced[digest][1].length if digest in self._referenced else None

    def embedded(self) -> Iterator[Digest]:
        return iter(self._offsets)

    def read(
        self, digest: Digest, length: int | None = None, limit: int = frames.MAX_BLOB
    ) -> Bytes:
        """The bytes with this hash. They must be `length` long, and no longer than `limit`."""
        heads = self.heads(digest)
        if not heads and digest in self._referenced:
            if self._referenced[digest][1].length > limit:
                raise DamagedBundleError(f"the bytes {digest.hex()[:12]} have the wrong length")
            data = self._read_referenced(*self._referenced[digest])
        elif not heads and digest != EMPTY:
            if self.fallback is None:
                raise DamagedBundleError(f"the bytes {digest.hex()[:12]} are missing")
            return self.fallback.read(digest, length, limit)
        else:
            total = sum(head.length for head in heads)
            if total > limit or length not in (None, total):
                raise DamagedBundleError(f"the bytes {digest.hex()[:12]} have the wrong length")
            data = _allocate(total)
            self._decode(digest, heads, data)
        if length not in (None, data.size):
            raise DamagedBundleError(f"the bytes {digest.hex()[:12]} have the wrong length")
        return data

    def check(self, digest: Digest) -> int:
        """Reads embedded bytes a chunk at a time, and returns their length if they are sound."""
        heads = self.heads(digest)
        self._decode(digest, heads, None)
        return sum(head.length for head in heads)

    def heads(self, digest: Digest) -> list[Head]:
        """A blob's chunks. Walking them first proves its length before anything is allocated."""
        offset = self._find(digest)
        if offset is None:
            return []
        heads, seen, head = [], 0, self._file.head(offset)
        _, total, _ = frames.BLOB_KEY.unpack(head.key)
        while seen < total:
            head = self._file.head(offset) if seen else head
            if (
                (head.kind, head.key) != (Kind.BLOB, frames.BLOB_KEY.pack(digest, total, seen))
                or head.length != min(frames.CHUNK, total - seen)
                or total > min(frames.MAX_BLOB, self._file.size * frames.MAX_EXPANSION)
            ):
                raise DamagedBundleError(
                    f"the frame at byte {offset} is not the chunk it should be"
                )
            heads.append(head)
            offset, seen = head.end, seen + head.length
        return heads

    def _decode(self, digest: Digest, heads: list[Head], into: Bytes | None) -> None:
        hashed = xxhash.xxh3_128()
        for number, head in enumerate(heads):
            chunk = None if into is None else into[number * frames.CHUNK :][: head.length]
            hashed.update(self._file.payload(head, chunk).data)
        if hashed.digest() != digest:
            raise DamagedBundleError(f"the bytes {digest.hex()[:12]} do not match their hash")

    def _find(self, digest: Digest) -> int | None:
        # Reading one tensor should not pay for a table of them all.
        self._lookups += 1
        if self._lookups > 8 or len(digest) != 16:
            return self._offsets.get(digest)
        found = np.flatnonzero(self._digests == np.void(digest))
        return int(self._rows["offset"][found[-1]]) if found.size else None

    @functools.cached_property
    def _digests(self) -> NDArray[np.void]:
        digests: NDArray[np.void] = self._rows["key"].astype("V16")  # The first 16 bytes.
        return digests

    @functools.cached_property
    def _offsets(self) -> dict[Digest, int]:
        return dict(zip(self._digests.tolist(), self._rows["offset"].tolist(), strict=True))

    def candidates(self, parameters: Parameters) -> list[Path]:
        """The files that may be the referenced one: where it was, and beside the bundle."""
        stored = Path(parameters.path or "")
        # Unlike `Path.is_file`, this raises for no path, however long or forbidden.
        return list(filter(os.path.isfile, (stored, self._folder / stored.name)))

    def _read_referenced(self, parameters: Parameters, entry: Parameter) -> Bytes:
        problem = f"the weights {parameters.path} are missing"
        for path in self.candidates(parameters):
            problem = f"{entry.key!r} in {path} is not the recorded weight"
            try:
                if 0 <= entry.offset <= entry.offset + entry.length <= path.stat().st_size:
                    data = np.fromfile(path, np.uint8, count=entry.length, offset=entry.offset)
                    if frames.digest_of(data) == entry.digest:
                        return data
            except OSError as error:
                problem = f"cannot read {path}: {error.strerror}"
        raise MissingParameterError(
            f"{problem}; give the right file with --parameters={parameters.scope}=FILE"
        )


def _allocate(size: int) -> Bytes:
    """Aligned as IREE's CPU devices want, so that they can use the bytes in place."""
    try:
        spare = np.empty(size + 64, np.uint8)
    except MemoryError:
        raise UsageError(f"a tensor of {size} bytes does not fit in memory here") from None
    return spare[-spare.__array_interface__["data"][0] % 64 :][:size]
