"""`capture` as a command: run the application, seal what it recorded, then add the traced pass."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from iree_replay.bundle.index import Index
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.records import Ending, Note
from iree_replay.bundle.writer import BundleWriter, check_destination
from iree_replay.drift.contents import Contents
from iree_replay.drift.summary import contents_of
from iree_replay.errors import DamagedBundleError, Error, ProgramError, UsageError
from iree_replay.options import Keeping, Running
from iree_replay.workflows.capture.launch import Outcome, launch
from iree_replay.workflows.capture.origins import checked
from iree_replay.workflows.capture.plan import NEVER_RAN, Plan
from iree_replay.workflows.capture.tracing import traced_failure
from iree_replay.workflows.child import ChildDiedError, OnStep, Supervisor
from iree_replay.workflows.sealing import seal_after, set_aside

_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)


@dataclass(frozen=True)
class Application:
    command: Sequence[str]
    sources: Sequence[str] = ()
    live: bool = False
    # The descriptor to give it as stdout, if not this process's own.
    stdout: int | None = None


@dataclass
class Captured:
    # The application's, as a shell gives it.
    status: int
    contents: Contents | None = None
    # What went wrong that is not the application's doing.
    error: Error | None = None


def capture(
    path: Path,
    application: Application,
    running: Running,
    keeping: Keeping,
    progress: Callable[[], AbstractContextManager[OnStep]],
) -> Captured:
    """`progress` is entered only once the terminal is no longer the application's."""
    build, sources = checked(running.build, [Path(each) for each in application.sources])
    check_destination(path, keeping.force)
    old = _identity(path)
    with Supervisor(replacing=path) as owner:
        plan = Plan(path.absolute(), keeping, sources, build, application.live, owner.scratch)
        outcome = launch(plan, application.command, running.timeout, application.stdout)
        captured = Captured(_status(outcome))
        try:
            if outcome.failed and (outcome.stopped or _identity(path) in (None, old)):
                raise Error(outcome.failed)
            if _identity(path) in (None, old):
                raise UsageError(_nothing_recorded(outcome))
            try:
                if not outcome.stopped:
                    with progress() as on_step:
                        _complete(plan, outcome, running.timeout, on_step)
            finally:
                _settle(path)
                if _identity(path) not in (None, old):
                    with BundleReader(path) as bundle:
                        captured.contents = contents_of(bundle, checked=True)
        except Error as error:
            captured.error = error
    return captured


def _complete(plan: Plan, outcome: Outcome, timeout: float | None, on_step: OnStep) -> None:
    with BundleReader(plan.path) as bundle:
        replacing = os.path.lexists(set_aside(plan.path))
        if not bundle.live or (replacing and _fell_short(bundle, outcome)):
            raise UsageError("the application ended before its first call; nothing was recorded")
        index, ending = bundle.index, _ending(bundle, outcome, timeout)
    if index.holes:
        raise DamagedBundleError(f"{plan.path} is damaged; use `iree-replay recover`")
    set_aside(plan.path).unlink(missing_ok=True)
    gaps = [Note(text, incomplete=True) for text in _gaps(outcome)]
    _seal(plan.path, index, gaps, ending)
    if ending.status != "interrupted":
        # To run the call in flight again is to name its dispatch. One that hung might hang again.
        in_flight = timeout is not None or _status(outcome) - 128 in _FAULTS
        try:
            _trace(plan, ending, in_flight, timeout, on_step)
        except _Untraced as failure:
            note = Note(f"the dispatches are not traced: {str(failure).splitlines()[0]}")
            _seal(plan.path, index, [*gaps, note], ending)
            raise failure.__cause__ or failure from None
    with BundleReader(plan.path) as bundle:
        if message := traced_failure(bundle):
            raise ProgramError(message)
        if gap := next((note.text for note in bundle.notes if note.incomplete), None):
            raise DamagedBundleError(f"{plan.path.name} is incomplete: {gap}")


class _Untraced(Exception):
    """The traced pass is of no use, and is taken out again."""


def _trace(
    plan: Plan, ending: Ending, in_flight: bool, timeout: float | None, on_step: OnStep
) -> None:
    interpreter = plan.load("interpreter")
    arguments = plan, interpreter, ending, in_flight
    try:
        with Supervisor(timeout, on_step) as supervisor:
            mistake = supervisor.run(
                "capture.inside:trace", *arguments, python=interpreter.executable
            )
    except ChildDiedError as died:
        if ending.status in ("crashed", "timeout"):
            seal_after(plan.path, ending.status, ending.message)
            return
        seal_after(plan.path, died.status, str(died))
        raise ProgramError(
            f"in the traced pass, {died}; the application's calls are kept"
        ) from None
    except Error as error:
        raise _Untraced(str(error)) from error
    except KeyboardInterrupt as error:
        raise _Untraced("that pass was interrupted") from error
    if mistake:
        raise UsageError(mistake)


def _seal(path: Path, index: Index, notes: list[Note], ending: Ending) -> None:
    """Cuts off whatever follows `index`."""
    writer = BundleWriter(path, unbuffered=True, resume=index)
    for note in notes:
        writer.metadata(note)
    writer.close(ending)


def _settle(path: Path) -> None:
    """Where nothing was recorded, leaves all as it was."""
    if os.path.lexists(set_aside(path)):
        set_aside(path).replace(path)
        return
    try:
        with BundleReader(path) as bundle:
            began = bool(bundle.passes)
    except DamagedBundleError:
        began = False
    if not began:
        path.unlink()


def _fell_short(bundle: BundleReader, outcome: Outcome) -> bool:
    """Whether the application failed before anything happened that is worth an older file."""
    quiet = all(s.call is None and s.end and s.end.error is None for s in bundle.live)
    return quiet and outcome.status != 0


def _ending(bundle: BundleReader, outcome: Outcome, timeout: float | None) -> Ending:
    scopes = [scope for each in bundle.passes.values() for scope in each]
    in_flight, status = not all(scope.finished for scope in scopes), outcome.status
    if outcome.ended and not outcome.signalled:
        return Ending("timeout", f"the device gave no answer in {timeout:g} s")
    if status == -signal.SIGINT or (outcome.signalled and (in_flight or status < 0)):
        return Ending("interrupted", "it was interrupted")
    if status < 0:
        name = signal.strsignal(-status)
        return Ending("crashed", f"the application died of signal {-status} ({name})")
    if in_flight:
        message = f"the application exited with status {status} during a call"
        return Ending("crashed" if status else "interrupted", message)
    errors = (end.error for scope in scopes if (end := scope.end))
    failure = next(filter(None, errors), None)
    return Ending("failed", failure) if failure else Ending("complete")


def _gaps(outcome: Outcome) -> list[str]:
    gaps = [NEVER_RAN] if outcome.owed > 0 else []
    if outcome.strays:
        gaps.append(
            f"only the first process to load a module is recorded, and {len(outcome.strays)} more "
            "used IREE; give each its own `with iree_replay.capture(path):`"
        )
    return gaps + ([outcome.failed] if outcome.failed else [])


def _status(outcome: Outcome) -> int:
    if outcome.ended:
        return 128 + outcome.signalled if outcome.signalled else 3
    return 128 - outcome.status if outcome.status < 0 else outcome.status


def _nothing_recorded(outcome: Outcome) -> str:
    if outcome.stopped:
        return "nothing was recorded: the application was interrupted before its first call"
    if outcome.started:
        return (
            "nothing was recorded: the application loaded no compiled module with iree.runtime. "
            "For an iree-run-module line, use `iree-replay record`"
        )
    return (
        "nothing was recorded: the command started no Python process that heeds PYTHONPATH. Run "
        "Python without -I, -E or -S; for an iree-run-module line, use `iree-replay record`"
    )


def _identity(path: Path) -> tuple[int, int] | None:
    if not os.path.lexists(path):
        return None
    status = path.lstat()
    return status.st_ino, status.st_mtime_ns
