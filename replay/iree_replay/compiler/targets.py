"""From a device URI to the flags that compile for it."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from iree_replay.compiler.flags import name_of, value_of
from iree_replay.errors import DeviceError, UsageError

HOST = "--iree-llvmcpu-target-cpu=host"
_SELECTORS = (
    "iree-hal-target-device",
    "iree-hal-target-backends",
    "iree-hal-local-target-device-backends",
)
# For each backend: the device that it compiles for, and the prefixes of its own flags.
_BACKENDS = {
    "llvm-cpu": ("local", ("iree-llvmcpu-", "iree-llvm-")),
    "vmvx": ("local", ("iree-vmvx-",)),
    "vulkan-spirv": ("vulkan", ("iree-vulkan-", "iree-spirv-")),
    "cuda": ("cuda", ("iree-cuda-", "iree-llvmgpu-", "iree-codegen-llvmgpu-")),
    "rocm": (
        "hip",
        ("iree-rocm-", "iree-hip-", "iree-rocdl-", "iree-llvmgpu-", "iree-codegen-llvmgpu-"),
    ),
    "metal-spirv": ("metal", ("iree-metal-", "iree-spirv-")),
}
_DRIVERS = {"vulkan": "vulkan-spirv", "cuda": "cuda", "hip": "rocm", "metal": "metal-spirv"}
# The compiler rejects sm_90 and others between these. A newer card runs an older target's PTX.
_CUDA_TARGETS = (60, 70, 75, 80, 86, 89, 120)


@dataclass(frozen=True)
class Target:
    backend: str
    # The user's flags that apply here, those added for them, and those for other targets.
    own: tuple[str, ...]
    added: tuple[str, ...]
    skipped: tuple[str, ...]

    @property
    def flags(self) -> tuple[str, ...]:
        return self.added + self.own


def driver_of(uri: str) -> str:
    return uri.partition(":")[0]


def backends_of(uri: str) -> tuple[str, ...]:
    """The backends whose code the device runs, the usual one first."""
    driver = driver_of(uri)
    if driver in ("local-task", "local-sync"):
        return "llvm-cpu", "vmvx"
    if driver in _DRIVERS or driver == "amdgpu":
        return (_DRIVERS.get(driver, "rocm"),)
    raise DeviceError(
        f"unknown device {uri!r}; use local-task, local-sync, vulkan, cuda or hip, or a URI that "
        "`iree-replay devices` lists"
    )


def usual_device(backend: str) -> str:
    device = _BACKENDS.get(backend, ("local",))[0]
    return "local-task" if device == "local" else device


def choose(uri: str, flags: Sequence[str], *, portable: bool = False) -> Target:
    """Sorts the flags for a device. If `portable`, the device is on another machine."""
    selectors = [flag for flag in flags if name_of(flag) in _SELECTORS]
    selected = [word for flag in selectors for word in re.findall(r"[\w-]+", value_of(flag))]
    backends = backends_of(uri)
    backend = next((word for word in reversed(selected) if word in backends), backends[0])
    device, prefixes = _BACKENDS[backend]
    if sum(name_of(flag) == _SELECTORS[0] and _names(flag, backend) for flag in selectors) > 1:
        raise UsageError("a program sharded over several devices cannot be recorded or replayed")
    foreign = tuple(prefix for _, others in _BACKENDS.values() for prefix in others)
    own, skipped = [], []
    for flag in flags:
        name = name_of(flag)
        if flag in selectors:
            skipped += [] if _names(flag, backend) else [flag]
        elif name.startswith(foreign) and not name.startswith(prefixes):
            skipped.append(flag)
        else:
            own.append(flag)
    added = [f"--{_SELECTORS[0]}={'amdgpu' if driver_of(uri) == 'amdgpu' else device}"]
    if device == "local":
        added.append(f"--{_SELECTORS[2]}={backend}")
    added += _processor(backend, {name_of(flag) for flag in own}, portable)
    return Target(backend, tuple(own), tuple(added), tuple(skipped))


def _names(selector: str, backend: str) -> bool:
    return not {backend, _BACKENDS[backend][0]}.isdisjoint(
        re.findall(r"[\w-]+", value_of(selector))
    )


def _processor(backend: str, given: set[str], portable: bool) -> list[str]:
    if backend == "llvm-cpu" and not any(n.startswith("iree-llvmcpu-target-cpu") for n in given):
        foreign = portable or "iree-llvmcpu-target-triple" in given
        return ["--iree-llvmcpu-target-cpu=generic" if foreign else HOST]
    if backend == "cuda" and "iree-cuda-target" not in given:
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        cards = [int(cap.replace(".", "")) for cap in re.findall(r"\d+\.\d", _ask(query))]
        older = [target for target in _CUDA_TARGETS if cards and target <= min(cards)]
        return [f"--iree-cuda-target=sm_{older[-1]}"] if older else []
    if backend == "rocm" and given.isdisjoint(("iree-rocm-target", "iree-hip-target")):
        chips = set(re.findall(r"gfx\w+", _ask(["rocm_agent_enumerator"]))) - {"gfx000"}
        if len(chips) != 1:
            raise UsageError(
                "cannot tell which AMD chip to compile for; name it, as in "
                "--compile-flag=--iree-rocm-target=gfx942 (`rocminfo` prints a card's)"
            )
        return [f"--iree-rocm-target={chips.pop()}"]
    return []


def _ask(command: list[str]) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
