"""Record an IREE run, replay it anywhere, and be told which kernel is wrong.

Only the names in `__all__` are public. Each is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING

from iree_replay.errors import (
    CompileError,
    DamagedBundleError,
    DeviceError,
    DivergenceError,
    Error,
    ProgramError,
    UsageError,
    WriteError,
)
from iree_replay.version import __version__

if TYPE_CHECKING:
    from iree_replay.drift.findings import Report
    from iree_replay.workflows.arguments import DeviceValue
    from iree_replay.workflows.capture.block import capture
    from iree_replay.workflows.library import diff, replay
    from iree_replay.workflows.reading import Bundle, Dispatch, RecordedTensor, Scope, open_bundle
    from iree_replay.workflows.recorder import Model, Recorder
    from iree_replay.workflows.side_by_side import LiveComparison

__all__ = [
    "Bundle",
    "CompileError",
    "DamagedBundleError",
    "DeviceError",
    "DeviceValue",
    "Dispatch",
    "DivergenceError",
    "Error",
    "LiveComparison",
    "Model",
    "ProgramError",
    "RecordedTensor",
    "Recorder",
    "Report",
    "Scope",
    "UsageError",
    "WriteError",
    "__version__",
    "capture",
    "diff",
    "open_bundle",
    "replay",
]

_HOMES = {
    "drift.findings": ("Report",),
    "workflows.arguments": ("DeviceValue",),
    "workflows.capture.block": ("capture",),
    "workflows.library": ("diff", "replay"),
    "workflows.reading": ("Bundle", "Dispatch", "RecordedTensor", "Scope", "open_bundle"),
    "workflows.recorder": ("Model", "Recorder"),
    "workflows.side_by_side": ("LiveComparison",),
}

if not TYPE_CHECKING:

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"iree_replay.{home}"), name)
        raise AttributeError(f"module 'iree_replay' has no attribute {name!r}")

    def __dir__():
        return __all__
