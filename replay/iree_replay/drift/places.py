"""Where things are: a dispatch's source line, and a bundle's machine and build."""

from __future__ import annotations

import re
from collections.abc import Iterable

from iree_replay.bundle.reader import BundleReader, Execution
from iree_replay.bundle.records import DeviceInfo
from iree_replay.drift.findings import Side

_MAX_LINE = 240


def source_line(bundle: BundleReader, execution: Execution) -> str | None:
    """None where the location is in another file, such as the Python that made the program."""
    place = re.fullmatch(r"(.*):(\d{1,9}):\d+", execution.location or "")
    if place is None or execution.record.program is None:
        return None
    program = bundle.program(execution.record.program)
    if program.source is None or place[1] != program.file_name:
        return None
    # A source with its weights inline has lines of a gigabyte, so none is copied whole.
    text = bundle.blobs.read(program.source).data
    start = 0
    if int(place[2]) > 1:
        ends = (found.end() for found in re.finditer(b"\n", text))
        start = next((end for line, end in enumerate(ends, 2) if line == int(place[2])), len(text))
    line = str(text[start : start + 4 * _MAX_LINE], "utf-8", "replace").partition("\n")[0].strip()
    return (line if len(line) <= _MAX_LINE else f"{line[: _MAX_LINE - 3]}...") or None


def side_of(bundle: BundleReader, path: str | None) -> Side:
    header = bundle.header
    devices = [each.device for each in bundle.contexts.values()]
    devices = devices or [DeviceInfo(header.prepared_for or "")]
    programs = list(bundle.programs.values())
    compilers = (f"{p.compiler}{' (given with --compiler)' * p.custom_compiler}" for p in programs)
    return Side(
        path,
        header.description.title,
        header.created,
        _listed(device.uri for device in devices),
        _listed(device.name for device in devices),
        _listed(device.driver_version for device in devices),
        any(device.software for device in devices),
        _listed(program.backend for program in programs),
        _listed(compilers),
        header.environment.iree_runtime,
        list(dict.fromkeys(flag for program in programs for flag in program.flags)),
        list(header.runtime_flags),
        header.capture.level,
        header.environment.cpu,
        f"{header.environment.system} {header.environment.machine}".strip(),
    )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(filter(None, names)))
