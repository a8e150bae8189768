"""Running the application, and listening to the processes in it. Imports nothing heavy."""

from __future__ import annotations

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from iree_replay.errors import UsageError
from iree_replay.workflows.capture.plan import Plan

_HERE = Path(__file__).parent
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# Python handles no signal during a call. After one, a call has this long to return.
_GRACE_SECONDS = 3


@dataclass
class Outcome:
    # As in `subprocess`: negative for a signal.
    status: int = 0
    # Whether the command got a signal, and whether it ended the application for a call's delay.
    signalled: int | None = None
    ended: bool = False
    # Whether any Python process loaded `boot.py`.
    started: bool = False
    # Whether the recording ended before the application did, and the failure of ours behind that.
    stopped: bool = False
    failed: str | None = None
    # The processes that used IREE but were not the one recorded.
    strays: set[int] = field(default_factory=set)
    # How many calls were made and have not reached the bundle.
    owed: int = 0
    # The work on the device, each with the time by which it must end.
    busy: dict[int, float] = field(default_factory=dict)

    def hear(self, line: bytes, timeout: float | None) -> None:
        match json.loads(line):
            case "started", _:
                self.started = True
            case "stopped", _:
                self.stopped = True
            case "failed", text:
                self.failed = self.failed or text
            case "stray", process:
                self.strays.add(process)
            case "owed", change:
                self.owed += change
            case "busy", work:
                self.busy[work] = time.monotonic() + (timeout or float("inf"))
            case "idle", work:
                self.busy.pop(work, None)


def launch(
    plan: Plan, command: Sequence[str], timeout: float | None, stdout: int | None = None
) -> Outcome:
    """Returns when no process of the application is left."""
    outcome, variables = Outcome(), _prepare(plan)
    ours, theirs = socket.socketpair()

    def pass_on(number: int, _: object) -> None:
        outcome.signalled = number
        limit = time.monotonic() + _GRACE_SECONDS
        outcome.busy.update({work: min(at, limit) for work, at in outcome.busy.items()})
        with contextlib.suppress(OSError):
            ours.send(bytes([number]))

    with ours, (plan.folder / "events").open("r+b", 0) as events, _handling(pass_on):
        with theirs:
            theirs.set_inheritable(True)
            script = [sys.executable, "-I", "-S", str(_HERE / "keeper.py"), str(theirs.fileno())]
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
            try:
                keeper = subprocess.Popen(
                    [*script, *command], env=variables, stdout=stdout, close_fds=False
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        answer = _listen(outcome, events.fileno(), ours, timeout)
        keeper.wait()
    try:
        outcome.status = int(answer or keeper.returncode)
    except ValueError:
        raise UsageError(
            f"cannot run {command[0]}: {answer}; give a whole command, as in `-- python app.py`"
        ) from None
    return outcome


def _prepare(plan: Plan) -> dict[str, str]:
    site = plan.folder / "site"
    site.mkdir()
    shutil.copyfile(_HERE / "boot.py", site / "sitecustomize.py")
    (plan.folder / "roots").write_text(json.dumps([str(_HERE.parents[2]), *filter(None, sys.path)]))
    plan.save("plan", plan)
    os.mkfifo(plan.folder / "events")
    search = os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))
    return {**os.environ, "PYTHONPATH": search}


def _listen(outcome: Outcome, events: int, keeper: socket.socket, timeout: float | None) -> str:
    rest = b""
    while True:
        ready = select.select([events, keeper.fileno()], [], [], 0.1)[0]
        if events in ready:
            *lines, rest = (rest + os.read(events, 1 << 16)).split(b"\n")
            for line in lines:
                outcome.hear(line, timeout)
        elif ready:
            with contextlib.suppress(ConnectionError):
                return keeper.recv(1024).decode()
            return ""
        late = time.monotonic() > min(outcome.busy.values(), default=float("inf"))
        if late and not outcome.ended:
            outcome.ended = True
            keeper.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    heeded = [each for each in _PASSED_ON if signal.getsignal(each) != signal.SIG_IGN]
    before = [signal.signal(each, handler) for each in heeded]
    try:
        yield
    finally:
        for each, old in zip(heeded, before, strict=True):
            signal.signal(each, old)
