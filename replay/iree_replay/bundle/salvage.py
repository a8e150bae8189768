"""Deciding what of a damaged bundle can still be trusted."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from iree_replay.bundle import frames, links
from iree_replay.bundle import records as r
from iree_replay.bundle.frames import Kind, ScopeKey
from iree_replay.bundle.reader import BundleReader, Scope
from iree_replay.errors import DamagedBundleError

_MAX_LOSSES = 50


class Salvage:
    """A pass keeps its dispatches up to the first that may be lost, so that no id shifts."""

    def __init__(self, reader: BundleReader, holes: list[range]) -> None:
        self._reader = reader
        self._rows = np.frombuffer(reader.index.rows, frames.ROW)
        self._hole = holes[0].start if holes else None
        self._lost = [f"whatever stood at bytes {hole.start} to {hole.stop}" for hole in holes]
        self._lost += [f"a metadata record ({damage})" for damage in reader.damage]
        if reader.ending is None:
            self._lost.append("the end of the file, with any later calls and dispatches")
        self._length = functools.cache(self._checked_length)
        self._blanked: set[r.Digest] = set()
        self._copied: collections.Counter[r.Pass] = collections.Counter()
        # For each pass, the ordinal of the first scope whose dispatches' ids are in doubt.
        self._horizon: dict[r.Pass, int] = {}
        self._unusable: set[tuple[str, int]] = set()
        for program in list(reader.programs.values()):
            reader.programs[program.id] = self._program(program)
        weights = [self._parameters(parameters) for parameters in reader.parameters.values()]
        self._live: set[tuple[int, r.Stage, int]] = set()
        self._broken: set[tuple[r.Pass, int]] = set()
        self.scopes = list(self._scopes())
        self.metadata: list[r.Metadata] = [*reader.programs.values(), *weights]
        self.metadata += [*reader.contexts.values(), *self._expectations()]

    def sound(self, digest: r.Digest) -> bool:
        return self._length(digest) is not None

    def end(self, scope: Scope) -> r.End | None:
        end = scope.end
        if end is None or self._intact(end):
            return end
        self._lost.append(f"the bytes of a result of {_name(scope.key)}")
        changes = tuple(r.Change(c.argument, self._value(c.value)) for c in end.changes)
        results = tuple(map(self._value, end.results))
        return dataclasses.replace(end, results=results, changes=changes)

    def dispatches(self, scope: Scope) -> Iterator[r.Dispatch]:
        key = scope.key
        if key.ordinal >= self._horizon.get(key.run, key.ordinal + 1):
            return
        hole, offsets = self._hole, self._rows["offset"]
        batches = [batch for batch in scope.batches if hole is None or offsets[batch.row] < hole]
        try:
            for execution in self._reader.executions(dataclasses.replace(scope, batches=batches)):
                record = execution.record
                operands, results = self._tensors(record.operands), self._tensors(record.results)
                self._copied[key.run] += 1
                yield dataclasses.replace(record, operands=operands, results=results)
        except DamagedBundleError:
            self._doubt(key.run, key.ordinal)

    def losses(self) -> tuple[str, ...]:
        lost = []
        for run, scopes in self._reader.passes.items():
            if self._copied[run] < sum(scope.dispatch_count for scope in scopes):
                where = "" if run == r.TRACED else f" ({run})"
                lost.append(f"the dispatches from {self._copied[run]} on{where}")
        if count := len(self._blanked):
            lost.append(f"the bytes of {count} tensor{'s' * (count > 1)}; the statistics remain")
        lost = list(dict.fromkeys(self._lost + lost))
        if len(lost) > _MAX_LOSSES:
            lost[_MAX_LOSSES:] = [f"{len(lost) - _MAX_LOSSES} more things"]
        return tuple(lost)

    def _scopes(self) -> Iterator[tuple[Scope, bool]]:
        """The scopes that can still be replayed, each with whether its end is sound."""
        reader, blind = self._reader, self._hole is not None
        misshapen = links.misshapen_scopes(reader.index)
        found = {s.key.ordinal: s for scopes in reader.passes.values() for s in scopes}
        keys = sorted(({ordinal: s.key for ordinal, s in found.items()} | misshapen).values())
        closed = self._closed_before_hole()
        counts: collections.Counter[tuple[r.Pass, int, r.Stage]] = collections.Counter()
        dropped: set[tuple[r.Pass, int]] = set()
        for position, key in enumerate(keys):
            line, scope = (key.run, key.context), found.get(key.ordinal)
            live = key.run == keys[0].run
            # A hole can swallow whole scopes. They show only in the numbering of the others.
            if blind and key.ordinal != position:
                self._doubt(key.run, key.ordinal)
            skipped = blind and key.number != counts[*line, key.stage]
            uninitialised = blind and key.stage != "init" and not counts[*line, "init"]
            counts[*line, key.stage] += 1
            if (
                scope is None
                or key.ordinal in misshapen
                or line in self._broken
                or skipped
                or uninitialised
                or not (live or self._repeats_a_survivor(scope, keys[0].run))
                or not self._begins(scope)
            ):
                if line not in dropped:
                    self._lost.append(f"{_name(key)}, and what followed it in that context")
                dropped.add(line)
                self._broken.add(line)
                if blind or scope is None or scope.batches or key.ordinal in misshapen:
                    self._doubt(key.run, key.ordinal)
                continue
            if live:
                self._live.add(scope.identity)
            finished = self._ends(scope)
            if not finished and (scope.finished or blind):
                self._lost.append(f"the results of {_name(key)}")
                self._broken.add(line)
            if (blind or reader.ending is None) and key.ordinal not in closed:
                self._doubt(key.run, key.ordinal + 1)
            yield scope, finished

    def _closed_before_hole(self) -> set[int]:
        ends = self._rows[self._rows["kind"] == Kind.END]
        ends = ends if self._hole is None else ends[ends["offset"] < self._hole]
        return {key.ordinal for key in map(ScopeKey.unpack, ends["key"].tolist()) if key}

    def _doubt(self, run: r.Pass, ordinal: int) -> None:
        self._horizon[run] = min(ordinal, self._horizon.get(run, ordinal))

    def _repeats_a_survivor(self, scope: Scope, live: r.Pass) -> bool:
        whole = self._hole is None and (live, scope.key.context) not in self._broken
        return whole or scope.identity in self._live

    def _begins(self, scope: Scope) -> bool:
        try:
            begin = scope.begin
            links.check_owners(self._reader, scope.key, begin)
        except DamagedBundleError:
            return False
        needs = {("program", n) for n in begin.programs}
        needs |= {("parameters", n) for n in begin.parameters}
        context = self._reader.context(scope.key.context)
        if needs & self._unusable and context.unreplayable is None:
            why = "its program or weights were lost when the bundle was damaged"
            self._reader.contexts[context.id] = dataclasses.replace(context, unreplayable=why)
        return self._intact(begin)

    def _ends(self, scope: Scope) -> bool:
        try:
            return scope.end is not None
        except DamagedBundleError:
            return False

    def _program(self, program: r.Program) -> r.Program:
        def sound(digest: r.Digest | None, what: str) -> r.Digest | None:
            if digest is None or self.sound(digest):
                return digest
            self._lost.append(f"the {what} of program {program.id}")
            return None

        source, flow = sound(program.source, "source"), sound(program.flow, "flow IR")
        binaries = tuple(b for b in program.binaries if sound(b.digest, f"{b.variant} binary"))
        outline = sound(program.outline, "outline")
        try:
            if outline is not None:
                self._reader.outline(program.id)
        except DamagedBundleError:
            self._lost.append(f"the outline of program {program.id}")
            outline = None
        if not (source or flow or binaries) and (
            program.source or program.flow or program.binaries
        ):
            self._unusable.add(("program", program.id))
        return dataclasses.replace(
            program, source=source, flow=flow, outline=outline, binaries=binaries
        )

    def _parameters(self, parameters: r.Parameters) -> r.Parameters:
        entries = []
        for entry in parameters.entries:
            held = entry.digest is None or not parameters.embedded
            if held or self._length(entry.digest) == entry.length:
                entries.append(entry)
            else:
                self._lost.append(f"the weight {entry.key[:80]!r}")
                self._unusable.add(("parameters", parameters.id))
        return dataclasses.replace(parameters, entries=tuple(entries))

    def _expectations(self) -> Iterator[r.Expectation]:
        broken = {context for _, context in self._broken}
        for (context, call), expectation in self._reader.expectations.items():
            if not self._intact(expectation):
                self._lost.append(f"the expected output of call {call} of context {context}")
            elif context not in broken or (context, "execute", call) in self._live:
                yield expectation

    def _checked_length(self, digest: r.Digest) -> int | None:
        try:
            return self._reader.blobs.check(digest)
        except DamagedBundleError:
            return None

    def _holds(self, ref: r.TensorRef) -> bool:
        length = self._length(ref.digest)
        length = self._reader.blobs.referenced_length(ref.digest) if length is None else length
        return length == ref.element.byte_length(ref.size)

    def _intact(self, record: r.Expectation | r.Begin | r.End) -> bool:
        return all(map(self._holds, links.kept_by(record)))

    def _tensor(self, ref: r.TensorRef) -> r.TensorRef:
        if not ref.kept or self._holds(ref):
            return ref
        self._blanked.add(ref.digest)
        return dataclasses.replace(ref, kept=False)

    def _tensors(self, refs: tuple[r.TensorRef, ...] | None) -> tuple[r.TensorRef, ...] | None:
        return None if refs is None else tuple(map(self._tensor, refs))

    def _value(self, value: r.Stored) -> r.Stored:
        if isinstance(value, tuple):
            return tuple(map(self._value, value))
        return self._tensor(value) if isinstance(value, r.TensorRef) else value


def _name(key: ScopeKey) -> str:
    what = f"call {key.number}" if key.stage == "execute" else key.stage
    return f"{what} of context {key.context} ({key.run})"
