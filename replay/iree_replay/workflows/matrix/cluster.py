"""An executor that runs each cell on a Dask worker that has its device."""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import contextlib
import dataclasses
import logging
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from iree_replay.drift.findings import Report
from iree_replay.errors import DeviceError, Error, UsageError
from iree_replay.options import Running
from iree_replay.version import __version__
from iree_replay.workflows.child import Supervisor
from iree_replay.workflows.matrix.executors import Local, Outcome, Task

# In seconds: between looks at who is alive, and for a scheduler or a worker to turn up.
_POLL, _PATIENCE = 1.0, 10.0
_SILENT = "it did not answer"
_ATTEMPTS = 3


@contextlib.contextmanager
def connect(address: str) -> Iterator[Cluster]:
    try:
        import distributed
    except ImportError:
        raise UsageError("--scheduler needs Dask: pip install 'iree-replay[dask]'") from None
    # The cells say that the scheduler is lost. The client would add a traceback.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    try:
        # A client that is given a malformed address hangs as it is destroyed.
        distributed.comm.resolve_address(address)
        client = distributed.Client(address, timeout=_PATIENCE, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(
            f"no Dask scheduler answers at {address}: {error}; give the address that "
            "`dask scheduler` prints, such as tcp://HOST:8786"
        ) from None
    with client:
        yield Cluster(client)


class Cluster:
    """Hands a cell out only when a worker is free for it.

    Dask would keep queued tasks to the workers that were there when they were submitted, so one
    that joins or restarts would stay idle.
    """

    # A thread here only waits for its cell.
    jobs = 256

    def __init__(self, client: Any) -> None:
        self._client = client
        self._freed = threading.Condition()
        # By worker: how many cells it can run at once, and how many it has.
        self._threads: dict[str, int] = {}
        self._busy: collections.Counter[str] = collections.Counter()
        # By worker and device: why it cannot run cells, or None if it can.
        self._obstacles: dict[tuple[str, str], str | None] = {}
        self._looked = -_POLL
        # When a worker last came or went. A lost one may be about to restart.
        self._changed = time.monotonic()

    def run(self, task: Task) -> Outcome:
        task = _absolute(task)
        try:
            for _ in range(_ATTEMPTS):
                with self._free_worker(task.running) as worker:
                    if result := self._attempt(task, worker):
                        return Outcome(result, worker)
        except DeviceError as error:
            return Outcome(error)
        except (OSError, concurrent.futures.CancelledError):
            return Outcome(UsageError("lost the Dask scheduler; see its log"))
        return Outcome(UsageError(f"{_ATTEMPTS} Dask workers died running it; see their logs"))

    def _attempt(self, task: Task, worker: str) -> Report | Error | None:
        """None if the worker is lost."""
        future = self._client.submit(_run_on_worker, task, worker, workers=[worker], pure=False)
        while True:
            try:
                result: Report | Error = future.result(timeout=_POLL)
                return result
            except TimeoutError:
                if worker not in self._workers():
                    future.cancel()
                    return None

    @contextlib.contextmanager
    def _free_worker(self, running: Running) -> Iterator[str]:
        with self._freed:
            while not (
                free := [w for w in self._able(running) if self._busy[w] < self._threads[w]]
            ):
                self._freed.wait(_POLL)
            worker = min(free, key=lambda each: self._busy[each])
            self._busy[worker] += 1
        try:
            yield worker
        finally:
            with self._freed:
                self._busy[worker] -= 1
                self._freed.notify_all()

    def _able(self, running: Running) -> list[str]:
        """The workers that have the device. Raises once none is to be expected."""
        device, alive = running.device, self._workers()
        if new := [worker for worker in alive if (worker, device) not in self._obstacles]:
            answers = self._client.run(
                _obstacle, running, __version__, workers=new, on_error="return"
            )
            for worker in new:
                answer = answers.get(worker, _SILENT)
                answer = _SILENT if isinstance(answer, OSError) else answer
                self._obstacles[worker, device] = None if answer is None else str(answer)
        able = [worker for worker in alive if self._obstacles[worker, device] is None]
        if able:
            return able
        had = any(on == device and why is None for (_, on), why in self._obstacles.items())
        if (had or not alive) and time.monotonic() < self._changed + _PATIENCE:
            return []
        if not alive:
            raise DeviceError("the Dask cluster has no worker; start one with `dask worker`")
        worker = min(alive, key=lambda each: self._obstacles[each, device] == _SILENT)
        raise DeviceError(
            f"no Dask worker {'that is left ' * had}can use the device {device}; "
            f"{worker} says: {self._obstacles[worker, device]}"
        )

    def _workers(self) -> list[str]:
        with self._freed:
            if self._client.status != "running":
                raise OSError("the connection is closed")
            if time.monotonic() > self._looked + _POLL:
                threads, self._looked = self._client.nthreads(), time.monotonic()
                if threads != self._threads:
                    self._threads, self._changed = threads, self._looked
            return sorted(self._threads)


def _absolute(task: Task) -> Task:
    """Workers share the storage, but not the working directory."""
    running, build = task.running, task.running.build
    # A bare command is looked up on the worker's PATH.
    compiler, python = (
        str(Path(tool).absolute()) if tool and os.sep in tool else tool
        for tool in (build.compiler, build.python)
    )
    running = dataclasses.replace(
        running,
        build=dataclasses.replace(build, compiler=compiler, python=python),
        parameters=tuple((scope, str(Path(file).absolute())) for scope, file in running.parameters),
    )
    return dataclasses.replace(task, bundle=task.bundle.absolute(), running=running)


def _run_on_worker(task: Task, worker: str) -> Report | Error:
    if not task.bundle.exists():
        return UsageError(f"{worker} finds no {task.bundle}; put it on storage that workers share")
    return Local().run(task).result


async def _obstacle(running: Running, version: str) -> str | None:
    """Runs in a worker's event loop, so as not to queue behind cells, and must not block it."""
    if version != __version__:
        return f"it has iree-replay {__version__}, and this machine {version}"

    def ask() -> None:
        with Supervisor(running.timeout or 6 * _PATIENCE) as supervisor:
            supervisor.run("matrix.cluster:open_device", running, python=running.build.python)

    try:
        await asyncio.to_thread(ask)
    except Error as error:
        return str(error)
    return None


def open_device(running: Running) -> None:
    """A child's job: opening a device can crash."""
    from iree_replay.runtime import devices
    from iree_replay.workflows import progress

    with progress.on_device():
        devices.apply_flags(running.runtime_flags)
        devices.open_device(running.device)
