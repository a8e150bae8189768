"""The one comparer: two bundles in, a report out. It executes nothing."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

from iree_replay.bundle.reader import BundleReader, Scope
from iree_replay.bundle.records import TRACED, TensorRef, tensors_in
from iree_replay.drift import calls, consistency, wording
from iree_replay.drift.dispatches import Case, Dispatches
from iree_replay.drift.evidence import kernel_report
from iree_replay.drift.findings import (
    SCHEMA,
    Difference,
    DispatchReport,
    OutputReport,
    Report,
    SideName,
    Skipped,
    Verdict,
)
from iree_replay.drift.health import health_of
from iree_replay.drift.inference import infer
from iree_replay.drift.places import side_of
from iree_replay.drift.tolerance import rounding
from iree_replay.drift.untraced import Chains
from iree_replay.errors import DamagedBundleError
from iree_replay.options import Judging

SIDES: tuple[SideName, SideName] = ("recorded", "replayed")
_OTHER_ARGUMENTS = "different arguments."
_MAX_AMPLIFIERS = 5
_MAX_KERNEL_REPORTS = 32
# Without a source, the depth of a program is unknown. This allows for 64 steps of rounding.
_UNKNOWN_DEPTH = 8


@dataclass(frozen=True)
class Paths:
    """What the user calls the two bundles. A replay that is not kept has no name."""

    recorded: str
    replayed: str | None
    # The options of a replay that its bundle does not tell, such as the paths that it was given.
    options: tuple[str, ...] = ()


class Comparison:
    """Use `examine`, then settle `dispatches.cases` by experiment if possible, then `report`."""

    def __init__(self, first: BundleReader, second: BundleReader, judging: Judging) -> None:
        self.bundles, self.judging = (first, second), judging
        self.outputs = calls.Outputs(first), calls.Outputs(second)
        self.dispatches = Dispatches(first, second, judging.tolerance, judging.fail_fast)
        self.skipped: list[Skipped] = []
        self.notes: list[str] = []
        self._made: set[bytes] = set()
        self._chains = Chains(first)
        # Calls that gave nothing to compare but the arguments, which they left as they were.
        self._mute: set[Scope] = set()
        # For each side, the outputs that tracing changed.
        self.tracing: list[list[OutputReport] | None] = [None, None]

    def examine(self, progress: Callable[[str], None] = lambda text: None) -> None:
        try:
            self.dispatches.examine(progress)
            for case in self.dispatches.cases:
                infer(case, self.dispatches)
            self.tracing = [
                consistency.tracing_changes(o, self.judging.tolerance) for o in self.outputs
            ]
        except DamagedBundleError as error:
            done = len(self.dispatches.entries)
            self.skipped.append(Skipped(f"dispatches from {done} on", str(error), blocking=True))

    def outputs_agree(self) -> bool:
        """A first look, which leaves no trace in the report."""
        skipped, notes = list(self.skipped), list(self.notes)
        outputs, _ = self._compare_calls()
        self.skipped, self.notes = skipped, notes
        return all(each.difference.within_tolerance for each in outputs)

    def report(self, paths: Paths) -> Report:
        outputs, expected = self._compare_calls()
        outputs_agree = all(each.difference.within_tolerance for each in outputs)
        self._settle(outputs_agree)
        entries = [e.report() if isinstance(e, Case) else e for e in self.dispatches.entries]
        culprits = [entry.id for entry in entries if entry.status == "introduced"]
        for bundle, path in zip(self.bundles, (paths.recorded, paths.replayed), strict=True):
            if path is not None and not self.dispatches.unexamined:
                bundle.check_unread()  # Tensors with equal hashes were never read.
        self._list_gaps(entries, outputs)
        tolerance, sides = self.judging.tolerance, list(zip(self.bundles, SIDES, strict=True))
        endings = map(consistency.failure_of, self.bundles, SIDES, reversed(self.bundles))
        failures = list(filter(None, endings))
        flaky, health = [], []
        try:
            for (bundle, side), held in zip(sides, self.outputs, strict=True):
                flaky += consistency.first_flaky(held, side, tolerance)
                health += health_of(bundle, side)
        except DamagedBundleError as error:
            self.skipped.append(Skipped("health and repeated runs", str(error), blocking=True))
        checked = [changes for changes in self.tracing if changes is not None]
        expected_match = all(e.difference.within_tolerance for e in expected) if expected else None
        inside = (
            any(entry.status in ("introduced", "differs") for entry in entries)
            or any(checked)
            or any(not each.within_tolerance for each in flaky)
            or bool(self.dispatches.diverged)
        )
        blocked = any(each.blocking for each in self.skipped)
        verdict: Verdict = "incomplete" if blocked else "match"
        if (
            not outputs_agree
            or expected_match is False
            or (inside and not self.judging.outputs_only)
        ):
            verdict = "drift"
        if any(
            f.side == "replayed" and f.status in ("failed", "crashed", "timeout") for f in failures
        ):
            verdict = "failed"
        own = [entry.own_error for entry in entries if entry.own_error]
        measured = [each.difference for each in outputs] + own
        measured += [entry.difference for entry in entries if entry.difference]
        measured += [each.difference for changes in checked for each in changes]
        report = Report(
            SCHEMA,
            verdict,
            "",
            outputs_agree and not blocked,
            expected_match,
            any(checked) if checked else None,
            culprits,
            _amplifiers(entries) if verdict == "drift" and not culprits else [],
            health,
            self.skipped,
            side_of(self.bundles[0], paths.recorded),
            side_of(self.bundles[1], paths.replayed),
            str(tolerance),
            _passing_atol(measured),
            outputs,
            expected,
            [kernel_report(cases, *self.bundles) for cases in self._guilty_kernels()],
            flaky,
            failures,
            self.notes
            + wording.tracing_notes(self.tracing)
            + wording.path_notes(self.dispatches.diverged),
            [],
            entries,
            self.dispatches.second_only,
        )
        return wording.conclude(report, [*tolerance.flags, *paths.options])

    def _compare_calls(self) -> tuple[list[OutputReport], list[OutputReport]]:
        first, second = self.bundles
        theirs = {scope.identity: scope for scope in second.judged if scope.call is not None}
        outputs: list[OutputReport] = []
        expected: list[OutputReport] = []
        self._made.clear()
        missing: dict[str, list[Scope]] = collections.defaultdict(list)
        for scope in (scope for scope in first.judged if scope.call is not None):
            other = theirs.pop(scope.identity, None)
            try:
                if other is not None and calls.succeeded(other):
                    expected += self._check_expected(scope, other)
                if reason := self._obstacle(scope, other):
                    missing[reason].append(scope)
                elif other is not None:
                    outputs += self._compare_call(scope, other)
            except DamagedBundleError as error:
                missing[str(error)].append(scope)
        missing["only the replayed side has it"] += theirs.values()
        for reason, scopes in missing.items():
            if scopes:
                more = f" and {len(scopes) - 1} more" * (len(scopes) > 1)
                self.skipped.append(Skipped(f"{scopes[0]}{more}", reason, blocking=True))
        return outputs, expected

    def _obstacle(self, scope: Scope, other: Scope | None) -> str | None:
        if other is None:
            problem = self.bundles[0].context(scope.key.context).unreplayable
            return problem or "the replayed side did not get to it"
        if scope.begin.function != other.begin.function:
            return f"one side calls {scope.begin.function}, the other {other.begin.function}"
        for each, side in zip((scope, other), SIDES, strict=True):
            if not calls.succeeded(each):
                return f"it {'failed' if each.finished else 'did not finish'} on the {side} side"
        return None

    def _compare_call(self, scope: Scope, other: Scope) -> list[OutputReport]:
        ours, theirs = calls.changed(scope), calls.changed(other)
        declared = set().union(*(consistency.written(each, scope) for each in self.bundles))
        arguments = ours | theirs | declared
        other_build = not self.dispatches.direct or scope.key.run != other.key.run
        if other_build and scope.end and scope.end.results:
            # Which arguments serve as scratch memory is each build's own choice. With no source,
            # nothing tells scratch from a result.
            scratch = (ours ^ theirs) - declared
            arguments -= scratch
            unsure = not all(p.outline for each in self.bundles for p in each.programs.values())
            reason = "only one build overwrites it, and nothing says that it should"
            self.skipped += [
                Skipped(f"argument {at} after {scope}", reason, unsure) for at in scratch
            ]
        if not arguments and scope.end and not scope.end.results:
            arguments = set(range(len(scope.begin.arguments)))
            self._mute.add(scope)
        self._note_arguments(scope, other)
        views = calls.View(self.outputs[0], scope), calls.View(self.outputs[1], other)
        found = list(calls.compare_call(*views, arguments, self.judging.tolerance, self._allowance))
        self.skipped += [each for each in found if isinstance(each, Skipped)]
        return [each for each in found if isinstance(each, OutputReport)]

    def _note_arguments(self, scope: Scope, other: Scope) -> None:
        """Tells of the first argument that differs and that no earlier call made."""
        pairs = zip(_digests(scope), _digests(other), strict=False)
        outside = any(a != b and a not in self._made for a, b in pairs)
        if outside and not any(note.endswith(_OTHER_ARGUMENTS) for note in self.notes):
            self.notes.append(f"The two sides gave {scope} {_OTHER_ARGUMENTS}")
        self._made.update(r.digest for r in calls.named(scope).values() if isinstance(r, TensorRef))

    def _check_expected(self, scope: Scope, other: Scope) -> list[OutputReport]:
        key = scope.key.context, scope.key.number
        holder = next((bundle for bundle in self.bundles if key in bundle.expectations), None)
        if holder is None:
            return []
        expectation = holder.expectations[key]
        if calls.succeeded(scope):
            ours = calls.check_expected(holder, expectation, calls.View(self.outputs[0], scope))
            if not all(each.difference.within_tolerance for each in ours):
                self.notes.append(f"The recorded side misses the expected outputs of {scope}.")
        return list(calls.check_expected(holder, expectation, calls.View(self.outputs[1], other)))

    def _allowance(self, scope: Scope, name: str) -> float:
        """What the dispatches behind an output explain, or else what the outline says."""
        dispatches = self.dispatches
        traced = self.outputs[0].scope(TRACED, scope)
        ref = calls.named(traced or scope).get(name)
        twin = self.outputs[1].scope(TRACED, scope)
        whole_trace = not dispatches.filtered and not dispatches.unexamined
        if traced and twin and traced.dispatch_count and whole_trace:
            if ref == calls.named(twin).get(name):
                return 0.0
            known = dispatches.errors.get(ref.digest) if isinstance(ref, TensorRef) else None
            error = known or dispatches.worst
            return error.allowance if error else 0.0
        # Arguments that differ bring along the rounding of earlier calls.
        other = self.outputs[1].scope(scope.key.run, scope)
        alone = other is None or _digests(other) == _digests(scope)
        if (chain := self._chains.allowance(traced or scope, name if alone else None)) is not None:
            return chain
        element = ref.element if isinstance(ref, TensorRef) else None
        elements = [element, *(r.element for r in tensors_in(scope.begin.arguments))]
        return _UNKNOWN_DEPTH * max(map(rounding, elements))

    def _settle(self, outputs_agree: bool) -> None:
        for case in self.dispatches.cases:
            for execution, side in zip((case.first, case.second), SIDES, strict=True):
                if execution.record.altered:
                    case.status = "introduced" if case.status == "introduced" else "differs"
                    case.explanation = wording.altered(execution.record.altered[0], side)
                    case.wrong_side = case.wrong_side or side
        faults = [c.first.id for c in self.dispatches.cases if c.status == "introduced"]
        for case in self.dispatches.cases:
            if case.basis != "guessed" or case.status not in ("differs", "inherited"):
                continue
            # Twins by their source line may hold other quantities: one has a neighbour fused in.
            harmless = bool(faults) and case.first.id < faults[0]
            if not (outputs_agree or harmless):
                continue
            if case.status == "inherited" and case.own_error is not None:
                case.status, case.incoming = "close", None
                case.difference = dataclasses.replace(case.own_error, identical=False)
                case.explanation = wording.DIVIDED
            else:
                case.status = "unpaired"
                case.explanation = "Its likeliest twin in the other build holds other values."
                self.dispatches.lacking += 1

    def _list_gaps(self, entries: list[DispatchReport], outputs: list[OutputReport]) -> None:
        self.skipped += wording.dispatch_gaps(self.dispatches, entries)
        for bundle, side in zip(self.bundles, SIDES, strict=True):
            self.skipped += wording.bundle_gaps(bundle, side)
        mute = {(scope.key.context, scope.key.number) for scope in self._mute}
        told = any((each.context, each.call) not in mute for each in outputs)
        if not told and not any(entry.difference for entry in entries):
            reason = "no output and no dispatch is on both sides"
            if outputs:
                reason = "no call returns or changes a value, and globals cannot be read"
            self.skipped.append(Skipped("everything", reason, True))

    def _guilty_kernels(self) -> list[list[Case]]:
        groups: dict[object, list[Case]] = collections.defaultdict(list)
        for case in self.dispatches.cases:
            if case.status == "introduced":
                groups[case.first.record.program, case.first.name].append(case)
        return list(groups.values())[:_MAX_KERNEL_REPORTS]


def _digests(scope: Scope) -> list[bytes]:
    return [ref.digest for ref in tensors_in(scope.begin.arguments)]


def _amplifiers(entries: list[DispatchReport]) -> list[int]:
    growing = [entry for entry in entries if entry.gain and entry.gain > 1]
    growing.sort(key=lambda entry: -(entry.gain or 0))
    return [entry.id for entry in growing[:_MAX_AMPLIFIERS]]


def _passing_atol(differences: list[Difference]) -> float | None:
    """Rounded up to two digits. None where integers differ, or a NaN has moved."""
    if any(not each.identical and "f" not in each.type.rpartition("x")[2] for each in differences):
        return None
    largest = max((each.max_abs_error for each in differences), default=0.0)
    if not 1e-300 < largest < 1e300:
        return 0.0 if largest == 0 else None
    step = 10.0 ** (math.floor(math.log10(largest)) - 1)
    return float(f"{(math.floor(largest / step) + 1) * step:.2g}")
