"""Measuring how two tensors differ, a cache-sized chunk at a time."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from iree_replay.bundle.masks import CHUNK, chunks, magnitude
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.records import Statistics, TensorRef, Unmasked
from iree_replay.bundle.statistics import components, summarize
from iree_replay.drift.findings import Difference
from iree_replay.drift.tolerance import Rule
from iree_replay.values.tensor import Tensor

Mask = NDArray[np.bool_]

# The root mean square of a sketch's weights.
_SKETCH_GAIN = math.sqrt(13 / 12)
# With fewer elements, a second thread costs more in handing over the GIL than it saves.
_THREADED_SIZE = 1 << 20


def measure_stored(
    first: tuple[BundleReader, TensorRef],
    second: tuple[BundleReader, TensorRef],
    rule: Rule,
    undefined: Mask | None = None,
) -> Difference:
    """Reads nothing where the hashes are equal."""
    a, b = first[1], second[1]
    if problem := _misfit(a, b):
        return incomparable(a.type, problem)
    if a.digest == b.digest:
        return _identical(a.type, _shown(rule), a.statistics.nans, a.statistics.infinities)
    if a.kept and b.kept:
        return measure(*_read_both(first, second), rule, undefined)
    return _estimate(a, _detailed(*first), _detailed(*second), rule)


def measure(a: Tensor, b: Tensor, rule: Rule, undefined: Mask | None = None) -> Difference:
    """`undefined` marks elements that do not count. Errors are relative to `a`."""
    if problem := _misfit(a, b):
        return incomparable(a.type, problem)
    first = components(a.array)
    second = components(Tensor(a.element, a.shape, b.data).array)
    parts = 2 if a.element.is_complex else 1
    if undefined is not None:
        skip = np.repeat(undefined, parts)
        first, second = first.copy(), second.copy()
        first[skip] = second[skip] = 0
    totals = _Totals()
    with np.errstate(all="ignore"):
        (_floats if a.element.is_float else _integers)(first, second, rule, totals)
    identical = (
        np.array_equal(first.view(np.uint8), second.view(np.uint8)) if not totals.largest else False
    )
    norm_a, norm_b = math.sqrt(totals.first), math.sqrt(totals.second)
    cosine = 1.0 if not totals.largest else None
    if norm_a and norm_b:
        cosine = max(
            -1.0, min(1.0, 1 - (totals.error - (norm_a - norm_b) ** 2) / (2 * norm_a * norm_b))
        )
    at = min(totals.at // parts, a.size - 1)
    return Difference(
        a.type,
        identical,
        within_tolerance=not totals.mismatched,
        max_abs_error=totals.largest,
        position=[int(i) for i in np.unravel_index(at, a.shape)] if totals.largest else None,
        # The larger norm keeps a tensor of zeros from giving an absurd ratio.
        relative_l2=math.sqrt(totals.error) / max(norm_a, norm_b) if totals.error else 0.0,
        max_ulps=totals.ulps,
        cosine=cosine,
        mismatched=-(-totals.mismatched // parts),
        mismatched_share=totals.mismatched / max(1, first.size),
        scaled_error=totals.scaled,
        tolerance=_shown(rule),
        nans=(totals.nans[0], totals.nans[1]),
        infinities=(totals.infinities[0], totals.infinities[1]),
        undefined=0 if undefined is None else int(np.count_nonzero(undefined)),
    )


def incomparable(type_: str, problem: str) -> Difference:
    return Difference(
        type_,
        identical=False,
        within_tolerance=False,
        max_abs_error=math.inf,
        relative_l2=math.inf,
        max_ulps=None,
        cosine=None,
        mismatched=None,
        mismatched_share=None,
        scaled_error=math.inf,
        problem=problem,
    )


def severity(difference: Difference) -> tuple[bool, float, bool]:
    """Orders differences, the worst last."""
    return not difference.within_tolerance, difference.scaled_error, not difference.identical


@dataclass
class _Totals:
    # Sums of squares.
    first: float = 0.0
    second: float = 0.0
    error: float = 0.0
    largest: float = 0
    at: int = 0
    scaled: float = 0.0
    ulps: int = 0
    mismatched: int = 0

    def __post_init__(self) -> None:
        self.nans, self.infinities = [0, 0], [0, 0]

    def note(self, largest: float, at: int) -> None:
        if largest > self.largest:
            self.largest, self.at = largest, at


def _read_both(
    first: tuple[BundleReader, TensorRef], second: tuple[BundleReader, TensorRef]
) -> tuple[Tensor, Tensor]:
    if first[1].size < _THREADED_SIZE:
        return first[0].tensor(first[1]), second[0].tensor(second[1])
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as helper:
        other = helper.submit(second[0].tensor, second[1])
        return first[0].tensor(first[1]), other.result()


@functools.lru_cache(maxsize=4096)
def _identical(type_: str, tolerance: float | None, nans: int, infinities: int) -> Difference:
    """Shared, since a long run that matches has little else in its report."""
    return Difference(type_, tolerance=tolerance, nans=(nans,) * 2, infinities=(infinities,) * 2)


def _floats(first: NDArray[Any], second: NDArray[Any], rule: Rule, totals: _Totals) -> None:
    scale = magnitude(first)
    # Squares of f64 overflow too, unless they are taken in the tensor's own unit.
    unit = scale if first.dtype == np.float64 and not 1e-100 < scale < 1e100 and scale else 1.0
    pairs = zip(chunks(first), chunks(second), strict=True)
    for start, (a, b) in zip(range(0, first.size, CHUNK), pairs, strict=True):
        squares = float(np.dot(a, a)), float(np.dot(b, b))
        finite = None
        if not all(1e-20 < each < 1e30 for each in squares):
            finite = np.isfinite(a) & np.isfinite(b)
            moved = ~(finite | (a == b) | (np.isnan(a) & np.isnan(b)))
            for side, values in enumerate((a, b)):
                totals.nans[side] += int(np.count_nonzero(np.isnan(values)))
                totals.infinities[side] += int(np.count_nonzero(np.isinf(values)))
            if moved.any():
                totals.note(math.inf, start + int(moved.argmax()))
                totals.mismatched += int(np.count_nonzero(moved))
                totals.scaled = math.inf
            a, b = (np.where(finite, values, 0).astype(np.float64) for values in (a, b))
            squares = _squares(a, unit), _squares(b, unit)
        totals.first, totals.second = totals.first + squares[0], totals.second + squares[1]
        error = a - b
        at = int(np.abs(error, out=error).argmax())
        largest = float(error[at])
        if not largest:
            continue
        totals.note(largest, start + at)
        totals.error += _squares(error, unit)
        span = slice(start, start + CHUNK)
        totals.ulps = max(totals.ulps, _ulps(first[span], second[span], finite))
        size = np.abs(a)
        if not rule.scaled:
            totals.mismatched += int(np.count_nonzero(error > rule.atol + rule.rtol * size))
        floor = max(scale, rule.atol / rule.rtol if rule.scaled else 0.0)
        # Where the first tensor is all zeros, the second gives the only magnitude there is.
        least = np.full_like(size, floor) if scale else np.maximum(np.abs(b), floor or 5e-324)
        np.maximum(size, least, out=size)  # Against an array, NumPy is three times as fast.
        ratio = np.divide(error, size, out=size)
        worst = float(np.fmax.reduce(ratio))
        totals.scaled = max(totals.scaled, worst)
        if rule.scaled and worst > rule.rtol:
            totals.mismatched += int(np.count_nonzero(ratio > rule.rtol))


def _squares(values: NDArray[Any], unit: float) -> float:
    values = values if unit == 1 else values / unit
    return min(float(np.dot(values, values)), 1e300)


def _ulps(a: NDArray[Any], b: NDArray[Any], finite: Mask | None) -> int:
    """Floats of one sign are as far apart as their bits. Across zero, their magnitudes add up."""
    ours, theirs = _bits(a), _bits(b)
    if finite is not None:
        ours, theirs = ours * finite, theirs * finite
    top, across = 8 * ours.itemsize - 1, 0
    opposed = ours ^ theirs
    if opposed.min() < 0:
        ours, theirs = ours & (1 << top) - 1, theirs & (1 << top) - 1
        opposed >>= top
        opposed &= ours + theirs
        across = int(opposed.view(f"u{ours.itemsize}").max())
    apart = np.subtract(ours, theirs, out=opposed)
    return max(across, int(apart.max()), -int(apart.min()))


def _bits(values: NDArray[Any]) -> NDArray[Any]:
    """As integers of the same sign."""
    bits: NDArray[Any] = values.view(f"i{values.itemsize}")
    if values.dtype == ml_dtypes.float4_e2m1fn:
        bits = bits & 7 | bits >> 3 << 7
    unsigned = values.dtype == ml_dtypes.float8_e8m0fnu
    return values.view(np.uint8).astype(np.int16) if unsigned else bits


def _integers(first: NDArray[Any], second: NDArray[Any], rule: Rule, totals: _Totals) -> None:
    if first.dtype == np.bool_:
        first, second = first.view(np.uint8), second.view(np.uint8)
    for start in range(0, first.size, CHUNK):
        a, b = first[start : start + CHUNK], second[start : start + CHUNK]
        # Unsigned, the difference is exact even where it overflows the signed type.
        error = (np.maximum(a, b) - np.minimum(a, b)).view(f"u{a.itemsize}")
        totals.note(int(error.max()), start + int(error.argmax()))
        totals.mismatched += int(np.count_nonzero(error))
        totals.first += _squares(a.astype(np.float64), 1)
        totals.second += _squares(b.astype(np.float64), 1)
        totals.error += _squares(error.astype(np.float64), 1)
    totals.ulps = int(totals.largest)
    if totals.largest:
        totals.scaled = totals.largest / max(1.0, math.sqrt(totals.first / first.size))


def _misfit(a: Tensor | TensorRef, b: Tensor | TensorRef) -> str | None:
    if a.size == b.size and a.element.same_storage(b.element):
        return None
    return f"one side is {a.type}, the other {b.type}"


def _shown(rule: Rule) -> float | None:
    return rule.rtol if rule.scaled else None


def _detailed(bundle: BundleReader, ref: TensorRef) -> Statistics:
    if ref.statistics.sketch or not ref.kept:
        return ref.statistics
    return summarize(bundle.tensor(ref), detailed=True)


def _gaps(
    a: Statistics | Unmasked, b: Statistics | Unmasked, size: int
) -> list[tuple[float, float]]:
    """Errors, each with the magnitude that it is judged by: a typical one, then the extremes'."""
    apart = 0.0
    if a.sketch and b.sketch:  # Of a tensor whose bytes `recover` lost, only the range is left.
        with np.errstate(all="ignore"):
            apart = math.hypot(*(np.frombuffer(a.sketch, "<f8") - np.frombuffer(b.sketch, "<f8")))
    typical = apart / _SKETCH_GAIN / math.sqrt(max(1, size))
    typical = min(typical, max(a.maximum - b.minimum, b.maximum - a.minimum))
    extremes = (a.minimum, b.minimum), (a.maximum, b.maximum)
    scale = min(max(a.rms or 0.0, b.rms or 0.0), max(abs(x) for pair in extremes for x in pair))
    return [(typical, scale), *((abs(x - y), max(abs(x), scale)) for x, y in extremes)]


def _estimate(ref: TensorRef, a: Statistics, b: Statistics, rule: Rule) -> Difference:
    """From ranges and sketches. Its error is that of a typical element, not of the worst."""
    errors = _gaps(a, b, ref.size)
    typical, scale = errors[0]
    if a.unmasked and b.unmasked:
        errors += _gaps(a.unmasked, b.unmasked, ref.size)
    nonfinite = [(s.nans, s.infinities, s.first_nan, s.first_infinity) for s in (a, b)]
    if nonfinite[0] != nonfinite[1] or math.isnan(typical):
        errors = [(math.inf, 1.0)]
    largest = max(error for error, _ in errors)
    # Only these types have bits that hold no value, so only they can be equal under two hashes.
    padded = not largest and (ref.element.is_packed or ref.element.name == "i1")
    within = bool(rule.atol or rule.rtol) and all(e <= rule.atol + rule.rtol * s for e, s in errors)
    return Difference(
        ref.type,
        padded,
        within or padded,
        largest,
        relative_l2=typical / scale if scale else 0.0,
        max_ulps=None,
        cosine=None,
        mismatched=None,
        mismatched_share=None,
        scaled_error=max(error / size if size else 0.0 for error, size in errors),
        tolerance=_shown(rule),
        nans=(a.nans, b.nans),
        infinities=(a.infinities, b.infinities),
        estimated=True,
    )
