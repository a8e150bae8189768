"""Blame without experiments, for when no kernel can be run again.

A dispatch is named only if its inputs were the same, or too close to explain its results.
"""

from __future__ import annotations

import math
import re

import numpy as np

from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.records import Kernel
from iree_replay.drift.dispatches import Case, Dispatches, Error
from iree_replay.drift.findings import Difference
from iree_replay.drift.metrics import measure
from iree_replay.drift.tolerance import Rule, passed_on
from iree_replay.values.tensor import Tensor

# How much more than its inputs a well-behaved kernel's results may differ.
_MAX_GAIN = 300
# A step in a function moves the few elements that stand on it, not a quarter of them.
_STEP_SHARE, _STEP_ELEMENTS = 0.25, 16
_STEPS = re.compile(r"cmp|select|floor|ceil|round|trunc$|fpto|rem|sort|topk|bitcast|copysign|arg_")
_POLES = re.compile(r"div|sqrt|log|pow|math\.(sin|cos|tan)$|atan")


def infer(case: Case, dispatches: Dispatches) -> None:
    """Sets the status of a case from the two recordings alone."""
    difference = case.difference
    if not case.notable:
        case.acquit()
    elif case.basis != "direct" and not same_computation(case, dispatches):
        case.basis = "guessed"  # Near values alone do not show that the two mean the same.
        case.status = "close" if difference.within_tolerance else "differs"
    elif case.incoming is None:
        case.status = "introduced"
        case.explanation = "Its inputs were identical on both sides."
        if difference.estimated:
            case.explanation = "All before it was identical; its results are judged by statistics."
    elif case.stray is not None or _differing_constant(case, dispatches) is not None:
        check_operands(case, dispatches)
    elif unexplained(case, case.incoming):
        case.status = "introduced"
        case.explanation = "Its inputs were too close to explain the difference in its results."
    else:
        case.status = "close" if difference.within_tolerance else "differs"


def settle_innocent(case: Case, dispatches: Dispatches) -> None:
    """Each side's kernel does what its own IR says."""
    case.acquit()
    check_operands(case, dispatches)
    if case.status != "inherited" or case.basis == "guessed":
        return
    if case.incoming is None and not dispatches.tolerance.adaptive:
        case.status = "introduced"
        case.explanation = "Its inputs were identical, and the builds round differently."
    elif case.incoming is None or (
        dispatches.tolerance.adaptive and unexplained(case, case.incoming)
    ):
        case.status = "differs"
        case.explanation = (
            "Each build's kernel does what its own IR says, yet its inputs do not explain the "
            "difference. The builds may disagree on the IR itself."
        )


def check_operands(case: Case, dispatches: Dispatches) -> None:
    """Says so if the difference came in through an operand that no dispatch made."""
    constant = _differing_constant(case, dispatches)
    position = case.stray if constant is None else constant
    operands = case.first.record.operands
    if position is None or operands is None or not case.notable:
        return
    weights = {e.digest: e.key for p in dispatches.first.parameters.values() for e in p.entries}
    case.status = "differs"
    if key := weights.get(operands[position].digest):
        case.explanation = f"It reads the weight {key}, which is not the same on both sides."
    elif constant is not None:
        case.status = "introduced"
        case.explanation = f"Its operand {position} is a constant that the two builds disagree on."
    else:
        case.explanation = (
            f"Its operand {position} already differs, though no traced dispatch made it so. Look "
            "at what lies between dispatches: a copy, a fill, an upload, an untraced loop."
        )


def has_steps(kernel: Kernel) -> bool:
    """Whether it rounds, compares or selects, so that a tiny change in can be a large one out."""
    return any(map(_STEPS.search, kernel.operations))


def few(difference: Difference) -> bool:
    """Whether no more elements differ than may stand on a step."""
    share, count = difference.mismatched_share or 0.0, difference.mismatched or 0
    return share < _STEP_SHARE or count < _STEP_ELEMENTS


def unexplained(case: Case, incoming: Error) -> bool:
    """Whether the results differ by far more than the operands' difference can account for."""
    difference, kernel, operands = case.difference, case.first.kernel, case.first.record.operands
    results = case.first.record.results or ()
    if (
        operands is None
        or incoming.beyond
        or case.first.record.scalars != case.second.record.scalars
    ):
        return False
    if not all(ref.element.is_float for ref in results) or not math.isfinite(
        difference.scaled_error
    ):
        return False
    operations = " ".join(kernel.operations) if kernel else ""
    if "softmax" not in case.first.name and any(map(_POLES.search, operations.split())):
        return False
    steps = has_steps(kernel) if kernel else "matmul" not in case.first.name
    if steps and few(difference):
        return False
    # Cancellation magnifies relative error without bound, but not absolute error.
    peak = max((max(-r.statistics.minimum, r.statistics.maximum) for r in operands), default=1.0)
    length = max(1, kernel.reduction if kernel else max(max(r.shape, default=1) for r in operands))
    reach = 4 * incoming.absolute * max(1.0, peak) * math.sqrt(length)
    relative = difference.scaled_error > _own(case) + _MAX_GAIN * incoming.scaled
    return relative and difference.max_abs_error > reach


def same_computation(case: Case, dispatches: Dispatches) -> bool:
    """For a pair from two builds: whether both do the same arithmetic, in the same layout."""
    ours, theirs = case.first.kernel, case.second.kernel
    if ours is not None and theirs is not None:
        if (ours.operations, ours.reduction) != (theirs.operations, theirs.reduction):
            return False
    elif case.first.name != case.second.name:
        return False
    shapes = [[r.shape for r in each.record.results or ()] for each in (case.first, case.second)]
    return shapes[0] == shapes[1] and not _permuted(case, dispatches.first, dispatches.second)


def _own(case: Case) -> float:
    return max((passed_on(case.own, r, 0.0) for r in case.first.record.results or ()), default=0.0)


@np.errstate(invalid="ignore")  # Widening a signalling NaN warns.
def _permuted(case: Case, first: BundleReader, second: BundleReader) -> bool:
    for a, b in zip(
        case.first.record.results or (), case.second.record.results or (), strict=False
    ):
        if a.digest != b.digest and a.kept and b.kept and not a.element.is_complex:
            ours, theirs = (
                Tensor.from_array(np.sort(bundle.tensor(ref).array.astype(np.float64), axis=None))
                for bundle, ref in ((first, a), (second, b))
            )
            if measure(
                ours, theirs, Rule(1e-300, _own(case) or 1e-12, scaled=True)
            ).within_tolerance:
                return True
    return False


def _differing_constant(case: Case, dispatches: Dispatches) -> int | None:
    """An operand that is part of the program, differs, and was not computed at start-up."""
    site, ours, theirs = case.first.site, case.first.record.operands, case.second.record.operands
    if site is None or ours is None or theirs is None or case.basis != "direct":
        return None
    for position, (operand, a, b) in enumerate(zip(site.operands, ours, theirs, strict=False)):
        error = dispatches.errors.get(a.digest) if a.digest != b.digest else None
        if operand.constant and error and error.notable and a.digest not in dispatches.computed:
            return position
    return None
