"""Compiler outputs on disk, by the hash of all that went into them."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs
import xxhash

_MAX_BYTES = 4 << 30


def folder() -> Path:
    return Path(os.environ.get("IREE_REPLAY_CACHE") or platformdirs.user_cache_dir("iree-replay"))


def cached(key: Sequence[object], produce: Callable[[], bytes]) -> bytes:
    """A damaged entry is a miss, and a cache that cannot be written only costs time."""
    path = folder() / f"{xxhash.xxh3_128_hexdigest(ascii(key).encode())}.compiled"
    with contextlib.suppress(OSError), path.open("rb") as file:
        checksum, data = file.read(16), file.read()
        if xxhash.xxh3_128_digest(data) == checksum:
            with contextlib.suppress(OSError):
                os.utime(path)
            return data
    data = produce()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # The rename is atomic, so processes that race see a whole entry or none.
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            with (Path(scratch) / path.name).open("wb") as out:
                out.writelines([xxhash.xxh3_128_digest(data), data])
            Path(out.name).replace(path)
        _evict(path.parent)
    return data


def _evict(cache: Path) -> None:
    entries = [(path.stat(), path) for path in cache.glob("*.compiled")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > _MAX_BYTES:
            path.unlink(missing_ok=True)
