"""Values on the host: what goes into a call and what comes out."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from iree_replay.errors import UsageError
from iree_replay.values.elements import BYTES, ElementType

Bytes: TypeAlias = NDArray[np.uint8]
Container: TypeAlias = Literal["view", "hal.buffer", "vm.buffer"]
ScalarType: TypeAlias = Literal["i32", "i64", "f32", "f64"]

MAX_RANK = 64
MAX_NESTING = 16


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    """Dense row-major bytes, exactly as a device holds them.

    `container` is how the VM passes them: in a buffer view, or in a bare buffer with no type.
    """

    element: ElementType
    shape: tuple[int, ...]
    data: Bytes
    container: Container = "view"

    def __post_init__(self) -> None:
        needed = self.element.byte_length(self.size)
        if self.data.size != needed:
            raise UsageError(f"{self.type} takes {needed} bytes, but {self.data.size} were given")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> str:
        return type_name(self.element, self.shape)

    @property
    def array(self) -> NDArray[Any]:
        """The elements, unpacked. Types of an unknown width come as their flat bytes."""
        element = self.element
        if element.is_packed:
            return _unpack(self.data, element)[: self.size].reshape(self.shape)
        if element.dtype == np.bool_:
            # Devices leave anything in the upper seven bits of an i1.
            return (self.data & 1).view(np.bool_).reshape(self.shape)
        if element.bits != element.dtype.itemsize * 8:
            return self.data
        return self.data.view(element.dtype).reshape(self.shape)

    def retyped(self, declared: ElementType) -> Tensor:
        """Floats that the HAL has no code for come from a device as integers."""
        if declared.hal_code == declared.code:
            return self
        return Tensor(declared, self.shape, self.data, self.container)

    @staticmethod
    def from_array(values: ArrayLike, element: ElementType | None = None) -> Tensor:
        """Takes an array of any layout or byte order, converted to `element` if one is given."""
        array = np.asarray(values)
        element = element or ElementType.of(array.dtype)
        flat = np.ascontiguousarray(array, dtype=element.dtype).reshape(-1).view(np.uint8)
        return Tensor(element, array.shape, _pack(flat, element) if element.is_packed else flat)

    @staticmethod
    def from_bytes(data: Bytes, container: Container = "view") -> Tensor:
        return Tensor(BYTES, (data.size,), data, container)


@dataclass(frozen=True)
class Scalar:
    """A number that the VM passes by value."""

    type: ScalarType
    value: int | float

    def as_tensor(self) -> Tensor:
        return Tensor.from_array(self.value, ElementType.parse(self.type))


@dataclass(frozen=True)
class Opaque:
    """A VM object whose contents cannot be read, such as a custom module's own type."""

    description: str


# A tuple is a VM list, and None a null reference.
Value: TypeAlias = "Tensor | Scalar | Opaque | tuple[Value, ...] | None"


def type_name(element: ElementType, shape: tuple[int | None, ...]) -> str:
    """Spells a type as `2x?xf32`."""
    return "x".join([*("?" if size is None else str(size) for size in shape), element.name])


def _unpack(data: Bytes, element: ElementType) -> NDArray[Any]:
    bits = element.bits
    # Moving each field to the top of its byte lets the shift back extend a sign.
    raised = data[:, np.newaxis] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    fields = raised.reshape(-1).view(np.int8 if element.dtype == np.int8 else np.uint8)
    return (fields >> (8 - bits)).view(element.dtype)


def _pack(fields: Bytes, element: ElementType) -> Bytes:
    bits = element.bits
    padded = np.pad(fields & ((1 << bits) - 1), (0, -fields.size % (8 // bits)))
    shifted = padded.reshape(-1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8)
    packed: Bytes = np.bitwise_or.reduce(shifted, axis=1)
    return packed
