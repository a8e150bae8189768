"""Running a job in a child process, so that a driver that crashes or hangs costs only the child.

The parent's side imports neither NumPy nor IREE. `worker.py` is the child's side.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from iree_replay.errors import ProgramError, UsageError
from iree_replay.workflows.sealing import set_aside

OnStep: TypeAlias = Callable[[str], None]
_Child: TypeAlias = "tuple[subprocess.Popen[bytes], Connection[Any, Any]]"

# When its input closes, as it does however the parent ends, this ends the child and tidies up.
_WATCHDOG = """
while read -r line && [ "$line" != end ]; do group=$line; done
[ -z "$group" ] || kill -s KILL -- "-$group"
[ -z "$2" ] || mv -f -- "$2" "$3"
rm -rf -- "$1"
"""
# Another environment gets this package, and the libraries that it lacks, from this one.
_BOOTSTRAP = """
import importlib.machinery as m, runpy, sys
class Lender:
    def find_spec(self, name, path=None, target=None):
        if name in ("iree_replay", "msgpack", "zstandard", "xxhash", "platformdirs", "ml_dtypes"):
            own = name != "iree_replay" and m.PathFinder.find_spec(name)
            return own or m.PathFinder.find_spec(name, sys.argv[3:])
sys.meta_path.insert(0, Lender())
runpy.run_module("iree_replay.workflows.worker", run_name="__main__")
"""
_early: list[_Child] = []


class ChildDiedError(ProgramError):
    def __init__(self, status: Literal["crashed", "timeout"], message: str) -> None:
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return ChildDiedError, (self.status, str(self))


class OutOfTimeError(ProgramError):
    """Unlike after a ChildDiedError, no further job can run."""


class Supervisor:
    """Runs jobs one after another. No process of theirs, and nothing in `scratch`, outlives it."""

    def __init__(
        self,
        timeout: float | None = None,
        on_step: OnStep | None = None,
        replacing: Path | None = None,
        time_limit: float | None = None,
    ) -> None:
        """`timeout` limits each stretch of work on the device, such as one call, and `time_limit`
        all jobs together.

        If a job leaves the file that it is `replacing` set aside, that file is put back.
        """
        self._timeout, self._time_limit = timeout, time_limit
        self._on_step = on_step or (lambda text: None)
        self._end = time.monotonic() + (time_limit or math.inf)
        self.scratch = Path(tempfile.mkdtemp(prefix="iree-replay-"))
        restored = (set_aside(replacing), replacing) if replacing and replacing.name else ()
        # How far the last job got, by its own account.
        self.milestone: object = None
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "watchdog", self.scratch, *restored],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Closing the pipe is not enough where the caller has forked, and a copy stays open.
        self._watchdog.communicate(b"end\n")

    def run(self, job: str, *arguments: object, python: str | None = None) -> Any:
        """Calls `job`, such as `record_job:record`, and returns or raises as it does."""
        self.milestone = None
        child, ours = (python is None and _take_early()) or _start(job.partition(":")[0], python)
        with ours:
            try:
                self._watch(str(child.pid))
                with contextlib.suppress(ConnectionError):
                    ours.send((job, arguments, str(self.scratch)))
                with contextlib.suppress(EOFError):
                    return self._listen(ours)
                # It may have closed the pipe a moment before it ends.
                os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
            finally:
                os.killpg(child.pid, signal.SIGKILL)
                self._watch("")
                code = child.wait()
        if code < 0:
            raise ChildDiedError("crashed", f"the process died of {_signal_name(-code)}")
        if python is not None and self.milestone is None:
            raise UsageError(
                f"{python} cannot run iree-replay (exit status {code}); it needs Python 3.11 or "
                "later with iree-base-compiler, iree-base-runtime, msgpack, zstandard and xxhash"
            )
        raise ChildDiedError("crashed", f"the process exited with status {code}")

    def _watch(self, group: str) -> None:
        assert self._watchdog.stdin is not None
        self._watchdog.stdin.write(f"{group}\n".encode())

    def _listen(self, pipe: Connection[Any, Any]) -> Any:
        deadline, step = math.inf, "Starting"
        while _ready(pipe, min(deadline, self._end)) and time.monotonic() < self._end:
            match _receive(pipe):
                case "result", result:
                    return result
                case "error", error:
                    raise error
                case "step", step:
                    self._on_step(step)
                case "milestone", milestone:
                    self.milestone = milestone
                case "busy", _ if self._timeout:
                    deadline = time.monotonic() + self._timeout
                case "idle", _:
                    deadline = math.inf
        if deadline < self._end:
            raise ChildDiedError("timeout", f"the device gave no answer in {self._timeout:g} s")
        raise OutOfTimeError(f"the time limit of {self._time_limit:g} s ran out at: {step}")


def _ready(pipe: Connection[Any, Any], deadline: float) -> bool:
    wait = max(0, deadline - time.monotonic())
    # `poll` takes no more than 24 days.
    return pipe.poll(wait if wait < 1e6 else None)


def _receive(pipe: Connection[Any, Any]) -> Any:
    try:
        return pipe.recv()
    except OSError:
        raise EOFError from None  # The child died in the middle of a message.


def start_early(module: str) -> None:
    """Starts a child for the first job, which is likely to be in `module`."""
    _early.append(_start(module, None))
    atexit.register(_early[-1][0].kill)  # It may never get a job.


def _take_early() -> _Child | None:
    try:
        return _early.pop()
    except IndexError:
        return None


def _start(module: str, python: str | None) -> _Child:
    ours, theirs = Pipe()
    arguments = [str(theirs.fileno()), module]
    command = [sys.executable, "-P", "-m", "iree_replay.workflows.worker", *arguments]
    if python is not None:
        roots = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
        command = [python, "-P", "-c", _BOOTSTRAP, *arguments, *roots]
    try:
        with theirs:
            # What a driver prints must not end up in the command's results, so it goes to stderr.
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                # BLAS's threads take a while to start, and would spin beside the device's own.
                env={"OPENBLAS_NUM_THREADS": "1"} | os.environ,
            )
    except OSError as error:
        raise UsageError(f"cannot run the interpreter {command[0]}: {error.strerror}") from None
    return child, ours


def _signal_name(number: int) -> str:
    return f"signal {number} ({signal.strsignal(number)})"
