"""Checking every byte of a bundle, and that its records hang together."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import xxhash

from iree_replay.bundle import frames, links
from iree_replay.bundle import records as r
from iree_replay.bundle.blobs import EMPTY
from iree_replay.bundle.frames import FrameFile, Head, Kind
from iree_replay.bundle.index import open_frames, scan_index, stored_index
from iree_replay.bundle.reader import BundleReader, Scope
from iree_replay.errors import DamagedBundleError

MAX_PROBLEMS = 20
_KNOWN_KINDS = frozenset(Kind)


@dataclass(frozen=True)
class Verification:
    """`ok` says that the file is sound. Whether the run in it went well is `status`."""

    ok: bool
    problems: tuple[str, ...]
    size: int
    frames: int
    blobs: int
    call_count: int
    dispatch_count: int
    status: str | None
    schema: int = 1


def verify(path: Path) -> Verification:
    """Reports damage. Raises only for a file that is no bundle, or of a newer format."""
    check = _Check()
    with check.reporting():
        os.close(open_frames(path).descriptor)
    with check.reporting():
        file = open_frames(path, salvage=True)
        try:
            check.read_frames(file)
            index = scan_index(file)
            try:
                stored = stored_index(file)
            except DamagedBundleError:
                check.report("the file has no sound index: it was cut short, or is being written")
            else:
                if not index.gaps and (stored.rows, stored.end) != (index.rows, index.end):
                    check.report("the index disagrees with the frames")
        finally:
            os.close(file.descriptor)
        for key in links.misshapen_scopes(index).values():
            check.report(f"the frames of scope {key.ordinal} are missing or out of order")
        index.sealed = True  # Reported above if not.
        with BundleReader(path, index, salvage=True) as reader:
            check.read_records(reader)
    problems = (*check.problems, *(["more problems are not listed"] if check.overflowed else []))
    return Verification(
        ok=not problems,
        problems=problems,
        size=path.stat().st_size,
        frames=check.frames,
        blobs=len(check.lengths) - 1,
        call_count=check.calls,
        dispatch_count=check.dispatches,
        status=check.status,
    )


class _Check:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self.overflowed = False
        self.frames = self.calls = self.dispatches = 0
        self.status: str | None = None
        # Of the blobs that proved sound.
        self.lengths: dict[r.Digest, int] = {EMPTY: 0}

    def report(self, problem: str) -> None:
        if problem in self.problems:
            return
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(problem)
        else:
            self.overflowed = True

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except DamagedBundleError as error:
            self.report(str(error))

    def read_frames(self, file: FrameFile) -> None:
        hashed = xxhash.xxh3_128()
        due: bytes | None = None  # The key of the next chunk, while a blob is unfinished.
        indexed = False
        for head in file.scan():
            awaited, due = due, None
            if not isinstance(head, Head):
                self.report(f"bytes {head.start} to {head.stop} are unreadable")
                continue
            self.frames += 1
            if awaited and (head.kind, head.key) != (Kind.BLOB, awaited):
                self.report(f"the blob before byte {head.offset} lacks its last chunks")
            if indexed and head.kind not in (Kind.INDEX, Kind.TRAILER):
                self.report("frames follow the index")
            indexed = indexed or head.kind in (Kind.INDEX, Kind.TRAILER)
            with self.reporting():
                if head.kind not in _KNOWN_KINDS:
                    file.stored(head)  # Its codec may be a newer one too.
                    continue
                data = file.payload(head)
                if head.kind != Kind.BLOB:
                    continue
                digest, total, start = frames.BLOB_KEY.unpack(head.key)
                if start == 0:
                    hashed.reset()
                elif head.key != awaited:
                    if not self.problems:  # Else it is the rest of a blob already reported.
                        self.report(f"the chunk at byte {head.offset} belongs to no blob")
                    continue
                if not 0 < head.length == min(frames.CHUNK, total - start):
                    self.report(f"the frame at byte {head.offset} is not the chunk it should be")
                    continue
                hashed.update(data.data)
                if start + head.length < total:
                    due = frames.BLOB_KEY.pack(digest, total, start + head.length)
                elif hashed.digest() == digest:
                    self.lengths[digest] = total
                else:
                    self.report(f"the bytes {digest.hex()[:12]} do not match their hash")

    def read_records(self, reader: BundleReader) -> None:
        for problem in reader.damage:
            self.report(problem)
        if reader.ending is None:
            self.report("the record of how the run ended is missing")
        else:
            self.status = reader.ending.status
        self.calls = sum(scope.call is not None for scope in reader.live)
        self.dispatches = reader.dispatch_count
        for program in list(reader.programs.values()):
            if not self._embedded(program, f"program {program.id}"):
                # Never follow a lost outline's digest out to a referenced file.
                if program.outline not in self.lengths:
                    reader.programs[program.id] = dataclasses.replace(program, outline=None)
                continue
            with self.reporting():
                reader.outline(program.id)
        for parameters in reader.parameters.values():
            self._embedded(parameters, f"parameter set {parameters.id}")
        for expectation in reader.expectations.values():
            self._kept(reader, expectation, f"the expected output of call {expectation.call}")
        for scopes in reader.passes.values():
            for scope in scopes:
                self._read_scope(reader, scope)

    def _read_scope(self, reader: BundleReader, scope: Scope) -> None:
        where = f"{scope} ({scope.key.run})"
        with self.reporting():
            begin = scope.begin
            self._kept(reader, begin, f"an argument of {where}")
            links.check_owners(reader, scope.key, begin)
        first = scope.first_id
        for batch in scope.batches:
            with self.reporting():
                part = dataclasses.replace(scope, batches=[batch], first_id=first)
                executions = list(reader.executions(part))
                for execution in executions:
                    self._kept(reader, execution.record, f"a tensor of dispatch {execution.id}")
                if frames.health_of(e.record for e in executions) != batch.health & 7:
                    self.report(f"a frame of {where} misstates its NaN, Inf or zero results")
            first += batch.size
        with self.reporting():
            if end := scope.end:
                self._kept(reader, end, f"a result of {where}")

    def _embedded(self, record: r.Metadata, what: str) -> bool:
        sound = all(
            digest in self.lengths and length in (None, self.lengths[digest])
            for digest, length in links.embedded_by(record)
        )
        if not sound:
            self.report(f"some bytes of {what} are missing, or have the wrong length")
        return sound

    def _kept(
        self, reader: BundleReader, record: r.Expectation | r.Begin | r.Dispatch | r.End, what: str
    ) -> None:
        for ref in links.kept_by(record):
            length = self.lengths.get(ref.digest, reader.blobs.referenced_length(ref.digest))
            if length != ref.element.byte_length(ref.size):
                fault = "are missing" if length is None else "have the wrong length"
                self.report(f"the bytes of {what} {fault}")
