"""An executor that runs each cell on a Dask worker that has its device."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from iree_replay.errors import DeviceError, Error, UsageError
from iree_replay.options import Running
from iree_replay.version import __version__
from iree_replay.workflows.child import Supervisor
from iree_replay.workflows.executors import Local, Outcome, Task

# In seconds: between looks at who is alive, and for a scheduler or a worker to turn up.
_POLL, _PATIENCE = 1.0, 10.0


@contextlib.contextmanager
def connect(address: str) -> Iterator[Cluster]:
    try:
        import distributed
    except ImportError:
        raise UsageError("--scheduler needs Dask: pip install 'iree-replay[dask]'") from None
    try:
        client = distributed.Client(address, timeout=_PATIENCE, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(
            f"no Dask scheduler answers at {address}: {error}; give the address that "
            "`dask scheduler` prints, such as tcp://HOST:8786"
        ) from None
    with client:
        yield Cluster(client)


class Cluster:
    # The scheduler queues the tasks. A thread here only waits for one.
    jobs = 256

    def __init__(self, client: Any) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._alive: list[str] = []
        self._looked = -_POLL
        # When a worker last came or went. A lost one may be about to restart.
        self._changed = time.monotonic()
        # By worker and device: why it cannot run cells, or None if it can.
        self._obstacles: dict[tuple[str, str], str | None] = {}

    def run(self, task: Task) -> Outcome:
        import distributed

        task = _absolute(task)
        try:
            while True:
                if outcome := self._attempt(task):
                    return outcome
        except DeviceError as error:
            return Outcome(error)
        except distributed.KilledWorker:
            return Outcome(UsageError("each worker that ran it died; see the workers' logs"))
        except (OSError, concurrent.futures.CancelledError) as error:
            return Outcome(UsageError(f"lost the Dask scheduler: {error}; see its log"))

    def _attempt(self, task: Task) -> Outcome | None:
        """None if the task must be placed anew."""
        workers = self._able(task.running)
        if not workers:
            time.sleep(_POLL)
            return None
        future = self._client.submit(_run_on_worker, task, workers=workers, pure=False)
        # Dask moves a dead worker's task to another of `workers`, but waits for ever for the last.
        while True:
            try:
                outcome: Outcome = future.result(timeout=_POLL)
                return outcome
            except TimeoutError:
                with self._lock:
                    if not set(workers) & set(self._workers()):
                        future.cancel()
                        return None

    def _able(self, running: Running) -> list[str]:
        """The workers that have the device. Raises once none is to be expected."""
        device = running.device
        with self._lock:
            alive = self._workers()
            if new := [worker for worker in alive if (worker, device) not in self._obstacles]:
                answers = self._client.run(
                    _obstacle, running, __version__, workers=new, on_error="return"
                )
                for worker in new:
                    answer = answers.get(worker, "it did not answer")
                    self._obstacles[worker, device] = answer and str(answer)
            able = [worker for worker in alive if self._obstacles[worker, device] is None]
            had = any(on == device and why is None for (_, on), why in self._obstacles.items())
            if able or ((had or not alive) and time.monotonic() < self._changed + _PATIENCE):
                return able
            if not alive:
                raise DeviceError("the Dask cluster has no worker; start one with `dask worker`")
            raise DeviceError(
                f"no Dask worker {'that is left ' * had}can use the device {device}; "
                f"{alive[0]} says: {self._obstacles[alive[0], device]}"
            )

    def _workers(self) -> list[str]:
        if self._client.status != "running":
            raise OSError("the connection is closed")
        if time.monotonic() > self._looked + _POLL:
            alive = sorted(self._client.nthreads())
            self._looked = time.monotonic()
            if alive != self._alive:
                self._alive, self._changed = alive, self._looked
        return self._alive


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


def _run_on_worker(task: Task) -> Outcome:
    import distributed

    worker = distributed.get_worker().address
    if not task.bundle.exists():
        problem = (
            f"the worker {worker} finds no {task.bundle}; put it on storage that workers share"
        )
        return Outcome(UsageError(problem), worker)
    return Outcome(Local().run(task).result, worker)


async def _obstacle(running: Running, version: str) -> str | None:
    """Runs in a worker's event loop, so as not to queue behind cells, and must not block it."""
    if version != __version__:
        return f"it has iree-replay {__version__}, and this machine {version}"

    def ask() -> None:
        with Supervisor(running.timeout or 6 * _PATIENCE) as supervisor:
            supervisor.run("cluster:open_device", running, python=running.build.python)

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
