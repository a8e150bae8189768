"""Python values on their way into a call, and out of it."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from iree_replay.errors import UsageError
from iree_replay.runtime import transfer
from iree_replay.runtime.devices import Device
from iree_replay.runtime.transfer import Native
from iree_replay.values.signature import Signature, TensorType, fit_scalar
from iree_replay.values.tensor import MAX_NESTING, Scalar, Tensor


class DeviceValue:
    """A tensor on the device. A call that takes it uses it in place, and may change it."""

    def __init__(self, device: Device, native: Native) -> None:
        self._device, self._native = device, native

    @property
    def shape(self) -> tuple[int, ...]:
        return self._type()[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._type()[0].dtype

    def numpy(self) -> NDArray[Any]:
        """A copy of the elements as they are now."""
        return self._tensor().array.copy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<DeviceValue {TensorType(*self._type())} on {self._device.info.uri}>"

    def _type(self) -> transfer.Type:
        found = transfer.type_of(self._native)
        return found or (self._tensor().element, self._tensor().shape)

    def _tensor(self) -> Tensor:
        value = transfer.download(self._device, self._native)
        if not isinstance(value, Tensor):
            raise UsageError("this value is not a tensor; it can only be passed to another call")
        return value


def to_arguments(device: Device, signature: Signature, values: tuple[object, ...]) -> list[Native]:
    signature.check_count(len(values))
    natives = []
    for position, (value, slot) in enumerate(zip(values, signature.arguments, strict=True)):
        try:
            if slot.type != "ref":
                native = fit_scalar(
                    value.numpy() if isinstance(value, DeviceValue) else value, slot.type
                )
            else:
                native = _reference(device, value, slot.tensor, 0)
                native = transfer.buffer_of(native) if slot.buffer else native
        except UsageError as error:
            raise UsageError(f"input {position} of {signature.name}: {error}") from None
        if found := transfer.type_of(native):
            signature.check_tensor(position, *found)
        natives.append(native)
    return natives


def from_result(device: Device, native: Native) -> Any:
    if isinstance(native, Scalar):
        return native.value
    if transfer.is_list(native):
        return [from_result(device, item) for item in transfer.unpack(native)]
    return None if native is None else DeviceValue(device, native)


def to_tensor(value: object, wanted: TensorType | None = None) -> Tensor:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise UsageError(f"it is not an array: {error}") from None
    if wanted is None or array.dtype.kind in "OUS":
        return Tensor.from_array(array)
    # Python's own numbers have no width, and NumPy has no packed types: the program decides.
    untyped = not hasattr(value, "dtype") and (
        array.dtype.kind
        in ("biufc" if wanted.element.is_complex else "biuf" if wanted.element.is_float else "biu")
    )
    if untyped or (wanted.element.is_packed and array.dtype.kind in "iu"):
        fitted = Tensor.from_array(array, wanted.element)
        if wanted.element.is_integer and not np.array_equal(fitted.array, array):
            raise UsageError(f"its values do not fit in {wanted.element}")
        return fitted
    return Tensor.from_array(array)


def _reference(device: Device, value: object, wanted: TensorType | None, depth: int) -> Native:
    if isinstance(value, DeviceValue):
        same = value._device.hal is device.hal
        return value._native if same else transfer.upload(device, value._tensor())
    if (native := transfer.native_of(value)) is not None or value is None:
        return native
    if wanted is None and isinstance(value, list | tuple):
        if depth >= MAX_NESTING - 1:
            raise UsageError(f"lists are nested more than {MAX_NESTING - 1} deep")
        return transfer.pack([_reference(device, item, None, depth + 1) for item in value])
    if depth and isinstance(value, numbers.Real):
        return fit_scalar(value, "i64" if isinstance(value, numbers.Integral) else "f64")
    return transfer.upload(device, to_tensor(value, wanted))
