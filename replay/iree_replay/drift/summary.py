"""Listing what is in one bundle."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from iree_replay.bundle import records
from iree_replay.bundle.reader import BundleReader, Execution, Occurrences, Scope
from iree_replay.bundle.records import Stored, TensorRef
from iree_replay.bundle.statistics import summarize
from iree_replay.drift import calls, consistency
from iree_replay.drift.contents import (
    Contents,
    DispatchDetail,
    DispatchEntry,
    ProgramEntry,
    ScopeEntry,
    Statistics,
    ValueEntry,
    WeightsEntry,
)
from iree_replay.drift.findings import SCHEMA
from iree_replay.drift.health import health_of
from iree_replay.drift.places import side_of, source_line
from iree_replay.errors import DamagedBundleError
from iree_replay.options import Tolerance
from iree_replay.values.tensor import Opaque, Scalar

_LISTED_SCOPES, _LISTED_DISPATCHES = 6, 8


def contents_of(bundle: BundleReader, *, whole: bool = False, checked: bool = False) -> Contents:
    """`whole` lists everything, and reads every tensor. `checked` compares the passes."""
    lister, description = _Lister(bundle, moments=whole), bundle.header.description
    traced = {scope.identity: scope.dispatch_count for scope in bundle.traced}
    prepared = bundle.header.prepared_for is not None
    contents = Contents(
        SCHEMA,
        "prepared" if prepared else bundle.ending.status if bundle.ending else "cut",
        bundle.file.size,
        description.title,
        description.notes,
        list(description.labels),
        side_of(bundle, str(bundle.path)),
        [],
        [
            WeightsEntry(
                p.scope, len(p.entries), sum(e.length for e in p.entries), p.embedded, p.path
            )
            for p in bundle.parameters.values()
        ],
        list(map(str, bundle.passes)),
        len(bundle.live),
        sum(scope.call is not None for scope in bundle.live),
        bundle.dispatch_count,
        [],
        None,
        list(bundle.damage),
        list(_limits(bundle)),
        [],
        [],
    )
    # What can be read of a damaged bundle is still worth showing.
    try:
        contents.programs.extend(map(lister.program, bundle.programs))
        for scope in bundle.judged[: None if whole else _LISTED_SCOPES]:
            contents.scopes.append(lister.scope(scope, traced.get(scope.identity, 0)))
        occurrences = Occurrences()
        executions = (each for scope in bundle.traced for each in bundle.executions(scope))
        for execution in itertools.islice(executions, None if whole else _LISTED_DISPATCHES):
            contents.dispatches.append(lister.dispatch(execution, occurrences.next(execution)))
        contents.health.extend(health_of(bundle, "recorded"))
        contents = dataclasses.replace(contents, failure=consistency.failure_of(bundle, "recorded"))
        return _checked(contents, bundle) if checked or whole else contents
    except DamagedBundleError as error:
        contents.damage.append(str(error))
        return contents


def detail_of(bundle: BundleReader, ordinal: int) -> DispatchDetail:
    execution = bundle.execution(ordinal)
    entry = _Lister(bundle, moments=True).dispatch(execution, occurrence_of(bundle, execution))
    ir = execution.kernel.ir if execution.kernel else None
    return DispatchDetail(entry, source_line(bundle, execution), ir)


def occurrence_of(bundle: BundleReader, execution: Execution) -> int:
    earlier = itertools.takewhile(lambda e: e.id < execution.id, bundle.executions(execution.scope))
    return sum(each.record.site == execution.record.site for each in earlier)


def _checked(contents: Contents, bundle: BundleReader) -> Contents:
    outputs = calls.Outputs(bundle)
    expected = [
        found
        for scope in bundle.judged
        if (expectation := bundle.expectations.get((scope.key.context, scope.key.number)))
        and scope.call is not None
        and calls.succeeded(scope)
        for found in calls.check_expected(bundle, expectation, calls.View(outputs, scope))
    ]
    changes = consistency.tracing_changes(outputs, Tolerance())
    return dataclasses.replace(
        contents,
        expected_match=all(e.difference.within_tolerance for e in expected) if expected else None,
        expected=expected,
        tracing_changed_result=None if changes is None else bool(changes),
        flaky=consistency.first_flaky(outputs, "recorded", Tolerance()),
    )


def _limits(bundle: BundleReader) -> Iterator[str]:
    capture = bundle.header.capture
    for context in bundle.contexts.values():
        if context.unreplayable:
            yield f"context {context.id} cannot be replayed: {context.unreplayable}"
    if bare := [each for each in bundle.programs.values() if each.source is None]:
        yield (
            f"{bare[0].file_name} has no source, so it replays only on the same kind of device, "
            "and no kernel can be run alone; give --source MODEL.mlir and its --compile-flag"
        )
    if bundle.passes and not bundle.traced:
        more = "use --capture full" if capture.level == "io" else "that needs the source"
        if capture.level != "io" and not bare:
            more = "`iree-replay run -o` makes a bundle that has them"
        yield f"it holds calls only; to compare dispatches, {more}"
    elif capture.filtered:
        yield "it holds the tensors of only the dispatches that the filters chose"
    elif capture.level == "stats":
        yield "it holds statistics of dispatches, not their tensors; blame needs --capture full"
    if any(not each.embedded for each in bundle.parameters.values()):
        yield "replaying it needs the weights' file; if that moves, give --parameters"
    yield from (note.text for note in bundle.notes)


class _Lister:
    def __init__(self, bundle: BundleReader, *, moments: bool) -> None:
        self._bundle, self._moments = bundle, moments
        self._tensor = functools.lru_cache(maxsize=4096)(self._describe)

    def program(self, number: int) -> ProgramEntry:
        program, outline = self._bundle.program(number), self._bundle.outline(number)
        counts = (len(outline.kernels), len(outline.sites)) if outline else (None, None)
        return ProgramEntry(program.name, program.file_name, program.source is not None, *counts)

    def scope(self, scope: Scope, dispatches: int) -> ScopeEntry:
        begin, end = scope.begin, scope.end
        return ScopeEntry(
            scope.key.stage,
            scope.key.context,
            scope.call,
            begin.label,
            begin.function,
            dispatches,
            end.seconds if end else None,
            scope.finished,
            end.error if end else None,
            list(map(self.value, begin.arguments)),
            list(map(self.value, end.results if end else ())),
            [change.argument for change in end.changes] if end else [],
        )

    def dispatch(self, execution: Execution, occurrence: int) -> DispatchEntry:
        record, key = execution.record, execution.scope.key
        return DispatchEntry(
            execution.id,
            execution.name,
            execution.location,
            key.stage,
            key.context,
            execution.scope.call,
            record.site,
            occurrence,
            None if record.operands is None else list(map(self.value, record.operands)),
            None if record.results is None else list(map(self.value, record.results)),
            list(record.scalars),
        )

    def value(self, stored: Stored) -> ValueEntry:
        match stored:
            case TensorRef():
                return self._tensor(stored)
            case Scalar():
                return ValueEntry(stored.type, value=str(stored.value))
            case Opaque():
                return ValueEntry(stored.description, kept=False)
            case None:
                return ValueEntry("null")
            case _:
                return ValueEntry("list", items=list(map(self.value, stored)))

    def _describe(self, ref: TensorRef) -> ValueEntry:
        found = ref.statistics
        here = ref.kept and self._bundle.blobs.referenced_length(ref.digest) is None
        if self._moments and found.mean is None and here:
            found = summarize(self._bundle.tensor(ref), detailed=True)
        return ValueEntry(ref.type, brief(found), ref.kept)


def brief(found: records.Statistics) -> Statistics:
    return Statistics(
        found.minimum, found.maximum, found.mean, found.rms, found.nans, found.infinities
    )
