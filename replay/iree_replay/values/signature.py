"""What a function takes and returns, and fitting values to that."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from iree_replay.errors import UsageError
from iree_replay.values.elements import ElementType
from iree_replay.values.tensor import Scalar, ScalarType, Tensor, type_name

SlotType: TypeAlias = Literal["i32", "i64", "f32", "f64", "ref"]


@dataclass(frozen=True)
class TensorType:
    """A tensor's type in a program. A dimension of None is dynamic."""

    element: ElementType
    shape: tuple[int | None, ...]

    def admits(self, element: ElementType, shape: tuple[int, ...]) -> bool:
        return (
            self.element.same_storage(element)
            and len(shape) == len(self.shape)
            and all(want in (None, size) for want, size in zip(self.shape, shape, strict=True))
        )

    def __str__(self) -> str:
        return type_name(self.element, self.shape)


@dataclass(frozen=True)
class Slot:
    """One argument or result: its VM type and, where the program tells, its tensor type."""

    type: SlotType
    tensor: TensorType | None = None
    # Whether it is a bare `!hal.buffer`.
    buffer: bool = False

    def __str__(self) -> str:
        return str(self.tensor or ("tensor" if self.type == "ref" else self.type))


@dataclass(frozen=True)
class Signature:
    """A function as its caller sees it. The fences of an asynchronous one are left out."""

    name: str
    arguments: tuple[Slot, ...]
    results: tuple[Slot, ...]
    asynchronous: bool = False

    def check_count(self, given: int) -> None:
        wanted = len(self.arguments)
        if given != wanted:
            raise UsageError(
                f"{self} takes {wanted} input{'s' * (wanted != 1)}, but got {given}; "
                "give one for each argument, in order"
            )

    def check_tensor(self, position: int, element: ElementType, shape: tuple[int, ...]) -> None:
        slot = self.arguments[position]
        if slot.tensor is None or slot.tensor.admits(element, shape):
            return
        wrong = "shape" if slot.tensor.element.same_storage(element) else "element type"
        hint = ""
        if (element.name, slot.tensor.element.name) in (("f64", "f32"), ("cf128", "cf64")):
            hint = " (IREE narrows f64 unless compiled with --iree-input-demote-f64-to-f32=false)"
        raise UsageError(
            f"input {position} of {self.name} has the wrong {wrong}: it is "
            f"{type_name(element, shape)}; give a {slot.tensor}{hint}"
        )

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.arguments))})"


def fit_scalar(value: object, wanted: ScalarType) -> Scalar:
    """Gives a number the VM type it must have: the VM reads any other kind as zero, silently."""
    if isinstance(value, Scalar):
        value = value.value
    elif isinstance(value, Tensor):
        value = value.array
    if isinstance(value, np.ndarray | np.generic):
        if value.ndim:
            raise UsageError(f"expected one {wanted} number, but got a tensor; give a bare number")
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise UsageError(f"expected one {wanted} number, but got a {type(value).__name__}")
    if wanted in ("f32", "f64"):
        with np.errstate(over="ignore"):
            return Scalar(wanted, float(np.float32(value) if wanted == "f32" else value))
    if not isinstance(value, int) and not float(value).is_integer():
        raise UsageError(f"expected an {wanted} integer, but got {value}")
    integer, half = int(value), 1 << (int(wanted[1:]) - 1)  # type: ignore[call-overload]
    if not -half <= integer < 2 * half:
        raise UsageError(f"{integer} does not fit in an {wanted}")
    return Scalar(wanted, (integer + half) % (2 * half) - half)
