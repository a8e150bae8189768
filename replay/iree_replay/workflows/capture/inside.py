"""The command's work in the application's interpreter: while it runs, and after it has ended."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from iree_replay.patching import Patches
from iree_replay.workflows import progress
from iree_replay.workflows.capture.plan import Interpreter, Plan

if TYPE_CHECKING:
    from iree_replay.bundle.records import Ending


def attach(name: str, folder: str, tell: Callable[[str, object], None]) -> None:
    """`boot.py` calls this when the application has imported one of IREE's modules."""
    plan: Plan = pickle.loads(Path(folder, "plan").read_bytes())
    if name != "iree.runtime":
        from iree_replay.compiler.hooks import watch
        from iree_replay.workflows.capture.origins import Origins

        return watch(name, Patches(), Origins(plan).compiled)
    if "iree_replay.runtime.native" in sys.modules:  # It is this package that imports IREE.
        return tell("failed", "the application records itself with iree_replay; run it as it is")
    from iree_replay.workflows.capture.capturer import CAPTURING, Capturer

    def forward(event: progress.Event, _: object) -> None:
        if event in ("busy", "idle"):  # A call of a --live shadow.
            tell(event, threading.get_ident())

    CAPTURING.acquire(blocking=False)
    progress.listen(forward)
    Capturer(plan, tell, functools.partial(_claim, plan)).hooks.install(Patches())


def trace(plan: Plan, interpreter: Interpreter, ending: Ending, in_flight: bool) -> str | None:
    """The job that adds the traced pass. Returns a mistake that leaves that pass worth keeping."""
    sys.path[:] = interpreter.path
    os.environ.update(interpreter.variables)
    with contextlib.suppress(OSError):
        os.chdir(interpreter.directory)

    from iree_replay.bundle.reader import BundleReader
    from iree_replay.bundle.records import Ending
    from iree_replay.runtime import devices
    from iree_replay.workflows.capture.tracing import add_traced_pass
    from iree_replay.workflows.journal import Journal
    from iree_replay.workflows.sealing import OPENED

    with BundleReader(plan.path) as source:
        devices.apply_flags(source.header.runtime_flags)
        journal = Journal.resume(source)
        progress.milestone(OPENED)

        def device_of(context: int) -> devices.Device:
            return devices.open_device(source.context(context).device.uri)

        mistake = add_traced_pass(journal, source, plan, device_of, in_flight=in_flight)
        if journal.failure and ending.status == "complete":
            ending = Ending("failed", journal.failure)
        journal.writer.close(ending)
    return mistake


def _claim(plan: Plan) -> bool:
    """The first process to load a module writes the bundle."""
    try:
        (plan.folder / "claimed").mkdir()
    except FileExistsError:
        return False
    # Those two would capture the traced pass, and apply the recorded flags twice.
    left_out = "PYTHONPATH", "IREE_PY_RUNTIME_FLAGS"
    variables = tuple(item for item in os.environ.items() if item[0] not in left_out)
    path = tuple(map(os.path.abspath, sys.path))
    plan.save("interpreter", Interpreter(sys.executable, path, variables, str(Path.cwd())))
    return True
