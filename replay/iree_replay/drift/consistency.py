"""Whether one bundle agrees with itself: pass with pass, and run with run. And how it ended."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from iree_replay.bundle.reader import BundleReader, Scope
from iree_replay.bundle.records import TRACED, UNTRACED, Pass, TensorRef
from iree_replay.drift import calls, pairing
from iree_replay.drift.findings import Failure, FlakyReport, OutputReport, SideName
from iree_replay.drift.metrics import measure_stored
from iree_replay.drift.tolerance import own_allowance, passed_on, rule_for
from iree_replay.options import Tolerance


def tracing_changes(outputs: calls.Outputs, tolerance: Tolerance) -> list[OutputReport] | None:
    """The outputs on which the two passes disagree. None if no call ran in both."""
    found = list(_between(outputs, TRACED, UNTRACED, tolerance))
    changes = [each for each in found if not each.difference.within_tolerance]
    # With no source, both passes ran the same binary, and their agreement shows nothing.
    twins = any(program.source for program in outputs.bundle.programs.values())
    return changes if changes or (found and twins) else None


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


def failure_of(
    bundle: BundleReader, side: SideName, other: BundleReader | None = None
) -> Failure | None:
    """The first call that failed, or else how the recording came to stop early.

    An `other` run of the same calls, which got further, tells which dispatch was in flight.
    """
    ending = bundle.ending
    if ending is not None and ending.status == "complete":
        return None
    scopes = [s for run, each in bundle.passes.items() if run.variant != "poisoned" for s in each]
    # Where both passes stopped, as under `capture`, the traced one can name the dispatch.
    scopes.sort(key=lambda scope: scope.key.run != TRACED)
    status = ending.status if ending else "cut"
    message = ending.message if ending else "the recording has no end: it was killed, or cut off"
    scope = next((s for s in scopes if not s.finished), None)
    if scope is None or status == "failed":
        scope = next((s for s in scopes if s.end and s.end.error is not None), scope)
    if scope is None:
        return Failure(side, status, message)
    if scope.end is not None:
        status, message = "failed", scope.end.error or message
    place = f"{scope}{f' ({scope.begin.function})' * (scope.call is not None)}"
    where = f"{place}, {scope.key.run} build"
    if scope.key.run != TRACED:
        return Failure(side, status, message, where)
    twin = next((s for s in bundle.passes.get(UNTRACED, []) if s.identity == scope.identity), None)
    if twin is not None and calls.succeeded(twin):
        message = f"{message.rstrip('.')}. The untraced build works; `--capture io` runs it alone"
    elif twin is not None and twin.end and twin.end.error:
        where = f"{place}, both builds"
    following = scope.first_id + scope.dispatch_count
    last = bundle.execution(following - 1) if following else None
    grouped = bundle.header.capture.grouped
    maybe_lost = grouped or not (scope.finished or bundle.header.unbuffered)
    name = None
    # A hang gives the writer time to catch up. After a crash, any later dispatch may be the one.
    if not maybe_lost or (status == "timeout" and not grouped):
        name = _next_there(bundle, scope, other) or _next_by_outline(bundle, scope)
    return Failure(
        side,
        status,
        message,
        where,
        last.id if last else None,
        last.name if last else None,
        following if name else None,
        name,
        maybe_lost,
    )


def _next_there(bundle: BundleReader, scope: Scope, other: BundleReader | None) -> str | None:
    """What another run did next, if it took the same path up to there."""
    twin = next((s for s in other.traced if s.identity == scope.identity), None) if other else None
    if other is None or twin is None or twin.dispatch_count <= scope.dispatch_count:
        return None
    pairs = zip(bundle.executions(scope), other.executions(twin), strict=False)
    if pairing.same_structure(bundle, other) and all(a.name == b.name for a, b in pairs):
        return other.execution(twin.first_id + scope.dispatch_count).name
    return None


def _next_by_outline(bundle: BundleReader, scope: Scope) -> str | None:
    """None at the edge of a loop or a branch, where only the data says what comes next."""
    if scope.dispatch_count:
        last = bundle.execution(scope.first_id + scope.dispatch_count - 1)
        outline = None if last.record.program is None else bundle.outline(last.record.program)
        later = outline.sites[last.record.position + 1 :] if outline else ()
        if outline and later and last.site and later[0].block == last.site.block:
            return outline.kernels[later[0].kernel].name
        return None
    # PyTorch's `main` only waits for `main$async`. An initializer has no name.
    own = scope.begin.function, f"{scope.begin.function}$async"
    for program in bundle.programs.values():
        started = program.id in scope.begin.programs or program.name == scope.begin.module
        if started and (outline := bundle.outline(program.id)):
            sites = [site for site in outline.sites if site.function in own]
            if sites and sites[0].block == sites[-1].block:
                return outline.kernels[sites[0].kernel].name
    return None


def _between(
    outputs: calls.Outputs, first: Pass, second: Pass, tolerance: Tolerance
) -> Iterator[OutputReport]:
    bundle = outputs.bundle

    @functools.lru_cache(maxsize=1)
    def loosest(scope: Scope) -> dict[bytes, float]:
        """The same kernels ran on the same device, so errors do not add up along the way."""
        found: dict[bytes, float] = {}
        for each in bundle.executions(scope):
            given = (found.get(ref.digest, 0.0) for ref in each.record.operands or ())
            own = max(own_allowance(each), *given, 0.0)
            found.update(
                (ref.digest, passed_on(own, ref, 0.0)) for ref in each.record.results or ()
            )
        return found

    def allowance(scope: Scope, name: str) -> float:
        ref = calls.named(scope).get(name)
        return loosest(scope).get(ref.digest, 0.0) if isinstance(ref, TensorRef) else 0.0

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
