"""What one run shows by itself: where NaN, Inf and all-zero results first appear."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Literal, TypeAlias

import numpy as np

from iree_replay.bundle.frames import Health
from iree_replay.bundle.reader import BundleReader, Execution
from iree_replay.bundle.records import TensorRef, leaves, tensors_in
from iree_replay.drift.findings import HealthReport, SideName
from iree_replay.drift.places import source_line

Kind: TypeAlias = Literal["nan", "inf", "all_zero"]

# For each kind: its flag in the index, and how many elements of a tensor are of it.
_KINDS: dict[Kind, tuple[Health, Callable[[TensorRef], int]]] = {
    "nan": (Health.NAN, lambda ref: ref.statistics.nans),
    "inf": (Health.INFINITY, lambda ref: ref.statistics.infinities),
    "all_zero": (Health.ALL_ZERO, lambda ref: ref.size * ref.all_zero),
}
# Outputs are looked at in this many calls, so that a summary takes no longer for a long run.
_MAX_CALLS = 256


def health_of(bundle: BundleReader, side: SideName) -> list[HealthReport]:
    found = []
    for kind in _KINDS:
        made = _first_dispatch(bundle, side, kind)
        # An output of zeros matters even where some harmless dispatch gave zeros before.
        output = _first_output(bundle, side, kind) if made is None or kind == "all_zero" else None
        found += [each for each in (made, output) if each is not None]
    return found


def _first_dispatch(bundle: BundleReader, side: SideName, kind: Kind) -> HealthReport | None:
    flag, count = _KINDS[kind]
    for scope in bundle.traced:
        for execution in bundle.executions(scope, flag):
            result = next((ref for ref in execution.record.results or () if count(ref)), None)
            if result is not None and not _given(execution, kind):
                line = source_line(bundle, execution)
                where = execution.location, line, _position(result, kind), count(result)
                return HealthReport(side, kind, execution.id, execution.name, scope.call, *where)
    return None


def _given(execution: Execution, kind: Kind) -> bool:
    """Whether the dispatch only passes on what its operands had."""
    operands: Iterable[TensorRef] | None = execution.record.operands
    if operands is None:
        operands = [] if kind == "all_zero" else tensors_in(execution.scope.begin.arguments)
    counts = list(map(_KINDS[kind][1], operands))
    if kind == "all_zero":
        return execution.record.operands is not None and all(counts)
    return any(counts)


def _first_output(bundle: BundleReader, side: SideName, kind: Kind) -> HealthReport | None:
    count = _KINDS[kind][1]
    for scope in bundle.judged[:_MAX_CALLS]:
        if scope.call is None or scope.end is None:
            continue
        outputs = [(f"result {path}", value) for path, value in leaves(scope.end.results)]
        outputs += [(f"argument {change.argument}", change.value) for change in scope.end.changes]
        for name, ref in outputs:
            if isinstance(ref, TensorRef) and count(ref):
                position = _position(ref, kind)
                return HealthReport(
                    side, kind, None, name, scope.call, None, None, position, count(ref)
                )
    return None


def _position(ref: TensorRef, kind: Kind) -> list[int] | None:
    first = {"nan": ref.statistics.first_nan, "inf": ref.statistics.first_infinity}.get(kind)
    if first is None or not 0 <= first < ref.size:
        return None
    return [int(index) for index in np.unravel_index(first, ref.shape)]
