"""How far two float tensors may differ. `docs/reports.md` gives the reasons for the numbers."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from iree_replay.bundle.records import Dispatch, Kernel, Outline
from iree_replay.options import Tolerance
from iree_replay.values.elements import ElementType

# Past this, a wrong result would pass for rounding.
CAP = 0.25
# Wide types leave room for approximated exp, tanh and erf. In narrow ones, rounding dwarfs that.
_WIDE_EPSILONS, _NARROW_EPSILONS = 512, 4
_SUM_EPSILONS = 1.5
_SUMMING_NAME = re.compile("matmul|matvec|conv|reduction|softmax|attention")

# atol and rtol, by the type of a real element.
_PRESETS = {
    "iree": {"f16": (1e-3, 1e-5), "bf16": (1e-2, 1e-5), "f32": (1e-4, 1e-5), "f64": (1e-4, 1e-5)},
    "torch": {
        "f16": (1e-5, 1e-3),
        "bf16": (1e-5, 1.6e-2),
        "f32": (1e-5, 1.3e-6),
        "f64": (1e-7, 1e-7),
    },
}


@dataclass(frozen=True)
class Rule:
    """An element passes within `atol + rtol * |first|`.

    If `scaled`, it passes within `rtol` times the larger of `|first|` and the tensor's magnitude,
    or within `atol`.
    """

    atol: float = 0.0
    rtol: float = 0.0
    scaled: bool = False


def rule_for(tolerance: Tolerance, element: ElementType, allowance: float = 0.0) -> Rule:
    """`allowance` is the relative error that the computation explains, for the default rule."""
    if not element.is_float:
        return Rule()
    if tolerance.adaptive:
        # Devices may flush denormals to zero. In f16 and below, those are numbers in daily use.
        tiny = element.smallest_normal
        floor = tiny if tiny < 1e-30 else tiny * element.epsilon * (2 if element.bits > 8 else 1)
        return Rule(floor, min(CAP, max(allowance, rounding(element))), scaled=True)
    real = {"cf64": "f32", "cf128": "f64"}.get(element.name, element.name)
    atol, rtol = _PRESETS.get(tolerance.preset, {}).get(real, (0.0, 0.0))
    return Rule(
        atol if tolerance.atol is None else tolerance.atol,
        rtol if tolerance.rtol is None else tolerance.rtol,
    )


def rounding(element: ElementType | None) -> float:
    """The relative error that a few operations in this type explain."""
    if element is None:
        return 0.0
    return min(CAP, element.epsilon * (_WIDE_EPSILONS if element.bits >= 32 else _NARROW_EPSILONS))


class Ran(Protocol):
    """A dispatch in a bundle, or one that has just finished."""

    @property
    def record(self) -> Dispatch: ...

    @property
    def kernel(self) -> Kernel | None: ...


def own_allowance(execution: Ran) -> float:
    """The relative error that one dispatch explains, given equal inputs."""
    record = execution.record
    results = [ref.element for ref in record.results or ()]
    tensors = record.operands or record.results or ()
    longest = max((size for ref in tensors for size in ref.shape), default=1)
    if execution.kernel is not None:
        return _allowance(execution.kernel, results, longest)
    # A stock trace gives a name and tensors, and the rest must be guessed from those.
    narrowest = max(results, key=lambda element: element.epsilon, default=None)
    summed = longest if _SUMMING_NAME.search(record.name) else 0
    guess = Kernel("", "", accumulator=narrowest, reduction=summed)
    return _allowance(guess, results + [ref.element for ref in tensors], 1)


def combined(own: float, inherited: float) -> float:
    """Rounding errors are independent, so they add up as squares."""
    return min(CAP, math.hypot(own, inherited))


def whole_allowance(outlines: Iterable[Outline | None], longest: int) -> float:
    """For outputs whose dispatches were not traced: as if all stood in one chain."""
    total = 0.0
    for outline in outlines:
        for site in outline.sites if outline else ():
            assert outline is not None
            results = [result.type.element for result in site.results]
            total = combined(_allowance(outline.kernels[site.kernel], results, longest), total)
    return total


def _allowance(kernel: Kernel, elements: list[ElementType], longest: int) -> float:
    length = max(0, kernel.reduction) * (longest if kernel.dynamic_reduction else 1)
    summing = (
        _SUM_EPSILONS * math.sqrt(length) * kernel.accumulator.epsilon if kernel.accumulator else 0
    )
    return min(CAP, max(summing, rounding(kernel.precision), *map(rounding, elements)))
