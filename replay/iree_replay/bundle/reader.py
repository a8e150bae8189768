"""Reading a bundle. Nothing is decoded before it is asked for, and nothing is ever executed."""

from __future__ import annotations

import bisect
import collections
import functools
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from iree_replay.bundle import frames, packing, records
from iree_replay.bundle.blobs import Blobs
from iree_replay.bundle.frames import Kind, ScopeKey
from iree_replay.bundle.index import Index, open_frames, read_index
from iree_replay.bundle.records import TRACED, UNTRACED, Pass, Stored, TensorRef
from iree_replay.errors import DamagedBundleError, UsageError
from iree_replay.values.tensor import Tensor, Value

T = TypeVar("T")
_MAX_OUTLINE = 128 << 20
_RECENT_RECORDS = 16
_METADATA_BASE, _METADATA_PER_BYTE = 4 << 20, 16
_SCOPE_ROW = np.dtype(
    {
        "names": ["offset", "kind", "ordinal", "count", "health"],
        "formats": ["<u8", "u1", "<u4", "<u4", "<u4"],
        "offsets": [0, 8, 9, 25, 29],
        "itemsize": frames.ROW.itemsize,
    }
)


class _Batch(NamedTuple):
    row: int
    size: int
    health: int


@dataclass(eq=False, slots=True)
class Scope:
    """One `init`, `execute` or `deinit` of one context, in one pass."""

    key: ScopeKey
    _reader: BundleReader = field(repr=False)
    _begin: int = field(repr=False)
    _end: int | None = field(default=None, repr=False)
    batches: list[_Batch] = field(default_factory=list, repr=False)
    first_id: int = 0
    dispatch_count: int = 0

    @property
    def identity(self) -> tuple[int, records.Stage, int]:
        """What the same scope has in common in every pass and every replay."""
        return self.key.context, self.key.stage, self.key.number

    @property
    def call(self) -> int | None:
        return self.key.number if self.key.stage == "execute" else None

    @property
    def finished(self) -> bool:
        return self._end is not None

    @property
    def begin(self) -> records.Begin:
        return self._reader.record(records.Begin, self._begin)

    @property
    def end(self) -> records.End | None:
        return None if self._end is None else self._reader.record(records.End, self._end)

    def __str__(self) -> str:
        what = f"call {self.key.number}" if self.call is not None else self.key.stage
        return f"{what} of context {self.key.context}" if self.key.context else what


@dataclass(frozen=True, slots=True)
class Execution:
    """One dispatch in its place. `site` and `kernel` are known where the source was."""

    id: int
    scope: Scope
    record: records.Dispatch
    site: records.Site | None
    kernel: records.Kernel | None

    @property
    def name(self) -> str:
        return self.kernel.name if self.kernel else self.record.name

    @property
    def location(self) -> str | None:
        return self.site.location if self.site else None


class BundleReader:
    def __init__(self, path: Path, index: Index | None = None, *, salvage: bool = False) -> None:
        """With `salvage`, a lost header is listed under `damage` and replaced by a blank one."""
        self.path = path
        self.file = open_frames(path, salvage=salvage)
        self._close = weakref.finalize(self, os.close, self.file.descriptor)
        self.index = index or read_index(self.file)
        self._rows: NDArray[Any] = np.frombuffer(self.index.rows, frames.ROW)
        self.blobs = Blobs(self.file, self._rows, path.parent)
        self.damage = [f"bytes {gap.start} to {gap.stop} are unreadable" for gap in self.index.gaps]
        if not self.index.sealed:
            self.damage.append("the file has no index: it was cut short, or is still being written")
        self.programs: dict[int, records.Program] = {}
        self.parameters: dict[int, records.Parameters] = {}
        self.contexts: dict[int, records.Context] = {}
        self.expectations: dict[tuple[int, int], records.Expectation] = {}
        self.notes: list[records.Note] = []
        self.ending: records.Ending | None = None
        self._recent: dict[int, Any] = {}
        self._outlines: dict[int, records.Outline | None] = {}
        header = self._read_metadata()
        if header is None and not (salvage and self._rows.size):
            self.close()
            raise DamagedBundleError(f"{path} is cut off or damaged before its header ends")
        if header is None:
            self.damage.append("the header is missing")
        self.header = header or records.Header("", records.Environment())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()
        self.file.descriptor = -1  # Its number may be reused; no read may reach it.

    def body(self, row: int) -> memoryview:
        offset, kind, key = self._rows[row].item()
        head = self.file.head(offset)
        if (head.kind, head.key) != (kind, key):
            raise DamagedBundleError(f"the index disagrees with the frame at byte {offset}")
        return self.file.payload(head).data

    def record(self, kind: type[T], row: int) -> T:
        """Only the latest few stay decoded, so that memory does not grow with the calls."""
        found: T | None = self._recent.get(row)
        if found is None:
            if len(self._recent) >= _RECENT_RECORDS:
                self._recent.clear()
            found = self._recent[row] = packing.unpack(kind, self.body(row))
        return found

    def check_unread(self) -> None:
        """Checks the checksums of all that has not been read, and adds a failure to `damage`."""
        if self.damage:
            return
        try:
            offset = frames.PREAMBLE_SIZE
            while offset < self.file.size:
                head = self.file.head(offset)
                if offset not in self.file.sound:
                    self.file.stored(head)
                offset = head.end
        except DamagedBundleError as error:
            self.damage.append(str(error))

    @functools.cached_property
    def passes(self) -> dict[Pass, list[Scope]]:
        """Each pass's scopes in the order they started. The pass that ran live comes first."""
        rows = self._rows.view(_SCOPE_ROW)
        scopes: dict[int, Scope] = {}
        for row in np.flatnonzero(rows["kind"] == Kind.BEGIN).tolist():
            if key := ScopeKey.unpack(self._rows["key"][row].tobytes()):
                scopes[key.ordinal] = Scope(key, self, row)
        inner = np.flatnonzero(np.isin(rows["kind"], (Kind.DISPATCHES, Kind.END)))
        # A hole may hide dispatches, and then those after it would get the wrong ids.
        counted = min((hole.start for hole in self.index.holes), default=self.file.size)
        for row, (offset, kind, ordinal, count, health) in zip(
            inner.tolist(), rows[inner].tolist(), strict=True
        ):
            if (scope := scopes.get(ordinal)) is None:
                continue
            if kind == Kind.END:
                scope._end = row
            elif offset < counted:
                scope.batches.append(_Batch(row, count, health))
                scope.dispatch_count += count
        passes: dict[Pass, list[Scope]] = {}
        for _, scope in sorted(scopes.items()):
            earlier = passes.setdefault(scope.key.run, [])
            scope.first_id = earlier[-1].first_id + earlier[-1].dispatch_count if earlier else 0
            earlier.append(scope)
        return passes

    @property
    def live(self) -> list[Scope]:
        """The scopes as the user made them. The other passes repeat these."""
        return next(iter(self.passes.values()), [])

    @property
    def traced(self) -> list[Scope]:
        return self.passes.get(TRACED, [])

    @functools.cached_property
    def judged(self) -> list[Scope]:
        """The scopes whose outputs count: the untraced ones, wherever that pass got to."""
        untraced = {scope.identity: scope for scope in self.passes.get(UNTRACED, [])}
        return [untraced.get(scope.identity, scope) for scope in self.live]

    @property
    def dispatch_count(self) -> int:
        return self.traced[-1].first_id + self.traced[-1].dispatch_count if self.traced else 0

    def executions(self, scope: Scope, health: int = 0) -> Iterator[Execution]:
        """A scope's dispatches in order; with `health`, only the batches that show some of it."""
        first = scope.first_id
        for batch in scope.batches:
            if not health or batch.health & health:
                yield from self._batch(scope, batch, first)
            first += batch.size

    def execution(self, ordinal: int) -> Execution:
        if not 0 <= ordinal < self.dispatch_count:
            held = f"0 to {self.dispatch_count - 1}" if self.dispatch_count else "none"
            raise UsageError(f"there is no dispatch {ordinal}; {self.path.name} holds {held}")
        scopes = self.traced
        scope = scopes[bisect.bisect_right(scopes, ordinal, key=lambda s: s.first_id) - 1]
        first = scope.first_id
        for batch in scope.batches:
            if ordinal < first + batch.size:
                break
            first += batch.size
        return self._batch(scope, batch, first)[ordinal - first]

    def outline(self, program: int) -> records.Outline | None:
        if program not in self._outlines:
            digest = self.program(program).outline
            data = self.blobs.read(digest, limit=_MAX_OUTLINE) if digest else None
            self._outlines[program] = (
                None if data is None else packing.unpack_outline(data.tobytes())
            )
        return self._outlines[program]

    def program(self, program: int) -> records.Program:
        return _lookup(self.programs, program, "program")

    def weights(self, parameters: int) -> records.Parameters:
        return _lookup(self.parameters, parameters, "parameter set")

    def context(self, context: int) -> records.Context:
        return _lookup(self.contexts, context, "context")

    def text(self, digest: records.Digest) -> str:
        return str(self.blobs.read(digest).data, "utf-8", "replace")

    def tensor(self, ref: TensorRef) -> Tensor:
        if not ref.kept:
            raise UsageError("only statistics of this tensor were kept; record with --capture full")
        data = self.blobs.read(ref.digest, ref.element.byte_length(ref.size))
        return Tensor(ref.element, ref.shape, data, ref.container)

    def value(self, stored: Stored) -> Value:
        if isinstance(stored, tuple):
            return tuple(map(self.value, stored))
        return self.tensor(stored) if isinstance(stored, TensorRef) else stored

    def _batch(self, scope: Scope, batch: _Batch, first: int) -> list[Execution]:
        found = packing.unpack(tuple[records.Dispatch, ...], self.body(batch.row))
        if len(found) != batch.size:
            raise DamagedBundleError(f"a frame of {scope} miscounts its dispatches")
        executions = []
        for ordinal, record in enumerate(found, first):
            site = kernel = None
            if record.program is not None:
                outline = self.outline(record.program)
                if outline is None or not 0 <= record.position < len(outline.sites):
                    raise DamagedBundleError(f"dispatch {ordinal} names a site that does not exist")
                site = outline.sites[record.position]
                kernel = outline.kernels[site.kernel]
            executions.append(Execution(ordinal, scope, record, site, kernel))
        return executions

    def _read_metadata(self) -> records.Header | None:
        header = None
        # These records all stay in memory, so each one's limit is not enough.
        allowance = _METADATA_BASE + _METADATA_PER_BYTE * self.file.size
        for row in np.flatnonzero(self._rows["kind"] == Kind.METADATA).tolist():
            try:
                body = self.body(row)
                allowance -= len(body)
                if allowance < 0:
                    self.damage.append(
                        "the metadata expands past the limit for a file of this size"
                    )
                    break
                record = packing.unpack_metadata(body)
            except DamagedBundleError as error:
                self.damage.append(str(error))
                continue
            match record:
                case records.Header():
                    header = record
                case records.Program():
                    self.programs[record.id] = record
                case records.Parameters():
                    self.parameters[record.id] = record
                case records.Context():
                    self.contexts[record.id] = record
                case records.Expectation():
                    self.expectations[record.context, record.call] = record
                case records.Note():
                    self.notes.append(record)
                case records.Ending():
                    self.ending = record
        for parameters in self.parameters.values():
            if not parameters.embedded:
                self.blobs.refer(parameters)
        return header


class Occurrences:
    """Counts the executions of each site in a call, or in all of a context's `init` scopes."""

    def __init__(self) -> None:
        self._scope: tuple[int, int | None] | None = None
        self._counts: collections.Counter[int] = collections.Counter()

    def next(self, execution: Execution) -> int:
        scope = execution.scope.key.context, execution.scope.call
        if scope != self._scope:
            self._scope, self._counts = scope, collections.Counter()
        self._counts[execution.record.site] += 1
        return self._counts[execution.record.site] - 1


def _lookup(table: dict[int, T], key: int, what: str) -> T:
    if key not in table:
        raise DamagedBundleError(f"the record of {what} {key} is missing")
    return table[key]
