"""Writing a run into a bundle: its programs and weights, and each pass's scopes."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from iree_replay.bundle import packing, records
from iree_replay.bundle.frames import ScopeKey, digest_of
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.records import (
    POISONED,
    TRACED,
    Begin,
    Change,
    End,
    Header,
    Pass,
    Stage,
    Stored,
)
from iree_replay.bundle.traces import token_of
from iree_replay.bundle.writer import BundleWriter
from iree_replay.compiler import binaries
from iree_replay.compiler.build import Module
from iree_replay.errors import UsageError
from iree_replay.options import Level, ParameterPolicy
from iree_replay.runtime import transfer
from iree_replay.runtime.devices import Device
from iree_replay.runtime.parameters import Weights
from iree_replay.runtime.transfer import Native
from iree_replay.workflows import progress
from iree_replay.workflows.assembly import Assembler, Traced

OnDispatch: TypeAlias = Callable[[int, ScopeKey, Traced], None]


class Journal:
    """What all contexts and passes of one bundle share. Safe to use from several threads."""

    def __init__(self, writer: BundleWriter, header: Header) -> None:
        self.writer, self.capture = writer, header.capture
        self.modules: dict[int, Module] = {}
        self.weights: dict[int, Weights] = {}
        self.devices: dict[int, Device] = {}
        self.notes: list[str] = []
        # The first error of a scope, and how many scopes have begun and not ended.
        self.failure: str | None = None
        self.in_flight = 0
        self.on_call: Callable[[], None] = lambda: None
        self.lock = threading.RLock()
        self._ordinals = itertools.count()
        self._dispatches: dict[Pass, int] = collections.Counter()

    @staticmethod
    def create(writer: BundleWriter, header: Header) -> Journal:
        writer.metadata(header)
        return Journal(writer, header)

    @staticmethod
    def resume(bundle: BundleReader) -> Journal:
        """Goes on with a bundle that another process began, to add passes to it."""
        writer = BundleWriter(bundle.path, resume=bundle.index, unbuffered=bundle.header.unbuffered)
        journal = Journal(writer, bundle.header)
        for digest in bundle.blobs.embedded():
            writer.assume(digest)
        for entry in (entry for each in bundle.parameters.values() for entry in each.entries):
            if entry.digest is not None:
                writer.assume(entry.digest)
        used = (scope.key.ordinal for scopes in bundle.passes.values() for scope in scopes)
        journal._ordinals = itertools.count(max(used, default=-1) + 1)
        journal.notes = [note.text for note in bundle.notes]
        return journal

    def note(self, text: str, *, incomplete: bool = False) -> None:
        with self.lock:
            if text not in self.notes:
                self.notes.append(text)
                self.writer.metadata(records.Note(text, incomplete))

    def add_program(self, module: Module, name: str, number: int | None = None) -> int:
        """A `number` that is in use replaces that program's record."""
        blob = self.writer.blob
        needs = binaries.needs_of(next(iter(module.binaries.values()), b""))
        with self.lock:
            number = len(self.modules) if number is None else number
            self.modules[number] = module
        self.writer.metadata(
            records.Program(
                number,
                name,
                module.backend,
                tuple(records.Binary(kind, blob(data)) for kind, data in module.binaries.items()),
                module.file_name,
                blob(module.source) if module.source else None,
                blob(module.flow) if module.flow else None,
                blob(packing.pack(module.outline)) if module.outline else None,
                module.flags,
                module.target_flags,
                module.compiler,
                module.custom_compiler,
                needs.machine,
                needs.cpu_features,
            )
        )
        for note in module.notes:
            self.note(note)
        return number

    def add_weights(
        self, weights: Weights, policy: ParameterPolicy, path: Path | None = None
    ) -> int:
        """`path` is their file, if `weights` does not say."""
        path = path or weights.path
        embedded = policy == "embed" or path is None
        if embedded and policy != "embed":
            self.note(f"the weights of scope {weights.scope!r} have no file, so they are embedded")
        entries = []
        for entry in weights.entries:
            digest = None
            if entry.read is not None and embedded:
                # A parameter has no type. Most are floats, and four lanes suit two-byte ones too.
                digest = self.writer.blob(entry.read(), float_width=4)
            elif entry.read is not None:
                self.writer.assume(digest := digest_of(entry.read()))
            entries.append(
                records.Parameter(entry.key, entry.length, digest, entry.splat, entry.offset)
            )
        with self.lock:
            number = len(self.weights)
            self.weights[number] = weights
        where = str(path) if path else None
        self.writer.metadata(
            records.Parameters(number, weights.scope, tuple(entries), where, embedded)
        )
        return number

    def copy_weights(self, record: records.Parameters, weights: Weights) -> None:
        """Takes over the weights of the bundle that is being replayed, under their number."""
        for stored, entry in zip(record.entries, weights.entries, strict=True):
            if stored.digest is None or entry.read is None:
                continue
            if record.embedded:
                self.writer.blob(entry.read(), float_width=4)
            else:
                self.writer.assume(stored.digest)
        self.weights[record.id] = weights
        self.writer.metadata(record)

    def add_context(
        self, device: Device, number: int | None = None, problem: str | None = None
    ) -> int:
        with self.lock:
            number = len(self.devices) if number is None else number
            self.devices[number] = device
        self.writer.metadata(records.Context(number, device.info, problem))
        return number

    def begin(self, run: Pass, stage: Stage, context: int, number: int, begin: Begin) -> ScopeKey:
        with self.lock:
            scope = ScopeKey(next(self._ordinals), run, stage, context, number)
            self.writer.begin(scope, begin)
            self.in_flight += 1
        # What starts now may never end, so all that leads up to it goes to the file first.
        self.writer.flush()
        if stage == "execute":
            self.on_call()
        return scope

    def end(self, scope: ScopeKey, end: End) -> None:
        with self.lock:
            self.writer.end(scope, end)
            self.in_flight -= 1
            if scope.run != POISONED:
                self.failure = self.failure or end.error
        # The writer still reads the device's memory, which the next call may change.
        self.writer.flush()

    def next_id(self, run: Pass, *, take: bool = False) -> int:
        with self.lock:
            self._dispatches[run] += take
            return self._dispatches[run] - take


@dataclass
class Call:
    """A scope that has begun. Whoever runs it fills in the rest."""

    scope: ScopeKey
    arguments: Sequence[Native] = ()
    before: tuple[Stored, ...] = ()
    results: Sequence[Native] = ()
    seconds: float = 0.0
    end: End | None = None


class Track:
    """The scopes of one context in one pass. The context itself may be anyone's."""

    def __init__(
        self, journal: Journal, run: Pass, context: int, on_dispatch: OnDispatch | None = None
    ) -> None:
        self.journal, self.run, self.context = journal, run, context
        self.device = journal.devices[context]
        self.assembler = Assembler(journal.writer, journal.capture)
        self.traces = run.variant == TRACED.variant
        self._on_dispatch = on_dispatch
        self._counts: collections.Counter[Stage] = collections.Counter()

    @property
    def calls(self) -> int:
        return self._counts["execute"]

    def begin_init(self, programs: Sequence[int], parameters: Sequence[int]) -> Call:
        for number in programs:
            module = self.journal.modules[number]
            if module.outline and module.flow:
                self.assembler.add(number, token_of(digest_of(module.flow)), module.outline)
            elif "traced" in module.binaries:
                self.assembler.accept_stock_traces()
        return Call(self._begin("init", Begin(tuple(programs), tuple(parameters))))

    def begin_call(
        self, module: str, function: str, arguments: Sequence[Native], label: str
    ) -> Call:
        before = self._store(arguments)
        begin = Begin((), (), module, function, before, _aliases(arguments), label)
        return Call(self._begin("execute", begin), arguments, before)

    def begin_deinit(self) -> Call:
        return Call(self._begin("deinit", Begin()))

    def end(self, call: Call, error: str | None = None) -> None:
        self.assembler.finish()
        results, changes = (), ()  # type: tuple[Stored, ...], tuple[Change, ...]
        if error is None:
            results = self._store(call.results)
            after = enumerate(self._store(call.arguments))
            changes = tuple(Change(at, now) for at, now in after if not _same(now, call.before[at]))
        call.end = End(call.seconds, results, changes, error)
        self.journal.end(call.scope, call.end)

    @contextlib.contextmanager
    def running(self, call: Call, failures: tuple[type[Exception], ...]) -> Iterator[Call]:
        """Ends the scope, with its error if it has one. Anything else leaves it in flight."""
        try:
            with progress.on_device():
                yield call
        except failures as error:
            self.end(call, str(error))
            raise
        except BaseException:
            with contextlib.suppress(Exception):
                self.assembler.finish()
            raise
        self.end(call)

    def _store(self, natives: Sequence[Native]) -> tuple[Stored, ...]:
        writer = self.journal.writer
        return tuple(writer.value(transfer.download(self.device, native)) for native in natives)

    def _begin(self, stage: Stage, begin: Begin) -> ScopeKey:
        journal, capture = self.journal, self.journal.capture
        if self._counts["deinit"]:
            raise UsageError("the recording has ended; make calls inside its `with` block")
        scope = journal.begin(self.run, stage, self.context, self._counts[stage], begin)
        self._counts[stage] += 1
        wanted = capture.wants_call(scope.number if stage == "execute" else None)

        def level_of(name: str) -> Level:
            if not capture.filtered:
                return capture.level
            ordinal = journal.next_id(scope.run)
            selected = wanted and capture.wants_kernel(name) and capture.wants_dispatch(ordinal)
            return capture.level_of(selected)

        def emit(traced: Traced) -> None:
            journal.writer.dispatch(scope, traced.record)
            ordinal = journal.next_id(scope.run, take=True)
            if self._on_dispatch is not None:
                self._on_dispatch(ordinal, scope, traced)

        self.assembler.start(level_of, emit)
        return scope


def _aliases(arguments: Sequence[Native]) -> tuple[int, ...]:
    # The bindings' buffers compare by identity but do not hash by it.
    first = tuple(
        next(
            (at for at in range(position) if transfer.same_buffer(arguments[at], native)), position
        )
        for position, native in enumerate(arguments)
    )
    return () if first == tuple(range(len(first))) else first


def _same(first: Stored, second: Stored) -> bool:
    """Compares packed, so that a NaN equals itself."""
    return first == second or packing.pack(first) == packing.pack(second)
