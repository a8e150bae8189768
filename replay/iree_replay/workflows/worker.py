"""The child process: takes one job from its parent, and reports back. See `child.py`."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys
import tempfile
import threading
import traceback
from multiprocessing.connection import Connection

from iree_replay.errors import Error
from iree_replay.workflows import progress


def main() -> None:
    pipe, lock = Connection(int(sys.argv[1])), threading.Lock()
    os.set_inheritable(pipe.fileno(), False)

    def send(event: str, detail: object) -> None:
        try:
            with lock:
                pipe.send((event, detail))
        except ConnectionError:
            os._exit(1)  # The parent is gone.

    # The job may be a while coming. If this import fails, the job's own will say why.
    gc.disable()
    with contextlib.suppress(Exception):
        importlib.import_module(f"iree_replay.workflows.{sys.argv[2]}")
    gc.freeze()  # Modules make no garbage, so looking for it among them is wasted.
    gc.enable()
    try:
        job, arguments, tempfile.tempdir = pipe.recv()
    except (EOFError, OSError):
        os._exit(0)  # The parent is gone, or had no job after all.
    progress.listen(send)
    module, _, name = job.partition(":")
    try:
        function = getattr(importlib.import_module(f"iree_replay.workflows.{module}"), name)
        send("result", function(*arguments))
    except Error as error:
        send("error", error)
    except MemoryError:
        send("error", Error("there is not enough memory for this job"))
    except OSError as error:
        send("error", Error(str(error)))
    except ImportError as error:
        send("error", Error(f"{sys.executable} lacks a package that iree-replay needs: {error}"))
    except Exception:
        send(
            "error",
            Error(f"this is a bug in iree-replay; please report it\n{traceback.format_exc()}"),
        )
    # Tearing down a device can take long, or hang, and nothing is left to save.
    os._exit(0)


if __name__ == "__main__":
    main()
