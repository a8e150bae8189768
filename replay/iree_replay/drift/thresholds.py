"""Our tolerance in the terms of `iree-run-module --expected_output`.

That passes an element within `atol + rtol * |expected|`, with one `atol` for each float type and
one `rtol` in all. It compares every other type bit for bit.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from iree_replay.bundle.masks import magnitude
from iree_replay.bundle.statistics import components
from iree_replay.drift.metrics import measure
from iree_replay.drift.tolerance import Rule
from iree_replay.values.elements import F32, F64, ElementType
from iree_replay.values.tensor import Tensor

_APPROXIMATE = ("f16", "bf16", "f32", "f64")
# Our rule takes the larger of two terms where theirs adds them. With each term under half, an
# element that fails ours fails theirs.
_TIGHTER = 0.49


@dataclass(frozen=True)
class Check:
    """One output: its right values, the wrong side's if they are known, and our rule for it."""

    right: Tensor
    wrong: Tensor | None
    rule: Rule


@dataclass(frozen=True)
class Round:
    """One run of `iree-run-module`: the checks that it makes, by position, and its thresholds."""

    checks: Sequence[int]
    atol: Mapping[str, float]
    rtol: float


def comparable(tensor: Tensor) -> Tensor:
    """The same memory, in a type that `iree-run-module` compares properly."""
    element = tensor.element
    if element.is_complex:
        return Tensor(F32 if element.bits == 64 else F64, (*tensor.shape, 2), tensor.data)
    if element.name == "i1":
        return Tensor.from_array(tensor.array)  # Only the low bit counts for us, but all for it.
    if element.name in _APPROXIMATE or (element.is_integer and not element.is_packed):
        return Tensor(element, tensor.shape, tensor.data)
    # It aborts on a mismatch in an 8-bit float or a packed type.
    return Tensor(ElementType.parse("ui8"), (tensor.data.size,), tensor.data)


def is_stricter(check: Check) -> bool:
    """Whether it allows no rounding where we do."""
    exact = comparable(check.right).element.name not in _APPROXIMATE
    return exact and bool(check.rule.atol or check.rule.rtol)


def rounds(checks: Sequence[Check]) -> list[Round]:
    """Thresholds that suit every output and, if the fault slips through those, a closer look."""
    whole = _round(checks, range(len(checks)))
    if any(_catches(whole, check) for check in checks):
        return [whole]
    for factor in (1, _TIGHTER):
        for at, check in enumerate(checks):
            closer = _round(checks, [at], factor)
            if _catches(closer, check) and not _passes(check, check.rule):
                return [whole, closer] if len(checks) > 1 else [closer]
    return [whole]


def _round(checks: Sequence[Check], chosen: Sequence[int], factor: float = 1) -> Round:
    atols: dict[str, float] = {}
    rtol = 0.0
    for check in (checks[at] for at in chosen):
        right, rule = comparable(check.right), check.rule
        if (name := right.element.name) in _APPROXIMATE:
            floor = rule.rtol * magnitude(components(right.array)) if rule.scaled else 0.0
            atols[name] = max(atols.get(name, 0.0), _short(factor * max(rule.atol, floor)))
            rtol = max(rtol, _short(factor * rule.rtol))
    return Round(chosen, atols, rtol)


def _catches(given: Round, check: Check) -> bool:
    atol = given.atol.get(comparable(check.right).element.name)
    return not _passes(check, Rule() if atol is None else Rule(atol, given.rtol))


def _passes(check: Check, rule: Rule) -> bool:
    return check.wrong is None or measure(check.right, check.wrong, rule).within_tolerance


def _short(value: float) -> float:
    return float(f"{value:.3g}")
