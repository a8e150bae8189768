"""What a `.vmfb` tells about itself, and whether this machine can run it."""

from __future__ import annotations

import platform
import re
from dataclasses import dataclass
from pathlib import Path

from iree_replay.errors import DeviceError

_TARGET = re.compile(rb'#hal\.executable\.target<"([\w-]+)", "([\w-]+)"')
_FEATURES = re.compile(rb'cpu_features = "([^"]*)"')
_MACHINES = {"arm64": "arm_64", "aarch64": "arm_64", "amd64": "x86_64", "riscv64": "riscv_64"}
# The extensions that generated code can use, as LLVM names them and as Linux does.
_CHECKED = re.compile(
    r"avx.*|amx.*|s?sse[34].*|fma4?|f16c|bmi2?|gfni|dotprod|i8mm|bf16|s[vm]e2?|fullfp16"
)
_LINUX_NAMES = {"sse3": "pni", "bmi": "bmi1", "dotprod": "asimddp", "fullfp16": "asimdhp"}


@dataclass(frozen=True)
class Needs:
    """Empty fields are unknown, or do not matter: a module with no kernels runs anywhere."""

    backend: str = ""
    machine: str = ""
    cpu_features: tuple[str, ...] = ()


def is_binary(data: bytes) -> bool:
    return data.startswith(b"PK\x03\x04") or data[8:12] == b"IREE"


def has_traces(binary: bytes) -> bool:
    return b"buffer_view.trace" in binary


def needs_of(binary: bytes) -> Needs:
    """Read from the target's description, which a module carries for its own error message."""
    targets = _TARGET.findall(binary)
    if len({backend for backend, _ in targets}) != 1:
        return Needs()
    backend, kind = (part.decode() for part in targets[0])
    if backend != "llvm-cpu":
        return Needs(backend)
    listed = b",".join(_FEATURES.findall(binary)).decode(errors="replace").split(",")
    features = {name[1:] for name in listed if name[:1] == "+" and _CHECKED.fullmatch(name[1:])}
    return Needs(backend, kind.rpartition("-")[2], tuple(sorted(features)))


def check_runs_here(needs: Needs, name: str) -> None:
    """The runtime does not check CPU features: it would die of an illegal instruction."""
    here = platform.machine().lower()
    if needs.machine not in ("", _MACHINES.get(here, here)):
        raise DeviceError(f"{name} is built for {needs.machine}, and this machine is {here}")
    present = _host_features() if needs.cpu_features else set()
    missing = [f for f in needs.cpu_features if _bare(_LINUX_NAMES.get(f, f)) not in present]
    if missing:
        raise DeviceError(
            f"{name} is built for CPU features that this machine lacks or does not report "
            f"({', '.join(missing)}); compile it with --iree-llvmcpu-target-cpu=host or generic"
        )


def _bare(feature: str) -> str:
    return re.sub(r"[\W_]", "", feature)


def _host_features() -> set[str]:
    try:
        line = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    except OSError:
        return set()
    return set(map(_bare, line[1].split())) if line else set()
