"""What a culprit's report shows: its worst elements, and where in the tensor it is wrong."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from iree_replay.bundle.masks import magnitude
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.statistics import components
from iree_replay.drift.dispatches import Case
from iree_replay.drift.findings import Element, ErrorMap, KernelReport
from iree_replay.drift.metrics import measure, severity
from iree_replay.drift.places import source_line
from iree_replay.drift.tolerance import Rule
from iree_replay.values.tensor import Tensor

_WORST = 8
_GRID = 48, 96
_CHUNK = 1 << 18
_DECADES = np.array([np.finfo(np.float32).smallest_subnormal, *(10.0**n for n in range(-8, 1))])
_LARGEST = 1e9  # Stands for a NaN or an infinity that has moved.


def kernel_report(cases: list[Case], first: BundleReader, second: BundleReader) -> KernelReport:
    """`cases` are one kernel's guilty executions. One stands for them all."""
    case = next((each for each in cases if each.evidence), cases[0])
    tensors = case.evidence or _stored(case, first, second) or ()
    present = [each for each in tensors if each is not None]
    elements, error_map = [], None
    if len(present) > 1 and present[0].size == present[1].size > 0:
        shape = present[0].shape
        errors = _scaled_errors(present[0], present[1])
        error_map = _error_map(errors, shape)
        count = min(_WORST, errors.size)
        worst = np.argpartition(errors, errors.size - count)[errors.size - count :].tolist()
        for at in sorted(worst, key=lambda at: (-errors[at], at)):
            texts = [
                _text(each, at) if each and each.size == errors.size else "" for each in tensors
            ]
            position = [int(index) for index in np.unravel_index(at, shape)]
            if errors[at]:
                elements.append(Element(position, texts[0], texts[1], texts[2] or None))
    kernel = case.first.kernel
    accumulator = kernel.accumulator if kernel else None
    return KernelReport(
        case.first.name,
        [each.first.id for each in cases],
        case.first.id,
        case.first.location,
        source_line(first, case.first),
        kernel.ir if kernel else None,
        accumulator.name if accumulator else None,
        case.referee,
        elements,
        error_map,
    )


def worst_result(ours: list[Tensor], theirs: list[Tensor]) -> int:
    """Which of a dispatch's results differs most."""
    differences = [measure(a, b, Rule()) for a, b in zip(ours, theirs, strict=False)]
    return max(range(len(differences)), key=lambda at: severity(differences[at]))


def _stored(
    case: Case, first: BundleReader, second: BundleReader
) -> tuple[Tensor, Tensor, None] | None:
    ours, theirs = case.first.record.results or (), case.second.record.results or ()
    if not (ours and theirs and all(ref.kept for ref in ours + theirs)):
        return None
    a, b = list(map(first.tensor, ours)), list(map(second.tensor, theirs))
    at = worst_result(a, b)
    return a[at], b[at], None


def _scaled_errors(first: Tensor, second: Tensor) -> NDArray[np.float32]:
    ours, theirs = first.array.reshape(-1)[: first.size], second.array.reshape(-1)[: first.size]
    if first.element.is_integer:
        theirs = theirs.view(ours.dtype) if theirs.itemsize == ours.itemsize else theirs
    wide = np.complex128 if first.element.is_complex else np.float64
    scale = magnitude(components(ours)) if first.element.is_float else 1.0
    errors = np.empty(ours.size, np.float32)
    with np.errstate(all="ignore"):
        for start in range(0, ours.size, _CHUNK):
            span = slice(start, start + _CHUNK)
            a, b = ours[span].astype(wide), theirs[span].astype(wide)
            error = np.abs(a - b) / np.maximum(np.abs(a), scale or np.abs(b))
            error = np.clip(np.nan_to_num(error, nan=_LARGEST), 1e-30, _LARGEST)
            errors[span] = np.where(
                (ours[span] == theirs[span]) | (np.isnan(a) & np.isnan(b)), 0, error
            )
    return errors


def _error_map(errors: NDArray[np.float32], shape: tuple[int, ...]) -> ErrorMap:
    columns = next((size for size in reversed(shape) if size > 1), 1)
    grid: NDArray[Any] = errors.reshape(-1, columns)
    rows = len(grid)
    for axis, cells in enumerate(_GRID):
        size = grid.shape[axis]
        edges = np.arange(min(size, cells)) * size // min(size, cells)
        grid = np.maximum.reduceat(grid, edges, axis=axis)
    counts = np.histogram(errors, [-1, *_DECADES, np.inf])[0]
    return ErrorMap(
        rows, columns, [[float(f"{v:.2g}") for v in row] for row in grid], counts.tolist()
    )


def _text(tensor: Tensor, at: int) -> str:
    value = tensor.array.reshape(-1)[at]
    if not tensor.element.is_float:
        return str(int(value))
    return f"{complex(value):.7g}" if tensor.element.is_complex else f"{float(value):.9g}"
