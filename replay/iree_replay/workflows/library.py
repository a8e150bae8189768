"""`replay` and `diff` as Python users call them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from iree_replay.drift.findings import Report
from iree_replay.options import (
    Build,
    Judging,
    Level,
    Preset,
    Running,
    Tolerance,
    by_scope,
    check_choice,
    path_of,
    several,
)
from iree_replay.workflows import replayer


def replay(
    bundle: str | os.PathLike[str],
    device: str = "local-task",
    *,
    compile_flags: str | Sequence[str] = (),
    drop_flags: str | Sequence[str] = (),
    trust_flags: bool = False,
    compiler: str | os.PathLike[str] | None = None,
    python: str | os.PathLike[str] | None = None,
    stored_binary: bool = False,
    parameters: Mapping[str, str | os.PathLike[str]] | None = None,
    tolerance: Preset = "default",
    atol: float | None = None,
    rtol: float | None = None,
    outputs_only: bool = False,
    fail_fast: bool = False,
    capture: Level | None = None,
    trace_operands: bool = False,
    repeat: int = 1,
    timeout: float | None = None,
    time_limit: float | None = None,
    output: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> Report:
    """Runs a bundle's calls on a device, in a child process, and reports what differs.

    The arguments are the options of `iree-replay run`. A program that fails on the device gives
    the verdict `failed`; a replay that cannot start raises an `Error`.
    """
    if capture is not None:
        check_choice("capture level", capture, Level)
    tools = (None if each is None else os.fspath(each) for each in (compiler, python))
    flags = several(compile_flags), several(drop_flags)
    build = Build(*flags, trust_flags, next(tools), next(tools), stored_binary)
    places = tuple(
        (scope, str(path_of(path, "a replay's weights")))
        for scope, path in by_scope(parameters).items()
    )
    return replayer.replay(
        path_of(bundle, "the bundle"),
        Running(device, build, places, repeat=repeat, timeout=timeout, time_limit=time_limit),
        Judging(Tolerance(tolerance, atol, rtol), outputs_only, fail_fast),
        output=None if output is None else Path(output),
        force=force,
        level=capture,
        trace_operands=trace_operands,
    )


def diff(
    first: str | os.PathLike[str],
    second: str | os.PathLike[str],
    *,
    tolerance: Preset = "default",
    atol: float | None = None,
    rtol: float | None = None,
    outputs_only: bool = False,
    fail_fast: bool = False,
) -> Report:
    """Compares two bundles, executing nothing. The report calls the first one `recorded`."""
    judging = Judging(Tolerance(tolerance, atol, rtol), outputs_only, fail_fast)
    return replayer.diff(path_of(first, "a bundle"), path_of(second, "a bundle"), judging)
