"""Summaries of a tensor that outlive its bytes."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iree_replay.bundle.records import Statistics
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
    low, high, total, squares = math.inf, -math.inf, 0.0, 0.0
    nans = infinities = 0
    first_nan = first_infinity = None
    sketch = np.zeros(SKETCH_BUCKETS)
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        if block.dtype.kind not in "iu" and block.dtype not in (np.float32, np.float64):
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
            # Squares stay within f32's range only for ordinary magnitudes.
            if block.dtype != np.float32 or not 1e-12 < max(-least, most) < 1e12:
                block = block.astype(np.float64)
            total += float(block.sum())
            squares += float(np.dot(block, block))
            sketch += _sketch(block, start // _BLOCK)
    if low > high:
        low = high = 0.0
    if not detailed:
        return Statistics(low, high, nans, infinities, first_nan, first_infinity)
    count = max(1, values.size - nans - infinities)
    moments = total / count, math.sqrt(squares / count), sketch.astype("<f8").tobytes()
    return Statistics(low, high, nans, infinities, first_nan, first_infinity, *moments)


def _sketch(block: NDArray[Any], number: int) -> NDArray[Any]:
    """A random linear projection: two sketches lie about as far apart as their tensors do."""
    rows, rest = divmod(block.size, SKETCH_BUCKETS)
    weights = _weights(number)
    sketch: NDArray[Any] = weights[:rows] @ block[: block.size - rest].reshape(rows, SKETCH_BUCKETS)
    if rest:
        sketch[:rest] += weights[rows] * block[-rest:]
    return sketch


@functools.lru_cache(maxsize=64)
def _weights(number: int) -> NDArray[np.float32]:
    """For each row, a weight of either sign between 0.5 and 1.5, from splitmix64's mixer."""
    mixed = np.arange(number * _SKETCH_ROWS + 1, (number + 1) * _SKETCH_ROWS + 1, dtype=np.uint64)
    mixed *= 0x9E3779B97F4A7C15
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
    size = 0.5 + (mixed >> 44) / (1 << 20)
    return np.where((mixed >> 43) & 1, -size, size).astype(np.float32)
