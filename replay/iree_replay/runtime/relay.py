"""Standing between an application's fences and its asynchronous call.

The arguments can be read only after the wait fence is signalled and before the call runs, and the
results only before the signal fence lets the application reuse them. The application may signal
its fence long after `invoke` returns, so nothing may wait for it on the application's thread.
The call gets two fences of ours instead, and a thread passes each signal on.
"""

from __future__ import annotations

import atexit
import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from iree_replay.runtime import transfer
from iree_replay.runtime.devices import Device
from iree_replay.runtime.native import FAILURES, brief, rt
from iree_replay.runtime.transfer import Native

# How long the end of a recording waits for a call that the application does not wait for.
_PATIENCE = 10


class Turn(Protocol):
    """One call or registration, to be told how it goes. Its methods raise no Exception."""

    @property
    def device(self) -> Device: ...

    def start(self) -> None:
        """The arguments are ready, and the call has not touched them."""

    def finish(self, outputs: Any, error: Exception | None) -> None: ...

    def cancel(self) -> None:
        """The arguments will never be ready."""


class Relay:
    """Serves one call, whose inputs end in its two fences."""

    def __init__(self, turn: Turn, natives: Sequence[Native]) -> None:
        self._turn = turn
        self._wait, self._signal = (each or rt.HalFence(0) for each in natives[-2:])
        self._gate, self._done = (
            rt.HalFence.create_at(turn.device.hal.create_semaphore(0), 1) for _ in range(2)
        )
        self._inputs = transfer.pack([*natives[:-2], self._gate, self._done])
        self._invoked = threading.Event()
        self._outputs: Any = None
        self._refusal: Exception | None = None
        # With nothing to wait for, the call cannot depend on what the application does next.
        self._independent = self.due and not _running
        self._thread = threading.Thread(target=self._run, name="iree-replay fences", daemon=True)
        _running[self] = self._thread
        self._thread.start()

    @property
    def due(self) -> bool:
        try:
            return bool(self._wait.wait(timeout=0))
        except FAILURES:
            return True

    def invoke(self, call: Callable[[Any], None], outputs: Any) -> None:
        """`call` takes the list of inputs, and fills `outputs`."""
        try:
            call(self._inputs)
        except Exception as error:
            self._refusal = error
            raise
        finally:
            if transfer.is_list(outputs):  # The application may use this list again.
                self._outputs = transfer.pack(transfer.unpack(outputs))
            self._invoked.set()
            if self._independent:
                self._thread.join()

    def _run(self) -> None:
        try:
            self._wait.wait()
        except FAILURES as error:
            self._turn.cancel()
            self._gate.fail(brief(error))
            failure = self._outcome()
        else:
            self._turn.start()
            self._gate.signal()
            failure = self._outcome()
            self._turn.finish(self._outputs, failure)
        # The application may have failed this fence itself. A refused call leaves it untouched.
        with contextlib.suppress(*FAILURES):
            if failure is None:
                self._signal.signal()
            elif self._refusal is None:
                self._signal.fail(brief(failure))
        del _running[self]

    def _outcome(self) -> Exception | None:
        self._invoked.wait()
        try:
            if self._refusal is None:
                self._done.wait()
        except FAILURES as error:
            return error
        return self._refusal


# In the order of their calls.
_running: dict[Relay, threading.Thread] = {}


def ends_in_fences(natives: Sequence[Native]) -> bool:
    return len(natives) >= 2 and all(n is None or transfer.is_fence(n) for n in natives[-2:])


@atexit.register
def settle() -> None:
    """Waits for the calls that can end by themselves."""
    for relay, thread in list(_running.items()):
        if relay.due and thread.is_alive():
            thread.join(_PATIENCE)
