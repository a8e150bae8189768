"""A bundle from its first record to its last, and the file that it may replace."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
from collections.abc import Container
from pathlib import Path
from typing import Self

from iree_replay.bundle.records import Digest, Ending, Header
from iree_replay.bundle.writer import BundleWriter, check_destination, unchanged
from iree_replay.errors import Error, ProgramError, UsageError, WriteError
from iree_replay.workflows import progress
from iree_replay.workflows.journal import Journal
from iree_replay.workflows.sealing import OPENED, set_aside


class Recording:
    """Creates the file only when `journal` is first used.

    Until a call begins, a file that `force` replaces is only set aside, so that a job that
    cannot start leaves all as it was.
    """

    def __init__(
        self,
        path: Path,
        header: Header,
        *,
        force: bool = False,
        compress: bool = True,
        elsewhere: Container[Digest] = (),
    ) -> None:
        check_destination(path, force)
        self.path, self.header = path.absolute(), header
        self._force, self._compress, self._elsewhere = force, compress, elsewhere
        self._journal: Journal | None = None
        self._replacing = self.called = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.finish(error)

    @property
    def opened(self) -> bool:
        return self._journal is not None

    @property
    def journal(self) -> Journal:
        with self._lock:
            if self._journal is None:
                self._journal = Journal.create(self._open(), self.header)
                self._journal.on_call = self._commit
            return self._journal

    def finish(self, error: BaseException | None = None) -> None:
        """Ends the bundle, given what stopped the recording early, if anything did."""
        try:
            if error is None:
                self.journal.writer.close(self._ending(None))
            elif self._journal is not None:
                with contextlib.suppress(WriteError):  # The first error is the one to tell.
                    self._journal.writer.close(self._ending(error))
        except WriteError as failed:
            error = failed
            raise
        finally:
            self._settle(error)

    def _open(self) -> BundleWriter:
        old = set_aside(self.path)
        if self._force and os.path.lexists(self.path):
            try:
                if os.path.lexists(old):
                    self.path.unlink()  # Its process died before it had earned the place.
                else:
                    self.path.replace(old)
            except OSError as error:
                raise UsageError(f"cannot replace {self.path}: {error.strerror}") from None
            self._replacing = True
        writer = BundleWriter(
            self.path,
            unbuffered=self.header.unbuffered,
            compress=self._compress,
            elsewhere=self._elsewhere,
        )
        if self._replacing:
            with contextlib.suppress(OSError):
                shutil.copymode(old, self.path)  # A private bundle stays private.
        progress.milestone(OPENED)
        return writer

    def _ending(self, error: BaseException | None) -> Ending:
        journal = self.journal
        if isinstance(error, ProgramError) or (error is None and journal.failure):
            return Ending("failed", journal.failure or str(error))
        if error is not None or journal.in_flight:
            return Ending("interrupted", str(error) if isinstance(error, Error) else "")
        return Ending("complete")

    def _commit(self) -> None:
        if not self.called:
            self.called, self._replacing = True, False
            set_aside(self.path).unlink(missing_ok=True)

    def _settle(self, error: BaseException | None) -> None:
        if error is None or self.called or isinstance(error, ProgramError):
            self._commit()
        elif self._replacing:
            self._replacing = False
            set_aside(self.path).replace(self.path)
            if isinstance(error, WriteError):
                raise unchanged(self.path, error) from None
        elif self.opened and isinstance(error, UsageError):
            self.path.unlink(missing_ok=True)
