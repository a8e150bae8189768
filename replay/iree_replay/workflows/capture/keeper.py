"""The application's parent, run as a script: `keeper.py DESCRIPTOR COMMAND...`.

The application stays in the command's process group, so that it keeps the terminal, and so it
cannot be ended as a group. This process adopts whatever it leaves behind, and ends all of it
when the application ends or the socket closes, as it does however the command dies.

Each byte from the socket is a signal to pass on. The answer is the application's exit status, or
why it could not start. The signals that are passed on are blocked here from the start.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
# Helpers such as multiprocessing's resource tracker tidy up, and end, once the application has.
_GRACE_SECONDS = 0.5


def main(socket: int, command: list[str]) -> None:
    os.set_inheritable(socket, False)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        ignored_by_python = signal.SIGPIPE, signal.SIGXFSZ
        child = os.posix_spawnp(
            command[0], command, os.environ, setsigmask=(), setsigdef=ignored_by_python
        )
    except OSError as error:
        os.write(socket, str(error.strerror).encode())
        return
    threading.Thread(target=_pass_signals, args=(socket, child), daemon=True).start()
    while (ended := os.wait())[0] != child:
        pass
    _end_orphans()
    with contextlib.suppress(OSError):
        os.write(socket, str(os.waitstatus_to_exitcode(ended[1])).encode())


def _pass_signals(socket: int, child: int) -> None:
    with contextlib.suppress(OSError):
        while numbers := os.read(socket, 1):
            time.sleep(0.05)
            # A terminal signals the whole group, and then the application has it already.
            if numbers[0] in signal.sigpending():
                signal.sigwait(numbers)
            else:
                os.kill(child, numbers[0])
    with contextlib.suppress(OSError):
        os.kill(child, signal.SIGKILL)


def _end_orphans() -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    with contextlib.suppress(ChildProcessError, PermissionError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for stat in Path("/proc").glob("[0-9]*/stat") if time.monotonic() > deadline else ():
                if _parent(stat) == os.getpid():
                    os.kill(int(stat.parent.name), signal.SIGKILL)
            time.sleep(0.01)


def _parent(stat: Path) -> int | None:
    try:
        return int(stat.read_bytes().rpartition(b")")[2].split()[1])
    except OSError:  # It has ended, or is another user's.
        return None


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
