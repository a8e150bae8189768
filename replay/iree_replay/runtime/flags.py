"""Flags of IREE's runtime: which reach it, and which are harmless. Imports nothing heavy."""

from __future__ import annotations

import re

_FAMILIES = (
    "task_",
    "vulkan_",
    "cuda_",
    "hip_",
    "amdgpu_",
    "metal_",
    "device_allocator",
)
# A flag outside this list may name a file or a library, now or in a later release of IREE.
_HARMLESS = re.compile(
    r"--(device_allocator"
    r"|task_(topology_(mode|group_count|max_group_count|cpu_ids|nodes|performance_level"
    r"|distribution|favor)|worker_(spin_us|stack_size|local_memory))"
    r"|vulkan_(robust_buffer_access|dedicated_compute_queue|debug_verbosity|debug_utils|tracing)"
    r"|(cuda|hip)_(use_streams|allow_inline_execution|async_allocations|default_index|tracing)"
    r")(=[\w,:;=*+-]*)?"
)


def is_runtime_flag(flag: str) -> bool:
    return flag.startswith("--") and flag[2:].startswith(_FAMILIES)


def is_harmless(flag: str) -> bool:
    return bool(_HARMLESS.fullmatch(flag))
