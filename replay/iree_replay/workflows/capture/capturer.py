"""The bundle that an application's process writes, and what keeps our failures from reaching it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import TypeAlias

from iree_replay.bundle.frames import digest_of
from iree_replay.errors import Error, WriteError
from iree_replay.runtime.hooks import Hooks
from iree_replay.workflows.capture.follower import ContextFollower
from iree_replay.workflows.capture.origins import Origins
from iree_replay.workflows.capture.plan import Plan
from iree_replay.workflows.environment import new_header
from iree_replay.workflows.journal import Journal
from iree_replay.workflows.recording import Recording

# Takes an event and its detail; `launch.Outcome` says what each means.
Tell: TypeAlias = Callable[[str, object], None]
# Held while this process is being captured, by a block or by the command.
CAPTURING = threading.Lock()


class _Taken(Exception):
    """Another process writes the bundle."""


class Capturer:
    """Safe to use from several threads. Creates the bundle with the first compiled module."""

    def __init__(self, plan: Plan, tell: Tell, claim: Callable[[], bool] = lambda: True) -> None:
        """`claim` asks whether this is the process that may write the bundle."""
        self.plan, self.tell, self._claim = plan, tell, claim
        self.origins, self.hooks = Origins(plan), Hooks(self)
        self.recording: Recording | None = None
        # Whether the application's calls go unrecorded from now on, and whether by a failure.
        self.paused = self.stopped = False
        self._process: int | None = None
        self._gaps: list[str] = []
        self._programs: dict[tuple[bytes, str], int] = {}
        self._ours, self._lock = threading.local(), threading.RLock()

    @property
    def journal(self) -> Journal:
        with self._lock:
            if self.recording is None:
                if not self._claim():
                    raise _Taken
                self._process, keeping = os.getpid(), self.plan.keeping
                header = new_header(
                    keeping.capture,
                    keeping.description,
                    runtime_flags=self.hooks.flags,
                    unbuffered=keeping.unbuffered,
                )
                self.recording = Recording(self.plan.path, header, force=keeping.force)
                for text in self._gaps:
                    self.recording.journal.note(text, incomplete=True)
            return self.recording.journal

    @property
    def gaps(self) -> list[str]:
        return list(self._gaps)

    def wants_events(self) -> bool:
        if self._process not in (None, os.getpid()) and not self.stopped:
            self.stop(_Taken())
        return not self.paused and not getattr(self._ours, "depth", 0)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        self._ours.depth = getattr(self._ours, "depth", 0) + 1
        try:
            yield
        except Exception as error:
            self.stop(error)
        except BaseException as error:
            self.stop(error)
            raise
        finally:
            self._ours.depth -= 1

    def stop(self, error: BaseException, *, ours: bool = True) -> None:
        """Ends the bundle where it stands. A bundle that ends so never replays as a match."""
        already, self.stopped, self.paused = self.stopped, True, True
        if already:
            return
        if isinstance(error, _Taken) or self._process not in (None, os.getpid()):
            # After a fork, the file and the writer's locks are the parent's.
            return self.tell("stray", os.getpid())
        if ours and isinstance(error, Exception):
            reason = str(error) if isinstance(error, Error) else f"{error!r}; please report this"
            error = Error(f"the recording stopped early, and the application went on: {reason}")
            self.tell("failed", str(error))
        self.tell("stopped", None)
        if self.recording is not None:
            with contextlib.suppress(WriteError, OSError):
                self.recording.finish(error)

    def follow(self) -> ContextFollower:
        return ContextFollower(self)

    def missed_context(self) -> None:
        self.gap(
            "a context that is older than the capture was used; its state is unknown, so its "
            "calls are missing. Create it inside the block"
        )

    def gap(self, text: str) -> None:
        """Says that calls are missing from the bundle, and why."""
        with self._lock:
            if text not in self._gaps:
                self._gaps.append(text)
                if self.recording is not None:
                    self.journal.note(text, incomplete=True)
                    self.journal.writer.flush()

    def program(self, name: str, binary: bytes, uri: str, *, traced: bool) -> int:
        """Stores a binary once, however many contexts load it. With `traced`, builds its twin."""
        key = digest_of(binary), uri
        with self._lock:
            journal = self.journal
            if key not in self._programs:
                module = self.origins.module_of(name, binary)
                twin = self.origins.twin(module, uri)[0] if traced else module
                # If that failed, the try after the application's end says why.
                module = twin if twin.flow else module
                self._programs[key] = journal.add_program(module, name)
            return self._programs[key]
