"""The one place that imports IREE's runtime for the rest of this package."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

from iree_replay.errors import DeviceError

try:
    from iree import runtime as rt
    from iree.runtime import _binding as binding
except ImportError as missing:
    raise DeviceError(
        f"IREE's runtime does not load ({missing}); install iree-base-runtime"
    ) from None

__all__ = ["FAILURES", "binding", "brief", "instance", "rt", "tool", "version"]

# The bindings turn IREE's status codes into these.
FAILURES = (RuntimeError, ValueError, IndexError, MemoryError, OSError)

_SOURCE_PLACE = re.compile(r"\S+\.(?:c|cc|h|inl):\d+: ")


@functools.cache
def instance() -> Any:
    # Objects kept until exit on purpose are not leaks, and the warning fills a page.
    binding.disable_leak_checker()
    return rt.VmInstance()


def version() -> str:
    from iree._runtime_libs import version

    return str(version.VERSION)


def tool(name: str) -> Path:
    """One of the executables that come with the runtime."""
    from iree import _runtime_libs

    return Path(_runtime_libs.__path__[0], name)


def brief(error: BaseException) -> str:
    """IREE's message without the places in its own source, and without the VM's stack."""
    text = _SOURCE_PLACE.sub("", str(error))
    text = re.split(r";? *(?:\n\[ ?\d+\]|stack:)", text)[0]
    return " ".join(text.split()).removeprefix("Error invoking function: ").rstrip("; ")[:600]
