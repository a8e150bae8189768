"""Telling a float tensor's own values from the huge ones that an attention mask has added."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

CHUNK = 1 << 16
# Values from 2**13 up, with no others in the six binades below them, are a mask's.
_HUGE_BINADE, _GAP_BINADES = 13, 6
HUGE = 2.0**_HUGE_BINADE


def chunks(values: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Cache-sized parts, in a type that NumPy computes in quickly."""
    dtype = np.float64 if values.dtype == np.float64 else np.float32
    for start in range(0, values.size, CHUNK):
        yield values[start : start + CHUNK].astype(dtype, copy=False)


def magnitude(values: NDArray[Any]) -> float:
    """The root mean square of the finite values, leaving out those of a mask."""
    return unmasked_extent(values)[0]


@np.errstate(all="ignore")
def unmasked_extent(values: NDArray[Any]) -> tuple[float, float | None]:
    """The `magnitude` and, if there is a mask, a size that only its values reach."""
    squares, ordinary = 0.0, True
    for chunk in chunks(values):
        squares += (own := float(np.dot(chunk, chunk)))
        ordinary = ordinary and (own < HUGE**2 or -HUGE < chunk.min() <= chunk.max() < HUGE)
    if ordinary and squares > 1e-30:
        return math.sqrt(squares / values.size), None
    counts, sums = np.zeros(2200), np.zeros(2200)
    for chunk in chunks(values):
        fractions, binades = np.frexp(chunk[np.isfinite(chunk)])
        binades = np.where(fractions == 0, 0, binades + 1100)
        counts += np.bincount(binades, minlength=2200)
        sums += np.bincount(binades, fractions * fractions, minlength=2200)
    used, floor = np.flatnonzero(counts), None
    gaps = np.flatnonzero((np.diff(used) > _GAP_BINADES) & (used[1:] > 1100 + _HUGE_BINADE))
    if gaps.size:
        used, floor = used[: gaps[0] + 1], math.ldexp(0.5, int(used[gaps[0] + 1]) - 1100)
    if not used.size:
        return 0.0, None
    mean = np.ldexp(sums[used], 2 * (used - used[-1])).sum() / counts[used].sum()
    return float(np.ldexp(math.sqrt(mean), used[-1] - 1100)), floor
