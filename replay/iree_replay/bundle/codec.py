"""Lossless compression of one chunk, tuned for floats.

Only a float's top byte (sign and exponent) is predictable, and it has a skewed distribution but
no repeats. So elements are split into lanes, the top lane goes through zstd's entropy coder with
match finding all but off, and the others are stored as they are unless a sample says otherwise.
"""

from __future__ import annotations

import enum
import struct
import threading
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from iree_replay.errors import DamagedBundleError
from iree_replay.values.tensor import Bytes

_SAMPLE = 4096
_LENGTH = struct.Struct("<I")


class Codec(enum.IntEnum):
    RAW = 0
    ZSTD = 1
    LANES_2 = 2
    LANES_4 = 4
    LANES_8 = 8


class _Zstd(threading.local):
    """zstd's contexts are costly to make and cannot be shared between threads."""

    def __init__(self) -> None:
        entropy_only = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, search_log=1, min_match=7
        )
        self.entropy = zstandard.ZstdCompressor(compression_params=entropy_only)
        self.general = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_zstd = _Zstd()

# Until glibc has seen one large block freed, it returns every tensor's scratch memory to the
# kernel and faults it in again for the next, which adds half to the time of a comparison.
np.empty(16 << 20, np.uint8)


def encode(data: Bytes, float_width: int = 1) -> tuple[Codec, list[Any]]:
    """Returns a codec and buffers which, joined, are its payload: never longer than `data`."""
    middle = data.size // 16 * 8
    sample = data[middle : middle + _SAMPLE]
    ratio = len(_zstd.general.compress(sample.data)) / max(1, sample.size)
    parts: list[Any]
    if float_width > 1 and data.size >= _SAMPLE and data.size % float_width == 0 and ratio > 0.4:
        codec, parts = Codec(float_width), []
        lanes = _split(data.view(f"<u{float_width}"))
        for lane in lanes:
            raw = lane.view(np.uint8).data
            if ratio < 0.85:  # Many zeros, or weights widened from f16: every lane has slack.
                packed: Any = _zstd.general.compress(raw)
            else:
                packed = _zstd.entropy.compress(raw) if lane is lanes[-1] else raw
            packed = packed if len(packed) < len(raw) else raw
            parts += [_LENGTH.pack(len(packed)), packed]
    elif ratio > 0.98 and data.size > 16 * _SAMPLE:
        return Codec.RAW, [data.data]
    else:
        codec, parts = Codec.ZSTD, [_zstd.general.compress(data.data)]
    return (codec, parts) if sum(map(len, parts)) < data.size else (Codec.RAW, [data.data])


def decode(codec: int, payload: Bytes, into: Bytes) -> None:
    """Fills `into`, or raises: a payload can neither fall short of it nor allocate past it."""
    if codec == Codec.RAW and payload.size == into.size:
        into[:] = payload
    elif codec == Codec.ZSTD:
        into[:] = _inflate(payload, into.size)
    elif codec in (Codec.LANES_2, Codec.LANES_4, Codec.LANES_8) and into.size % codec == 0:
        lanes = []
        for width in {2: (1, 1), 4: (2, 1, 1), 8: (4, 2, 1, 1)}[codec]:
            stored = int.from_bytes(payload[: _LENGTH.size].tobytes(), "little")
            if _LENGTH.size + stored > payload.size:
                raise DamagedBundleError("a lane runs past the end of its frame")
            lane, payload = payload[_LENGTH.size :][:stored], payload[_LENGTH.size + stored :]
            length = into.size // codec * width
            lane = lane if lane.size == length else _inflate(lane, length)
            lanes.append(lane.view(f"<u{width}"))
        _join(lanes, into.view(f"<u{codec}"))
    else:
        raise DamagedBundleError(f"a frame does not fit its codec ({codec})")


def _inflate(payload: Bytes, length: int) -> Bytes:
    try:
        if zstandard.frame_content_size(payload.data) == length:
            data = _zstd.decompressor.decompress(payload.data, allow_extra_data=True)
            if len(data) == length:
                return np.frombuffer(data, np.uint8)
    except zstandard.ZstdError as error:
        raise DamagedBundleError(f"a frame does not decompress: {error}") from None
    raise DamagedBundleError("a frame decompresses to another length than it declares")


def _split(words: NDArray[Any]) -> list[NDArray[Any]]:
    """The low half of each word, then the lanes of the high half. Halving vectorises well."""
    if words.itemsize == 1:
        return [words]
    half = np.dtype(f"<u{words.itemsize // 2}")
    return [words.astype(half), *_split((words >> 8 * half.itemsize).astype(half))]


def _join(lanes: list[NDArray[Any]], into: NDArray[Any]) -> NDArray[Any]:
    low, *rest = lanes
    into[:] = rest[0] if len(rest) == 1 else _join(rest, np.empty(low.size, low.dtype))
    into *= 1 << 8 * low.itemsize
    into |= low.astype(into.dtype)
    return into
