"""Moving values between the host and the VM."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from iree_replay.errors import ProgramError, UsageError
from iree_replay.runtime.devices import Device, open_device
from iree_replay.runtime.native import FAILURES, binding, brief, instance, rt
from iree_replay.values.elements import ElementType, element_type
from iree_replay.values.tensor import MAX_NESTING, Bytes, Opaque, Scalar, Tensor, Value

# What the VM holds: a Scalar, None, or one of the bindings' objects.
Native: TypeAlias = Any
Type: TypeAlias = tuple[ElementType, tuple[int, ...]]

_KNOWN = (rt.HalBufferView, rt.HalBuffer, rt.VmVariantList, binding.VmBuffer, rt.HalFence)
_BYTE = np.dtype(np.uint8)


def unpack(variants: Any) -> list[Native]:
    return [_item(variants, position) for position in range(len(variants))]


def pack(natives: Sequence[Native]) -> Any:
    variants = rt.VmVariantList(len(natives))
    for native in natives:
        if isinstance(native, Scalar):
            push = variants.push_float if native.type in ("f32", "f64") else variants.push_int
            push(native.value)
        else:
            variants.push_ref(_null() if native is None else native)
    return variants


def native_of(value: object) -> Native | None:
    """The VM object behind one of `iree.runtime`'s own values, if this is one."""
    if isinstance(value, rt.DeviceArray):
        return value._buffer_view
    return value if isinstance(value, _KNOWN) else None


def type_of(native: Native) -> Type | None:
    """A buffer view's element type and shape."""
    if not isinstance(native, rt.HalBufferView):
        return None
    return element_type(int(native.element_type)), tuple(native.shape)


def is_list(native: Native) -> bool:
    return isinstance(native, rt.VmVariantList)


def is_fence(native: Native) -> bool:
    return isinstance(native, rt.HalFence)


def buffer_of(native: Native) -> Native:
    """A view's buffer. Anything else stays as it is."""
    return native.get_buffer() if isinstance(native, rt.HalBufferView) else native


def same_buffer(first: Native, second: Native) -> bool:
    buffers = buffer_of(first), buffer_of(second)
    return all(isinstance(each, rt.HalBuffer) for each in buffers) and buffers[0] == buffers[1]


def upload(device: Device, value: Value, sharing: Native = None) -> Native:
    """With `sharing`, a tensor becomes another view of that value's buffer."""
    if isinstance(value, tuple):
        return pack([upload(device, item) for item in value])
    if isinstance(value, Opaque):
        raise UsageError(f"an argument ({value.description}) was not recorded, so cannot be passed")
    if not isinstance(value, Tensor):
        return value
    if value.container == "vm.buffer":
        held = binding.VmBuffer(value.data.size)
        np.frombuffer(held, np.uint8)[:] = value.data
        return held
    try:
        if sharing is not None:
            buffer = buffer_of(sharing)
        else:
            buffer = device.hal.allocator.allocate_buffer_copy(
                rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, device.hal, value.data
            )
        if value.container == "hal.buffer":
            return buffer
        return rt.HalBufferView(buffer, list(value.shape), value.element.hal_code)
    except FAILURES as error:
        raise ProgramError(f"cannot put a {value.type} on the device: {brief(error)}") from None


def download(device: Device, native: Native, depth: int = 0) -> Value:
    """Tensors are not copied where they can be mapped, so they change when the buffer does."""
    if native is None or isinstance(native, Scalar):
        return native
    if isinstance(native, rt.HalBufferView):
        return _tensor(native, _read(device, native.get_buffer(), native.byte_length))
    if isinstance(native, rt.HalBuffer):
        return Tensor.from_bytes(_read(device, native, native.byte_length()), "hal.buffer")
    if isinstance(native, binding.VmBuffer):
        return Tensor.from_bytes(np.frombuffer(native, np.uint8), "vm.buffer")
    if isinstance(native, rt.VmVariantList) and depth < MAX_NESTING - 1:
        return tuple(download(device, item, depth + 1) for item in unpack(native))
    if isinstance(native, rt.VmVariantList):
        return Opaque(f"a list nested more than {MAX_NESTING - 1} deep")
    return Opaque("a fence" if is_fence(native) else "a VM object of a custom type")


def traced_tensor(view: Any) -> Tensor:
    """A view given to the debug sink, which is a staging copy of its own."""
    return _tensor(view, _mapped(view, view.byte_length))


def _tensor(view: Any, data: Bytes) -> Tensor:
    try:
        return Tensor(element_type(int(view.element_type)), tuple(view.shape), data)
    except UsageError:  # A packed or tiled layout that its shape does not account for.
        return Tensor.from_bytes(data)


def _item(variants: Any, position: int) -> Native:
    item = variants.get_variant(position)
    if isinstance(item, int | float):
        (kind,) = variants.get_serialized_trace_value(position).keys() - {"type"}
        return Scalar(kind if kind in ("i64", "f32", "f64") else "i32", item)
    if item is None:
        return None
    kind = next((kind for kind in _KNOWN if item.isinstance(kind)), None)
    return item if kind is None else variants.get_as_object(position, kind)


def _mapped(buffer: Any, length: int) -> Bytes:
    if not length:
        return np.empty(0, np.uint8)
    data: Bytes = buffer.map().asarray([length], _BYTE)
    return data


def _read(device: Device, buffer: Any, length: int) -> Bytes:
    try:
        if device.shares_memory or not length:
            try:
                return _mapped(buffer, length)
            except FAILURES:
                pass  # A constant, or memory from a custom allocator.
        # DeviceArray.to_host() fails on Vulkan, whose host imports must be aligned.
        staging = device.hal.allocator.allocate_buffer(
            rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE,
            rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED,
            buffer.byte_length(),
        )
        done = rt.HalFence.create_at(device.hal.create_semaphore(0), 1)
        device.hal.queue_copy(buffer, staging, rt.HalFence(0), done)
        done.wait()
        return _mapped(staging, length)
    except FAILURES as error:
        raise ProgramError(f"cannot read a tensor from the device: {brief(error)}") from None


@functools.cache
def _null() -> Any:
    """The bindings cannot make a null reference, but hand one to a module written in Python."""
    caught: list[Any] = []
    interface = rt.PyModuleInterface("null", lambda _: None)
    interface.export("catch", "0r_v", lambda _, reference: caught.append(reference))
    modules = [rt.create_hal_module(instance(), open_device("local-sync").hal), interface.create()]
    context, no_device = rt.VmContext(instance(), modules), rt.VmVariantList(1)
    context.invoke(modules[0].lookup_function("devices.get"), pack([Scalar("i32", 1)]), no_device)
    context.invoke(modules[1].lookup_function("catch"), no_device, rt.VmVariantList(0))
    return caught[0]
