"""Opening devices, and describing them."""

from __future__ import annotations

import functools
import gc
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from iree_replay.bundle.records import DeviceInfo
from iree_replay.errors import DeviceError, UsageError
from iree_replay.runtime.native import FAILURES, binding, brief, instance, rt

_ADVICE = {
    "vulkan": "install a Vulkan driver (on Debian, mesa-vulkan-drivers and libvulkan1)",
    "cuda": "it needs an NVIDIA card and its driver",
    "hip": "it needs an AMD card and ROCm",
}
_allocators: list[str] = []


@dataclass(eq=False)
class Device:
    hal: Any
    info: DeviceInfo

    @property
    def shares_memory(self) -> bool:
        return self.info.uri.startswith("local-")


def apply_flags(flags: Sequence[str]) -> None:
    """The runtime's flags are global, and must be set before the first device is opened."""
    for flag in flags:
        name, _, value = flag.partition("=")
        if name == "--device_allocator":
            _allocators.append(value)  # Only IREE's own tools read this flag.
            continue
        try:
            binding.parse_flags(flag)
        except FAILURES as error:
            raise UsageError(f"the runtime refuses the flag {flag}: {brief(error)}") from None


@functools.cache
def open_device(uri: str) -> Device:
    instance()
    if uri.partition(":")[0] not in driver_names():
        raise DeviceError(
            f"unknown device {uri!r}; use one of {', '.join(driver_names())}, or a URI that "
            "`iree-replay devices` lists"
        )
    return Device(_create(uri), describe(uri))


def reopen(device: Device) -> None:
    """Works around a fault of IREE's: a context's weights are freed only with its device.

    No buffer of the device may be in use, since releasing one later would crash.
    """
    gc.collect()
    device.hal = None
    device.hal = _create(device.info.uri)


def _create(uri: str) -> Any:
    try:
        return rt.get_driver(uri).create_device_by_uri(uri, allocators=_allocators or None)
    except FAILURES as error:
        advice = _ADVICE.get(uri.partition(":")[0], "check the URI and the runtime flags")
        raise DeviceError(
            f"cannot open the device {uri}: {brief(error)}; {advice}. "
            "`iree-replay devices` lists those that work"
        ) from None


def adopt(hal: Any, uri: str | None = None) -> Device:
    """A device that the caller made."""
    if not isinstance(hal, rt.HalDevice):
        raise UsageError(
            f"a device is a URI or an iree.runtime.HalDevice, not {type(hal).__name__}"
        )
    instance()
    if uri is None:
        # A device tells nothing but an identifier, which starts with its driver's name.
        known = (name for name in driver_names() if repr(hal).startswith(name))
        uri = next(known, repr(hal))
    return Device(hal, describe(uri))


def allocator_statistics(device: Device) -> str:
    return str(device.hal.allocator.formatted_statistics)


def driver_names() -> list[str]:
    return sorted(rt.query_available_drivers())


def describe(uri: str) -> DeviceInfo:
    path = uri.partition("://")[2].partition("?")[0]
    try:
        found = list_devices(uri.partition(":")[0])
    except DeviceError:
        found = []
    for ordinal, info in enumerate(found):
        if path in ("", str(ordinal), info.uri.partition("://")[2]):
            return DeviceInfo(uri, info.name, info.driver_version, info.software)
    return DeviceInfo(uri)


def list_devices(name: str) -> list[DeviceInfo]:
    if name.startswith("local-"):
        return [DeviceInfo(name, "CPU")]
    try:
        driver = rt.get_driver(name)
        found = [
            (device, driver.dump_device_info(device["device_id"]))
            for device in driver.query_available_devices()
        ]
    except FAILURES as error:
        raise DeviceError(f"{brief(error)}; {_ADVICE.get(name, 'check its driver')}") from None
    if not found:
        raise DeviceError(f"the driver finds no device; {_ADVICE.get(name, 'check its driver')}")
    infos = []
    for device, text in found:
        facts = dict(re.findall(r"^[- ]*([\w-]+): (.*)$", text, re.MULTILINE))
        version = facts.get("driver_info") or facts.get("driver-version", "")
        uri = f"{name}://{device['path']}" if device["path"] else name
        infos.append(
            DeviceInfo(uri, facts.get("name", device["name"]), version, facts.get("type") == "cpu")
        )
    return infos
