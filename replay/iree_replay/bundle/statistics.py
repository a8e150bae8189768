"""Summaries of a tensor that outlive its bytes."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iree_replay.bundle import masks
from iree_replay.bundle.records import Statistics, Unmasked
from iree_replay.values.tensor import Tensor

SKETCH_BUCKETS = 31  # A prime, so that no usual row length sends a column to one bucket.
_SKETCH_ROWS = 4096
_BLOCK = SKETCH_BUCKETS * _SKETCH_ROWS


def components(array: NDArray[Any]) -> NDArray[Any]:
    """The array flat, with a complex number as its two parts."""
    flat = array.reshape(-1)
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat


@np.errstate(over="ignore", invalid="ignore")  # Even widening a signalling NaN warns.
def summarize(tensor: Tensor, *, detailed: bool = False) -> Statistics:
    """The range and the non-finite elements; if `detailed`, also moments and a sketch."""
    values = components(tensor.array)
    parts = 2 if tensor.element.is_complex else 1
    low, high, norm = math.inf, -math.inf, 0.0
    nans = infinities = 0
    first_nan = first_infinity = None
    # The sketch, and under it the plain sums of its buckets.
    sums = np.zeros((2, SKETCH_BUCKETS))
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        if block.dtype.kind not in "iu" and block.itemsize < 4:
            block = block.astype(np.float32)
        least, most = float(block.min()), float(block.max())
        if not (math.isfinite(least) and math.isfinite(most)):
            is_nan, is_infinite = np.isnan(block), np.isinf(block)
            if first_nan is None and is_nan.any():
                first_nan = (start + int(is_nan.argmax())) // parts
            if first_infinity is None and is_infinite.any():
                first_infinity = (start + int(is_infinite.argmax())) // parts
            nans += int(np.count_nonzero(is_nan))
            infinities += int(np.count_nonzero(is_infinite))
            finite = ~(is_nan | is_infinite)
            least = float(block.min(initial=math.inf, where=finite))
            most = float(block.max(initial=-math.inf, where=finite))
            block = np.where(finite, block, 0)
        low, high = min(low, least), max(high, most)
        if detailed:
            scaled, unit, peak = block, 1.0, max(-least, most)
            # Squares stay within range only for ordinary magnitudes.
            if block.dtype != np.float32 or not 1e-12 < peak < 1e12:
                block, unit = block.astype(np.float64), peak if peak > 0 else 1.0
                scaled = block / unit
            norm = math.hypot(norm, unit * math.sqrt(np.dot(scaled, scaled)))
            sums += _project(block, start // _BLOCK)
    if low > high:
        low = high = 0.0
    if not detailed:
        return Statistics(low, high, nans, infinities, first_nan, first_infinity)
    count = max(1, values.size - nans - infinities)
    mean, sketch = sum(sums[1].tolist()) / count, sums[0].astype("<f8").tobytes()
    huge = tensor.element.is_float and max(-low, high) >= masks.HUGE
    details = mean, norm / math.sqrt(count), sketch, _unmasked(values) if huge else None
    return Statistics(low, high, nans, infinities, first_nan, first_infinity, *details)


def _unmasked(values: NDArray[Any]) -> Unmasked | None:
    rms, floor = masks.unmasked_extent(values)
    if floor is None:
        return None
    rest = np.concatenate([np.where(abs(each) < floor, each, 0) for each in masks.chunks(values)])
    found = summarize(Tensor.from_array(rest), detailed=True)
    return Unmasked(found.minimum, found.maximum, rms, found.sketch)


def _project(block: NDArray[Any], number: int) -> NDArray[Any]:
    """A random linear projection: two sketches lie about as far apart as their tensors do."""
    rows, rest = divmod(block.size, SKETCH_BUCKETS)
    weights = _weights(number)
    sums: NDArray[Any] = weights[:, :rows] @ block[: block.size - rest].reshape(-1, SKETCH_BUCKETS)
    if rest:
        sums[:, :rest] += weights[:, rows : rows + 1] * block[-rest:]
    return sums


@functools.lru_cache(maxsize=64)
def _weights(number: int) -> NDArray[np.float32]:
    """For each row, a weight of either sign between 0.5 and 1.5 from splitmix64's mixer, and 1."""
    mixed = np.arange(number * _SKETCH_ROWS + 1, (number + 1) * _SKETCH_ROWS + 1, dtype=np.uint64)
    mixed *= 0x9E3779B97F4A7C15
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
    size = 0.5 + (mixed >> 44) / (1 << 20)
    return np.array([np.where((mixed >> 43) & 1, -size, size), np.ones_like(size)], np.float32)
