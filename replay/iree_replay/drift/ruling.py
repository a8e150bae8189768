"""Deciding between two results of a kernel, given the referee's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iree_replay.bundle.masks import magnitude
from iree_replay.bundle.records import Kernel
from iree_replay.bundle.statistics import components
from iree_replay.drift.findings import Difference, WrongSide
from iree_replay.drift.inference import has_steps
from iree_replay.drift.metrics import incomparable, measure, severity
from iree_replay.drift.tolerance import rounding, rule_for
from iree_replay.options import Tolerance
from iree_replay.values.tensor import Tensor

# Where both sides are within rounding of the referee, one must be this much nearer to win.
_NEARER = 4


@dataclass(frozen=True)
class Ruling:
    wrong: WrongSide | None
    recorded: Difference
    replayed: Difference


def compare(
    first: Sequence[Tensor], second: Sequence[Tensor], tolerance: Tolerance, allowance: float
) -> Difference:
    """Of a dispatch's results, the one that differs most."""
    if len(first) != len(second):
        return incomparable("", "the two have different numbers of results")
    pairs = zip(first, second, strict=True)
    found = (measure(a, b, rule_for(tolerance, a.element, allowance)) for a, b in pairs)
    return max(found, key=severity, default=Difference(""))


def rounded(truth: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
    """The referee's results in the kernel's own types, where an overflow is the right answer."""
    with np.errstate(all="ignore"):
        return [
            Tensor.from_array(wide.array, own.element) if own.element.is_float else wide
            for wide, own in zip(truth, like, strict=False)
        ]


def rule(
    truth: Sequence[Tensor],
    recorded: Sequence[Tensor],
    replayed: Sequence[Tensor],
    allowance: float,
) -> Ruling:
    """Who is right is a question of rounding, whatever tolerance the user judges drift by."""
    right = rounded(truth, recorded)
    shown = ours, theirs = [
        compare(right, side, Tolerance(), allowance) for side in (recorded, replayed)
    ]
    if not (ours.within_tolerance or theirs.within_tolerance or ours.problem or theirs.problem):
        # Where the sides agree, such as on an overflow that f64 escapes, there is no dispute.
        right = [
            _disputed(*each, allowance) for each in zip(right, recorded, replayed, strict=True)
        ]
        ours, theirs = (
            compare(right, side, Tolerance(), allowance) for side in (recorded, replayed)
        )
    wrong: WrongSide | None = None
    if ours.within_tolerance != theirs.within_tolerance:
        wrong = "replayed" if ours.within_tolerance else "recorded"
    elif not ours.within_tolerance:
        wrong = "both"
    elif ours.scaled_error > _NEARER * theirs.scaled_error:
        wrong = "recorded"
    elif theirs.scaled_error > _NEARER * ours.scaled_error:
        wrong = "replayed"
    return Ruling(wrong, *shown)


def may_cancel(kernel: Kernel | None) -> bool:
    """Whether another order of its sums, or a fused multiply-add, can change much of a result.

    A kernel that rounds or compares is never excused: it is sensitive at each of its steps.
    """
    if kernel is None or kernel.precision is None or has_steps(kernel):
        return False
    adds = {"arith.addf", "arith.subf"}.intersection(kernel.operations)
    return bool(kernel.accumulator or (adds and "arith.mulf" in kernel.operations))


def jittered(tensors: Sequence[Tensor], epsilon: float) -> list[Tensor]:
    """Each float moved at random by about one rounding error."""
    random = np.random.default_rng(0)
    return [
        Tensor.from_array(
            each.array * (1 + epsilon * (random.random(each.shape) - 0.5)), each.element
        )
        if each.element.is_float
        else each
        for each in tensors
    ]


def conditioned(allowance: float, moved: Difference, kernel: Kernel) -> float:
    """The allowance of a kernel whose results `moved` so far under one rounding of its inputs."""
    if not math.isfinite(moved.scaled_error):
        return allowance
    if any("attention" in name for name in kernel.operations):
        return allowance + moved.scaled_error * 3  # Its partial sums are in f32.
    # Each partial sum is rounded too, and is up to the root of the length larger than a term.
    return allowance + moved.scaled_error * max(8.0, 2 * math.sqrt(max(0, kernel.reduction)))


def _disputed(right: Tensor, recorded: Tensor, replayed: Tensor, allowance: float) -> Tensor:
    ours, theirs = recorded.array, replayed.array.reshape(recorded.array.shape)
    agreed = ours == theirs
    if recorded.element.is_float:
        wide = np.complex128 if recorded.element.is_complex else np.float64
        allowance = max(allowance, rounding(recorded.element))
        floor = allowance * magnitude(components(ours))
        with np.errstate(all="ignore"):
            agreed = np.isclose(
                ours.astype(wide), theirs.astype(wide), allowance / 2, floor / 2, True
            )
    return Tensor.from_array(
        np.where(agreed, ours, right.array.reshape(ours.shape)), recorded.element
    )
