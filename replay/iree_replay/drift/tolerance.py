"""How far two float tensors may differ. `docs/reports.md` gives the reasons for the numbers."""

from __future__ import annotations

import collections
import math
import re
from dataclasses import dataclass
from typing import Protocol

from iree_replay.bundle.reader import Execution, Scope
from iree_replay.bundle.records import Dispatch, Kernel, Site, TensorRef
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
    """The relative error that one dispatch's arithmetic explains, given equal inputs.

    Each result may also be off by the rounding of its own type, which `rule_for` adds.
    """
    record = execution.record
    tensors = record.operands or record.results or ()
    if (kernel := execution.kernel) is not None:
        length = None if kernel.dynamic_reduction else 1
        if length is None and record.operands is None and isinstance(execution, Execution):
            length = summed_by_arguments(execution.site, execution.scope)
        return kernel_allowance(kernel, [], _summed_length(record) if length is None else length)
    # A stock trace gives a name and tensors, and the rest must be guessed from those.
    results = [ref.element for ref in record.results or ()]
    narrowest = max(results, key=lambda element: element.epsilon, default=None)
    summed = _summed_length(record) if _SUMMING_NAME.search(record.name) else 0
    guess = Kernel("", "", accumulator=narrowest, reduction=summed)
    return kernel_allowance(guess, [ref.element for ref in tensors], 1)


def passed_on(own: float, result: TensorRef, inherited: float) -> float:
    """What rounding explains of one result, and so of all that is made from it."""
    return combined(max(own, rounding(result.element)), inherited)


def summed_by_arguments(site: Site | None, scope: Scope) -> int | None:
    """The length of a site's dynamic sum, if the shapes of a call's arguments give it."""
    if site is None or plain_name(site.function) != plain_name(scope.begin.function):
        return None
    sizes = {
        (position, axis): size
        for position, ref in enumerate(scope.begin.arguments)
        if isinstance(ref, TensorRef)
        for axis, size in enumerate(ref.shape)
    }
    found = [size for at, size in sizes.items() if at in site.summed]
    return max(found) if found and len(found) == len(site.summed) else None


def plain_name(function: str) -> str:
    """PyTorch's `main` only waits for `main$async`."""
    return function.removesuffix("$async")


def _summed_length(record: Dispatch) -> int:
    """The longest dimension of an operand that no result has; in a softmax, the last one."""
    results = record.results or ()
    smallest = sorted((ref.shape for ref in results), key=len)[:1]
    kept = collections.Counter(size for shape in smallest for size in shape)
    shapes = [ref.shape for ref in record.operands or ()]
    gone = [size for shape in shapes for size in collections.Counter(shape) - kept]
    if record.operands is None:
        gone = list(kept)  # Statistics do not tell, and a sum is often about as long as a side.
    return max(gone or [ref.shape[-1] for ref in results if ref.shape], default=1)


def combined(own: float, inherited: float) -> float:
    """Rounding errors are independent, so they add up as squares."""
    return min(CAP, math.hypot(own, inherited))


def kernel_allowance(kernel: Kernel, elements: list[ElementType], longest: int) -> float:
    """With results of these `elements`, and a dynamic sum of `longest` terms if it has one."""
    length = max(0, kernel.reduction) * (longest if kernel.dynamic_reduction else 1)
    summing = (
        _SUM_EPSILONS * math.sqrt(length) * kernel.accumulator.epsilon if kernel.accumulator else 0
    )
    return min(CAP, max(summing, rounding(kernel.precision), *map(rounding, elements)))
