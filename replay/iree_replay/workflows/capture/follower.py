"""Writing down what one of an application's contexts does."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from iree_replay.bundle.records import TRACED, UNTRACED, leaves
from iree_replay.errors import ProgramError
from iree_replay.runtime import devices, transfer
from iree_replay.runtime.devices import Device
from iree_replay.runtime.hooks import Linking
from iree_replay.runtime.native import brief
from iree_replay.runtime.parameters import Weights
from iree_replay.runtime.transfer import Native
from iree_replay.values.tensor import Opaque, Tensor
from iree_replay.workflows.journal import Call, Track
from iree_replay.workflows.session import Session

if TYPE_CHECKING:
    from iree_replay.workflows.capture.capturer import Capturer


class ContextFollower:
    """Writes the calls in the order that they were made, whatever order they run in.

    A call that runs before its turn, as an asynchronous one may, is kept as copies until then.
    """

    def __init__(self, capturer: Capturer) -> None:
        self.capturer, self.lock = capturer, threading.RLock()
        self.queue: collections.deque[_Calling] = collections.deque()
        self.track: Track | None = None
        # With --live, the context that runs the traced build.
        self.shadow: Session | None = None
        self._devices: list[Device] | None = None
        self._weights: list[tuple[Weights, Path | None]] = []
        self._names: list[str] = []
        self._problem: str | None = None

    def link(self, linking: Linking) -> _Linking | None:
        with self.lock:
            if linking.devices is not None and self.track is None:
                self._devices = linking.devices
            several = len(linking.devices or ()) > 1 or (
                self.track
                and any(e.hal is not self.track.device.hal for e in linking.devices or ())
            )
            self.refuse("it is sharded over several devices" if several else linking.problem)
            self._weights = linking.weights or self._weights
            if not linking.binaries:
                return None
            if self._devices == []:
                self.capturer.gap(
                    "a HAL module is older than the capture, so the calls of its context are "
                    "missing. Call create_hal_module inside the block"
                )
                return None
            return self._link(linking.binaries)

    def call(self, module: str, function: str, arguments: Sequence[Native]) -> _Calling | None:
        if self.track is None or module not in self._names:
            return None
        with self.lock:
            self.queue.append(turn := _Calling(self, self.track, module, function, arguments))
        self.capturer.tell("owed", 1)
        return turn

    def close(self) -> None:
        with self.lock:
            if self.track is not None and not self.queue:
                self.track.end(self.track.begin_deinit())
                if self.shadow is not None:
                    self.shadow.close()

    def refuse(self, problem: str | None) -> None:
        """Says why the context cannot be replayed. Its calls are still recorded."""
        if problem and not self._problem:
            self._problem, self.shadow = problem, None
            if track := self.track:
                track.journal.add_context(track.device, track.context, problem)

    def advance(self) -> None:
        while self.queue and self.queue[0].write():
            self.queue.popleft()

    def _link(self, binaries: list[tuple[str, bytes]]) -> _Linking:
        capturer, journal = self.capturer, self.capturer.journal
        for name, _ in binaries:
            if name in self._names:
                self.refuse(f"two of its modules are named {name!r}")
            self._names.append(name)
        first = self.track is None
        if self.track is None:
            # A module with no tensors needs no device.
            device = self._devices[0] if self._devices else devices.open_device("local-sync")
            self.track = Track(journal, UNTRACED, journal.add_context(device, None, self._problem))
        live, uri = capturer.plan.live and not self._problem, self.track.device.info.uri
        programs = [capturer.program(*each, uri, traced=live) for each in binaries]
        policy = capturer.plan.keeping.parameter_policy
        parameters = [journal.add_weights(each, policy, path) for each, path in self._weights]
        self._weights = []
        traced = any("traced" in journal.modules[number].binaries for number in programs)
        if first and live and traced and journal.capture.level != "io":
            self.shadow = Session(journal, TRACED, self.track.context)
        return _Linking(self, self.track, programs, parameters)


class _Turn:
    def __init__(self, follower: ContextFollower, track: Track) -> None:
        self._follower, self._track, self.device = follower, track, track.device
        self._capturer, self._started = follower.capturer, 0.0

    def start(self) -> None:
        self._safely(self._start)
        self._capturer.tell("busy", id(self))
        self._started = time.perf_counter()

    def finish(self, outputs: Any, error: Exception | None) -> None:
        seconds = time.perf_counter() - self._started
        self._capturer.tell("idle", id(self))
        self._safely(self._finish, outputs, None if error is None else brief(error), seconds)

    def cancel(self) -> None:
        self._safely(self._cancel)

    def _safely(self, step: Any, *arguments: object) -> None:
        with self._capturer.guard(), self._follower.lock:
            if not self._capturer.paused:
                step(*arguments)

    def _start(self) -> None:
        raise NotImplementedError

    def _finish(self, outputs: Any, error: str | None, seconds: float) -> None:
        raise NotImplementedError

    def _cancel(self) -> None:
        raise NotImplementedError


class _Linking(_Turn):
    def __init__(
        self, follower: ContextFollower, track: Track, programs: list[int], parameters: list[int]
    ) -> None:
        super().__init__(follower, track)
        self._programs, self._parameters = programs, parameters

    def _start(self) -> None:
        self._call = self._track.begin_init(self._programs, self._parameters)

    def _finish(self, outputs: Any, error: str | None, seconds: float) -> None:
        self._call.seconds = seconds
        self._track.end(self._call, error)
        if error is not None:
            self._follower.shadow = None
        if self._follower.shadow is not None:
            self._follower.shadow.register(self._programs, self._parameters)
        held = self._track.journal.weights
        for number in self._parameters:  # They must go when the application lets them go.
            held[number] = Weights(held[number].scope, ())


class _Calling(_Turn):
    def __init__(
        self,
        follower: ContextFollower,
        track: Track,
        module: str,
        function: str,
        arguments: Sequence[Native],
    ) -> None:
        super().__init__(follower, track)
        self._name, self._arguments = (module, function), arguments
        self._before: Sequence[Native] | None = None
        self._after: tuple[Sequence[Native], Sequence[Native], str | None, float] | None = None
        self._call: Call | None = None

    def write(self) -> bool:
        """Writes as much of the call as has happened, and tells whether that was all."""
        if self._call is None and self._before is not None:
            self._call = self._track.begin_call(*self._name, self._before, "")
            self._capturer.tell("owed", -1)
            for _, value in leaves(self._call.before):
                if isinstance(value, Opaque):
                    self._follower.refuse(f"{self._name[1]} takes {value.description}")
            # The shadow goes first, so that a kernel that takes the process down is named.
            if shadow := self._follower.shadow:
                arguments = _copies(self.device, self._before)
                with contextlib.suppress(ProgramError):
                    shadow.call(*self._name, arguments)
        if self._call is None or self._after is None:
            return False
        self._call.arguments, self._call.results, error, self._call.seconds = self._after
        self._track.end(self._call, error)
        return True

    def _start(self) -> None:
        self._before = self._kept(self._arguments)
        self._follower.advance()

    def _finish(self, outputs: Any, error: str | None, seconds: float) -> None:
        left = ((), ()) if error is not None else (self._arguments, transfer.unpack(outputs))
        self._after = self._kept(left[0]), self._kept(left[1]), error, seconds
        self._follower.advance()

    def _cancel(self) -> None:
        self._capturer.gap("an asynchronous call is missing, because its wait fence failed")
        self._capturer.tell("owed", -1)
        self._follower.queue.remove(self)
        self._follower.advance()

    def _kept(self, natives: Sequence[Native]) -> Sequence[Native]:
        return natives if self._follower.queue[0] is self else _copies(self.device, natives)


def _copies(device: Device, natives: Sequence[Native]) -> list[Native]:
    """Values that shared a buffer share one still."""
    copies: list[Native] = []
    for native in natives:
        if transfer.is_list(native):
            copies.append(transfer.pack(_copies(device, transfer.unpack(native))))
        elif isinstance(value := transfer.download(device, native), Tensor):
            pairs = zip(natives, copies, strict=False)
            shared = next((copy for old, copy in pairs if transfer.same_buffer(old, native)), None)
            copies.append(transfer.upload(device, value, shared))
        else:
            copies.append(native)
    return copies
