"""`with iree_replay.capture(path):`, which records the code inside it in the caller's process."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.writer import check_destination
from iree_replay.compiler import hooks
from iree_replay.compiler.tool import installed_package
from iree_replay.drift.summary import contents_of
from iree_replay.errors import UsageError
from iree_replay.options import (
    Build,
    Capture,
    Description,
    Keeping,
    Level,
    ParameterPolicy,
    several,
)
from iree_replay.patching import Patches
from iree_replay.report.text import printable
from iree_replay.runtime import relay
from iree_replay.workflows import passes
from iree_replay.workflows.capture.capturer import CAPTURING, Capturer
from iree_replay.workflows.capture.origins import checked
from iree_replay.workflows.capture.plan import NEVER_RAN, Plan
from iree_replay.workflows.capture.tracing import add_traced_pass, traced_failure

_log = logging.getLogger("iree_replay")


@contextlib.contextmanager
def capture(
    path: str | os.PathLike[str],
    *,
    source: Any = None,
    compile_flags: str | Sequence[str] = (),
    live: bool = False,
    capture: Level = "full",
    kernels: str | Sequence[str] = (),
    dispatches: str | Sequence[str] = (),
    calls: str | Sequence[str] = (),
    trace_operands: bool = False,
    parameter_policy: ParameterPolicy = "embed",
    compiler: str | os.PathLike[str] | None = None,
    title: str = "",
    notes: str = "",
    labels: str | Sequence[str] = (),
    unbuffered: bool = False,
    force: bool = False,
) -> Iterator[None]:
    """Records what every thread does with `iree.runtime` until the block ends.

    The code runs its own build. Leaving the block repeats its calls on the traced build, unless
    `live` has done so call by call. `source` and `compile_flags` are those of a `.vmfb` that the
    code loads without compiling it; give a list for several. The rest are `Recorder`'s options.

    Only a bad option raises. Whatever goes wrong later is logged, and the code goes on.
    """
    wanted = Capture.parse(capture, kernels, dispatches, calls, trace_operands)
    description = Description(title, notes, several(labels))
    keeping = Keeping(wanted, description, parameter_policy, unbuffered, force)
    given = () if source is None else source if isinstance(source, list | tuple) else [source]
    named = None if compiler is None else os.fspath(compiler)
    build, sources = checked(Build(several(compile_flags), compiler=named), given)
    check_destination(Path(path), force)
    if not CAPTURING.acquire(blocking=False):
        raise UsageError("this process is already being captured; end that capture first")
    try:
        plan = Plan(Path(path).absolute(), keeping, sources, build, live, Path(tempfile.mkdtemp()))
        yield from _Block(plan).run()
    finally:
        CAPTURING.release()


class _Block:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._process = plan, os.getpid()
        self._owed, self._lock = 0, threading.Lock()
        self._capturer = Capturer(plan, self._hear, lambda: os.getpid() == self._process)

    def run(self) -> Iterator[None]:
        capturer, patches = self._capturer, Patches()
        try:
            capturer.hooks.install(patches)
            for name in (hooks.TOOLS, hooks.API) if installed_package() else ():
                hooks.watch(name, patches, capturer.origins.compiled)
            yield
        except BaseException as error:
            # The code's own error, or its exit, leaves the calls before it as good as ever.
            called = capturer.recording is not None and capturer.recording.called
            if isinstance(error, KeyboardInterrupt) or not (called or self._failed_on_device()):
                capturer.stop(error, ours=False)
            raise
        finally:
            patches.undo()
            if os.getpid() == self._process:
                try:
                    with capturer.guard():
                        self._finish()
                finally:
                    shutil.rmtree(self._plan.folder, ignore_errors=True)

    def _failed_on_device(self) -> bool:
        recording = self._capturer.recording
        return bool(recording and recording.opened and recording.journal.failure)

    def _finish(self) -> None:
        capturer, path = self._capturer, self._plan.path
        if capturer.stopped:
            return
        if capturer.recording is None:
            why = next(iter(capturer.gaps), "the block loaded no compiled module")
            return self._say(f"nothing was recorded to {path}: {why}")
        relay.settle()
        capturer.paused = True
        journal = capturer.journal
        if self._owed or journal.in_flight:
            capturer.gap(NEVER_RAN)
        devices = dict(journal.devices)
        with passes.snapshot(journal) as source:
            try:
                if mistake := add_traced_pass(journal, source, self._plan, devices.__getitem__):
                    journal.note(mistake)
            except UsageError as error:
                journal.note(f"the dispatches are not traced: {error}")
        capturer.recording.finish()
        with BundleReader(path) as bundle:
            contents, failure = contents_of(bundle, checked=True), traced_failure(bundle)
        for limit in filter(None, (*contents.limits, failure)):
            self._say(f"{path.name}: {limit}")
        if contents.tracing_changed_result:
            self._say(f"{path.name}: the traced build gave other results than the code's own")

    def _hear(self, event: str, detail: object) -> None:
        if event == "owed" and isinstance(detail, int):
            with self._lock:
                self._owed += detail
        elif event == "failed":
            self._say(str(detail))
        elif event == "stray":
            self._say(f"process {detail}, forked inside the block, is not recorded")

    def _say(self, text: str) -> None:
        _log.warning("iree-replay: %s", printable(text))
