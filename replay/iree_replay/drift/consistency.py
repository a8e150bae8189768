"""Whether one bundle agrees with itself: pass with pass, and run with run. And how it ended."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from iree_replay.bundle.reader import BundleReader, Scope
from iree_replay.bundle.records import TRACED, UNTRACED, Pass
from iree_replay.drift import calls
from iree_replay.drift.findings import Failure, FlakyReport, OutputReport, SideName
from iree_replay.drift.metrics import measure_stored
from iree_replay.drift.tolerance import own_allowance, rule_for
from iree_replay.options import Tolerance


def tracing_changes(outputs: calls.Outputs, tolerance: Tolerance) -> list[OutputReport] | None:
    """The outputs on which the two passes disagree. None if no call ran in both."""
    found = list(_between(outputs, TRACED, UNTRACED, tolerance))
    return [each for each in found if not each.difference.within_tolerance] if found else None


def first_flaky(outputs: calls.Outputs, side: SideName, tolerance: Tolerance) -> list[FlakyReport]:
    """The first thing that differs between runs and, if that is rounding, the first that is not."""
    found = [
        each
        for run in outputs.bundle.passes
        if run.repeat
        for each in _flaky_in(outputs, side, run, tolerance)
    ]
    found.sort(key=lambda each: (each.id is None, each.id or 0, each.call or 0))
    beyond = [each for each in found if not each.within_tolerance]
    return list(dict.fromkeys(found[:1] + beyond[:1]))


def failure_of(bundle: BundleReader, side: SideName) -> Failure | None:
    """The first call that failed, or else how the recording came to stop early."""
    ending = bundle.ending
    if ending is not None and ending.status == "complete":
        return None
    scopes = [s for run, each in bundle.passes.items() if run.variant != "poisoned" for s in each]
    status = ending.status if ending else "cut"
    message = ending.message if ending else "the recording has no end: it was killed, or cut off"
    scope = next((s for s in scopes if not s.finished), None)
    if scope is None or status == "failed":
        scope = next((s for s in scopes if s.end and s.end.error is not None), scope)
    if scope is None:
        return Failure(side, status, message)
    if scope.end is not None:
        status, message = "failed", scope.end.error or message
    where = (
        f"{scope}{f' ({scope.begin.function})' * (scope.call is not None)}, {scope.key.run} build"
    )
    if scope.key.run != TRACED:
        return Failure(side, status, message, where)
    following = scope.first_id + scope.dispatch_count
    last = bundle.execution(following - 1) if following else None
    return Failure(
        side,
        status,
        message,
        where,
        last.id if last else None,
        last.name if last else None,
        following if (name := _next_kernel(bundle, scope)) else None,
        name,
        # A hang gives the writer time to catch up.
        maybe_lost=not (scope.finished or bundle.header.unbuffered or status == "timeout"),
    )


def _next_kernel(bundle: BundleReader, scope: Scope) -> str | None:
    """By the outline, where the program goes on in a straight line."""
    if scope.dispatch_count:
        last = bundle.execution(scope.first_id + scope.dispatch_count - 1)
        outline = None if last.record.program is None else bundle.outline(last.record.program)
        later = outline.sites[last.record.position + 1 :] if outline else ()
        return outline.kernels[later[0].kernel].name if outline and later else None
    prefix = scope.begin.function.removesuffix("$async") if scope.call is not None else "_init"
    for outline in filter(None, map(bundle.outline, bundle.programs)):
        names = (outline.kernels[site.kernel].name for site in outline.sites)
        if name := next((name for name in names if name.startswith(prefix)), None):
            return name
    return None


def _between(
    outputs: calls.Outputs, first: Pass, second: Pass, tolerance: Tolerance
) -> Iterator[OutputReport]:
    bundle = outputs.bundle

    def allowance(scope: Scope, name: str) -> float:
        # The same kernels ran on the same device, so only the last rounding may differ.
        last = scope.first_id + scope.dispatch_count - 1
        traced = scope.key.run == TRACED and scope.dispatch_count
        return own_allowance(bundle.execution(last)) if traced else 0.0

    for scope in bundle.passes.get(first, []):
        other = outputs.scope(second, scope)
        if scope.call is None or other is None or not calls.succeeded(scope):
            continue
        # An untraced build may use an argument as scratch memory where the traced one does not.
        changed = calls.changed(scope), calls.changed(other)
        arguments = changed[0] & changed[1] | (changed[0] | changed[1]) & written(bundle, scope)
        same = all(
            value == calls.named(other).get(name) for name, value in calls.named(scope).items()
        )
        views = calls.View(outputs, scope), calls.View(outputs, other)
        found = calls.compare_call(
            *views, arguments, tolerance, (lambda *_: 0.0) if same else allowance
        )
        yield from (each for each in found if isinstance(each, OutputReport))


def written(bundle: BundleReader, scope: Scope) -> set[int]:
    """The arguments that the called function declares it writes."""
    outlines = (
        bundle.outline(p.id) for p in bundle.programs.values() if p.name == scope.begin.module
    )
    functions = (each for outline in outlines if outline for each in outline.functions)
    return {
        at
        for each in functions
        if each.signature.name == scope.begin.function
        for at in each.writes
    }


def _flaky_in(
    outputs: calls.Outputs, side: SideName, run: Pass, tolerance: Tolerance
) -> Iterator[FlakyReport]:
    bundle, first = outputs.bundle, Pass(run.variant)
    executions = (
        (each for scope in bundle.passes.get(which, []) for each in bundle.executions(scope))
        for which in (first, run)
    )
    for a, b in itertools.zip_longest(*executions):
        if a is None or b is None:
            break
        differences = [
            measure_stored(
                (bundle, x), (bundle, y), rule_for(tolerance, x.element, own_allowance(a))
            )
            for x, y in zip(a.record.results or (), b.record.results or (), strict=False)
        ]
        if a.record.site != b.record.site or not all(each.identical for each in differences):
            within = a.record.site == b.record.site and all(d.within_tolerance for d in differences)
            yield FlakyReport(side, a.id, a.name, a.scope.call, a.location, run.repeat + 1, within)
            if not within:
                return
    for each in _between(outputs, first, run, tolerance):
        if not each.difference.identical:
            within = each.difference.within_tolerance
            yield FlakyReport(side, None, each.name, each.call, None, run.repeat + 1, within)
