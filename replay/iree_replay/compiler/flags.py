"""Compiler flags: merging them by name, and telling the harmless ones from the rest."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from iree_replay.errors import UsageError
from iree_replay.options import Build

# These say what to produce and where to put it, which is this tool's business.
RESERVED = frozenset({"o", "compile-to", "compile-from", "output-format", "compile-mode"})

# Flags that take free text are harmless only while that text cannot be a path or a pipeline.
_PLAIN_TEXT = re.compile(r"[\w+,:=\[\]-]*(\.\d[\w+,-]*)*")
_TEXT_FLAGS = frozenset(
    {
        "iree-cuda-target",
        "iree-cuda-target-features",
        "iree-hal-default-device",
        "iree-hal-local-host-device-backends",
        "iree-hal-local-target-device-backends",
        "iree-hal-target-backends",
        "iree-hal-target-device",
        "iree-hip-target",
        "iree-hip-target-features",
        "iree-input-type",
        "iree-llvmcpu-enable-llvm-ukernels",
        "iree-llvmcpu-enable-ukernels",
        "iree-llvmcpu-target-abi",
        "iree-llvmcpu-target-cpu",
        "iree-llvmcpu-target-cpu-features",
        "iree-llvmcpu-target-triple",
        "iree-rocm-enable-ukernels",
        "iree-rocm-target",
        "iree-rocm-target-features",
        "iree-vulkan-target",
        "iree-vulkan-target-features",
    }
)


def name_of(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0]


def value_of(flag: str) -> str:
    return flag.partition("=")[2]


def is_harmless(flag: str) -> bool:
    """Whether the flag can neither run a program nor read or write a file."""
    name = name_of(flag)
    known = name in _TEXT_FLAGS or name in _switches()
    return known and flag.startswith("-") and bool(_PLAIN_TEXT.fullmatch(value_of(flag)))


def check_own(flags: Iterable[str]) -> None:
    for flag in flags:
        if not flag.startswith("-") or "\0" in flag:
            raise UsageError(f"{flag!r} is not a compiler flag; write it as --name=value")
        if name_of(flag) in RESERVED:
            raise UsageError(f"the compiler flag {flag} cannot be honoured; leave it out")


def merge(stored: Sequence[str], build: Build) -> tuple[str, ...]:
    """The stored flags, less those dropped or overridden by name, then the user's."""
    check_own(build.flags)
    replaced = {name_of(flag) for flag in (*build.flags, *build.drop_flags)}
    return (*(flag for flag in stored if name_of(flag) not in replaced), *build.flags)


def check_trusted(flags: Iterable[str], build: Build) -> None:
    """Refuses stored flags that the user has neither typed nor consented to."""
    risky = [flag for flag in flags if flag not in build.flags and not is_harmless(flag)]
    if risky and not build.trust_flags:
        raise untrusted(risky)
    check_own(risky)


def untrusted(flags: Sequence[str]) -> UsageError:
    listed = "".join(f"\n  {flag}" for flag in flags)
    return UsageError(
        f"the bundle holds flags that are not known to be harmless:{listed}\n"
        "Such flags can run programs and write files. Apply them with --trust-flags, "
        f"or leave each out, as in --drop-flag={name_of(flags[0])}"
    )


@functools.cache
def _switches() -> frozenset[str]:
    lines = Path(__file__).with_name("harmless_flags.txt").read_text().splitlines()
    return frozenset(line for line in lines if not line.startswith("#"))
