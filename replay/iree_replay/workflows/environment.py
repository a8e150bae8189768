"""The header of a new bundle: when, where and with what it is made."""

from __future__ import annotations

import datetime
import platform
import re
from collections.abc import Sequence
from pathlib import Path

from iree_replay.bundle.records import Environment, Header
from iree_replay.options import Capture, Description
from iree_replay.version import __version__


def new_header(
    capture: Capture,
    description: Description,
    *,
    runtime_flags: Sequence[str] = (),
    unbuffered: bool = False,
    prepared_for: str | None = None,
) -> Header:
    from iree_replay.runtime import native

    environment = Environment(
        iree_replay=__version__,
        iree_runtime=native.version(),
        python=platform.python_version(),
        system=f"{platform.system()} {platform.release()}",
        machine=platform.machine(),
        cpu=_cpu_name(),
    )
    created = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    flags = tuple(runtime_flags)
    return Header(created, environment, capture, description, flags, unbuffered, prepared_for)


def _cpu_name() -> str:
    try:
        with Path("/proc/cpuinfo").open() as file:
            match = re.search(r"^model name\s*: (.*)", file.read(4096), re.MULTILINE)
    except OSError:
        match = None
    return match[1] if match else platform.machine()
