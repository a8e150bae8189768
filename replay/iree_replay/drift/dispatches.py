"""Comparing two runs dispatch by dispatch, and following each difference to where it came in."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from iree_replay.bundle.reader import BundleReader, Execution, Occurrences, Scope
from iree_replay.bundle.records import Digest, TensorRef, tensors_in
from iree_replay.drift import calls, pairing
from iree_replay.drift.findings import Difference, DispatchReport, RefereeReport, Status, WrongSide
from iree_replay.drift.metrics import incomparable, measure_stored, severity
from iree_replay.drift.tolerance import combined, own_allowance, passed_on, rule_for
from iree_replay.options import Tolerance
from iree_replay.values.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Error:
    """How a tensor differs between the runs, and how much of that rounding explains."""

    allowance: float = 0.0
    scaled: float = 0.0
    absolute: float = 0.0
    relative_l2: float = 0.0
    # Whether it is past the tolerance of the dispatch that made it, and past `allowance`.
    notable: bool = False
    beyond: bool = False

    def __or__(self, other: Error) -> Error:
        return Error(*(max(getattr(self, name), getattr(other, name)) for name in self.__slots__))


@dataclass(eq=False)
class Case:
    """A pair whose difference needs explaining. Blame fills in the second half."""

    first: Execution
    second: Execution
    occurrence: int
    basis: str
    difference: Difference
    # What the dispatch itself may add, and the worst error among its operands.
    own: float
    incoming: Error | None
    # Whether the results differ by more than `own`.
    notable: bool
    # A differing operand that no difference before it accounts for.
    stray: int | None = None

    status: Status = "differs"
    own_error: Difference | None = None
    wrong_side: WrongSide | None = None
    reproduces_alone: bool | None = None
    explanation: str | None = None
    stands_for: int | None = None
    referee: RefereeReport = field(default_factory=RefereeReport)
    # One result as recorded, as replayed, and by the referee. At least two are there.
    evidence: tuple[Tensor | None, Tensor | None, Tensor | None] | None = None

    def acquit(self) -> None:
        """The dispatch adds no error of its own."""
        self.explanation = None
        within = self.difference.within_tolerance
        self.status = (
            "identical" if self.difference.identical else "close" if within else "inherited"
        )

    def report(self) -> DispatchReport:
        return describe(
            self.first,
            self.occurrence,
            self.status,
            None if self.second is self.first else self.second,
            self.difference,
            self.incoming,
            self,
        )


def describe(
    execution: Execution,
    occurrence: int,
    status: Status,
    other: Execution | None = None,
    difference: Difference | None = None,
    incoming: Error | None = None,
    case: Case | None = None,
) -> DispatchReport:
    largest = difference.max_abs_error if difference else math.inf
    if case and case.status == "introduced" and case.own_error and not largest:
        largest = case.own_error.max_abs_error  # Tracing hid it.
    gain = None
    if difference and incoming and incoming.relative_l2 and math.isfinite(difference.relative_l2):
        gain = difference.relative_l2 / incoming.relative_l2
    return DispatchReport(
        execution.id,
        execution.name,
        execution.location,
        execution.scope.key.stage,
        execution.scope.key.context,
        execution.scope.call,
        execution.record.site,
        occurrence,
        status,
        largest if math.isfinite(largest) else None,
        case.wrong_side if case else None,
        case.reproduces_alone if case else None,
        other.id if other else None,
        difference,
        # On equal inputs, all of the difference is the dispatch's own.
        (case.own_error if case else None) or (difference if incoming is None else None),
        gain,
        case.explanation if case else None,
        case.stands_for if case else None,
    )


class Dispatches:
    """Goes through both traced passes once. `entries` has one item for each recorded dispatch."""

    def __init__(
        self, first: BundleReader, second: BundleReader, tolerance: Tolerance, fail_fast: bool
    ) -> None:
        self.first, self.second, self.tolerance = first, second, tolerance
        self.direct = pairing.same_structure(first, second)
        self.entries: list[DispatchReport | Case] = []
        self.second_only: list[DispatchReport] = []
        self.filtered = self.lacking = self.unexamined = 0
        # Scopes in which one run, of the same program, ran dispatches that the other did not.
        self.diverged: list[Scope] = []
        # By the hash of the first run's tensor. Tensors that are equal in both have no entry.
        self.errors: dict[Digest, Error] = {}
        self.worst: Error | None = None
        # What the first run's initializers made.
        self.computed: set[Digest] = set()
        # For each side, the unpaired dispatch that made a tensor.
        self.unpaired_makers: tuple[dict[Digest, Execution], dict[Digest, Execution]] = ({}, {})
        self._fail_fast, self._stopped = fail_fast, False

    @property
    def cases(self) -> list[Case]:
        return [entry for entry in self.entries if isinstance(entry, Case)]

    def entries_by_id(self, *, replayed: bool) -> dict[int, DispatchReport | Case]:
        if not replayed:
            return dict(enumerate(self.entries))
        ids = ((e.second.id if isinstance(e, Case) else e.replayed_id, e) for e in self.entries)
        return {at: entry for at, entry in ids if at is not None}

    def reopen(self, entry: DispatchReport | Case) -> Case:
        """Makes a case of a pair that agreed."""
        if isinstance(entry, Case):
            return entry
        assert entry.replayed_id is not None and entry.difference is not None
        a, b = self.first.execution(entry.id), self.second.execution(entry.replayed_id)
        case = Case(
            a, b, entry.occurrence, "direct", entry.difference, own_allowance(a), None, False
        )
        self.entries[entry.id] = case
        return case

    def reopen_unpaired(self, execution: Execution, difference: Difference) -> Case:
        """Makes a case of a dispatch that has no twin, and so stands on both sides of it."""
        occurrence, own = self.entries[execution.id].occurrence, own_allowance(execution)
        case = Case(execution, execution, occurrence, "direct", difference, own, None, True)
        self.entries[execution.id] = case
        self.lacking = max(0, self.lacking - 1)
        return case

    def excuse(self, case: Case, allowance: float) -> None:
        """The kernel magnifies rounding up to `allowance`, which an output of its may then show."""
        case.acquit()
        case.explanation = "On these inputs its terms cancel, which magnifies rounding."
        for ref in case.first.record.results or ():
            if error := self.errors.get(ref.digest):
                self.errors[ref.digest] = error | Error(combined(allowance, error.allowance))

    def examine(self, progress: Callable[[str], None]) -> None:
        others = {scope.identity: scope for scope in self.second.traced}
        occurrences = Occurrences(), Occurrences()
        for scope in self.first.traced:
            other = others.get(scope.identity)
            if other is not None:
                self._note_arguments(scope, other)
            for found in self._pairs(scope, other):
                if found.first is None:
                    assert found.second is not None
                    occurrence = occurrences[1].next(found.second)
                    self.second_only.append(describe(found.second, occurrence, "unpaired"))
                    self._note_unpaired(1, found.second, scope, other)
                    continue
                if found.first.id % 64 == 0:
                    progress(f"Comparing dispatch {found.first.id} of {self.first.dispatch_count}")
                self.entries.append(self._entry(found, occurrences[0].next(found.first), other))

    def _pairs(self, scope: Scope, other: Scope | None) -> Iterator[pairing.Pair]:
        if other is None or self._stopped:
            return (pairing.Pair(execution, None) for execution in self.first.executions(scope))
        return pairing.pair((self.first, scope), (self.second, other), self.direct)

    def _entry(
        self, found: pairing.Pair, occurrence: int, other: Scope | None
    ) -> DispatchReport | Case:
        a, b = found.first, found.second
        assert a is not None
        if a.scope.call is None:
            self.computed.update(ref.digest for ref in a.record.results or ())
        if self._stopped:
            self.unexamined += 1
        elif a.record.results is None or (b is not None and b.record.results is None):
            self.filtered += 1
        elif b is None:
            self.lacking += 1
            self._note_unpaired(0, a, a.scope, other)
        else:
            return self._compare(a, b, occurrence, found.basis)
        return describe(a, occurrence, "unpaired")

    def _compare(
        self, a: Execution, b: Execution, occurrence: int, basis: str
    ) -> DispatchReport | Case:
        incoming, stray = self._incoming(a, b, basis == "direct")
        own = max(own_allowance(a), own_allowance(b))
        ours, theirs = a.record.results or (), b.record.results or ()
        differences, notable = [], False
        for ref, other in zip(ours, theirs, strict=False):
            allowance = passed_on(own, ref, incoming.allowance if incoming else 0.0)
            differences.append(difference := self._measure(ref, other, allowance))
            past = not difference.within_tolerance or (
                self.tolerance.adaptive and difference.scaled_error > passed_on(own, ref, 0.0)
            )
            notable |= past
            self._note(ref, difference, allowance, past)
        if len(ours) != len(theirs):
            differences.append(incomparable("", "the two have different numbers of results"))
        worst = max(differences, key=severity, default=Difference(""))
        altered = a.record.altered or b.record.altered
        if notable or altered or not worst.within_tolerance or (incoming and incoming.beyond):
            self._stopped = self._fail_fast and not worst.within_tolerance and basis != "guessed"
            return Case(a, b, occurrence, basis, worst, own, incoming, notable, stray)
        return describe(
            a, occurrence, "identical" if worst.identical else "close", b, worst, incoming
        )

    def _incoming(
        self, a: Execution, b: Execution, direct: bool
    ) -> tuple[Error | None, int | None]:
        """The worst error among the operands: None if they are the same in both runs."""
        ours, theirs = a.record.operands, b.record.operands
        if ours is None or theirs is None:
            return self.worst, None
        errors, stray = [], None
        if not direct or len(ours) != len(theirs):
            shared = {ref.digest for ref in theirs}
            known = [self.errors.get(r.digest, self.worst) for r in ours if r.digest not in shared]
            errors = [error or Error() for error in known]
            errors += [Error()] * (len(ours) != len(theirs))
        else:
            for position, (ref, other) in enumerate(zip(ours, theirs, strict=True)):
                if ref.digest != other.digest and ref.digest not in self.errors:
                    # No dispatch wrote it as it is: it is a slice, a copy, a fill or a constant.
                    before = self.worst or Error()
                    allowance = before.allowance
                    difference = self._measure(ref, other, allowance)
                    if not difference.within_tolerance and not before.notable and not self.filtered:
                        stray = position if stray is None else stray
                    self._note(ref, difference, allowance, not difference.within_tolerance)
                if ref.digest != other.digest and ref.digest in self.errors:
                    errors.append(self.errors[ref.digest])
            if a.record.scalars != b.record.scalars:
                errors.append(self.worst or Error())
        if not errors:
            return None, None
        total = errors[0]
        for error in errors[1:]:
            total |= error
        return total, stray

    def _note_arguments(self, scope: Scope, other: Scope) -> None:
        ours, theirs = tensors_in(scope.begin.arguments), tensors_in(other.begin.arguments)
        for ref, twin in zip(ours, theirs, strict=False):
            if ref.digest != twin.digest and ref.digest not in self.errors:
                allowance = self.worst.allowance if self.worst else 0.0
                difference = self._measure(ref, twin, allowance)
                self._note(ref, difference, allowance, not difference.within_tolerance)

    def _note_unpaired(
        self, side: int, execution: Execution, scope: Scope, other: Scope | None
    ) -> None:
        record = execution.record
        if self.direct:
            # Dispatches that a bundle has lost, or that a failure cut off, took no other path.
            lacking = self.first if side else self.second
            whole = not lacking.damage and not any(note.incomplete for note in lacking.notes)
            ended = other is not None and calls.succeeded(scope) and calls.succeeded(other)
            if whole and ended and scope not in self.diverged[-1:]:
                self.diverged.append(scope)
            return
        self.unpaired_makers[side].update((ref.digest, execution) for ref in record.results or ())
        if side == 0:
            # Its error is unknown, but what it may add, and what it was given, go on.
            given = Error()
            for ref in record.operands or ():
                given |= self.errors.get(ref.digest, Error())
            for ref in record.results or ():
                passed = given | Error(passed_on(own_allowance(execution), ref, given.allowance))
                self.errors[ref.digest] = passed
                self.worst = passed | (self.worst or Error())

    def _measure(self, ref: TensorRef, other: TensorRef, allowance: float) -> Difference:
        rule = rule_for(self.tolerance, ref.element, allowance)
        return measure_stored((self.first, ref), (self.second, other), rule)

    def _note(
        self, ref: TensorRef, difference: Difference, allowance: float, notable: bool
    ) -> None:
        if not difference.identical:
            error = self.errors[ref.digest] = Error(
                allowance,
                difference.scaled_error,
                difference.max_abs_error,
                difference.relative_l2,
                notable,
                not difference.within_tolerance,
            )
            self.worst = error | (self.worst or Error())
