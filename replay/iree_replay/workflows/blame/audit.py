"""Blame between builds whose kernels differ: each side answers to its own referee.

A kernel is named for missing what its own IR gives on its own inputs, never for differing from
its twin. So a wrong pairing cannot make a culprit.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from iree_replay.bundle.reader import Execution
from iree_replay.bundle.records import Digest, TensorRef, tensors_in
from iree_replay.drift import inference, ruling
from iree_replay.drift.dispatches import Case
from iree_replay.drift.findings import Difference, RefereeReport, Skipped
from iree_replay.drift.metrics import severity
from iree_replay.drift.plural import count
from iree_replay.drift.tolerance import CAP, own_allowance
from iree_replay.options import Tolerance
from iree_replay.values.tensor import Tensor
from iree_replay.workflows import progress
from iree_replay.workflows.blame.alone import (
    Inputs,
    NotAloneError,
    can_run_alone,
    inputs_of,
    results_of,
)
from iree_replay.workflows.blame.parties import Parties, Party


@dataclass(frozen=True)
class _Audit:
    party: Party
    execution: Execution
    inputs: Inputs
    results: list[Tensor]
    method: str
    truth: list[Tensor]
    distance: Difference
    # What rounding explains of that distance.
    allowance: float

    @property
    def failed(self) -> bool:
        return not self.distance.within_tolerance


def audit(parties: Parties, cases: list[Case]) -> None:
    parties.recorded.referee.prepare(case.first for case in cases)
    parties.replayed.referee.prepare(case.second for case in cases)
    problems = []
    for case in cases:
        progress.step(f"Checking dispatch {case.first.id} against the referee")
        try:
            _judge(
                parties,
                case,
                _audit(parties.recorded, case.first),
                _audit(parties.replayed, case.second),
            )
        except NotAloneError as error:
            case.referee = RefereeReport(problem=str(error))
            problems.append(str(error))
    if problems:
        parties.comparison.skipped.append(
            Skipped(f"{count(len(problems), 'dispatch')} alone", problems[0])
        )
    if not parties.dispatches.direct:
        _audit_unpaired(parties, cases)


def _audit(party: Party, execution: Execution) -> _Audit:
    inputs, results = inputs_of(party.bundle, execution), results_of(party.bundle, execution)
    audits = []
    for answer in party.referee.answers(execution, inputs):
        right, allowance = ruling.rounded(answer.results, results), own_allowance(execution)
        distance = ruling.compare(right, results, Tolerance(), allowance)
        if not distance.within_tolerance and distance.scaled_error <= CAP:
            allowance = party.referee.allowance(execution, inputs, answer, allowance)
            distance = ruling.compare(right, results, Tolerance(), allowance)
        audits.append(
            _Audit(
                party,
                execution,
                inputs,
                results,
                answer.method,
                answer.results,
                distance,
                allowance,
            )
        )
        if distance.within_tolerance:
            return audits[-1]
    return audits[0]


def _judge(parties: Parties, case: Case, ours: _Audit, theirs: _Audit) -> None:
    guilty = [
        each for each, other in ((ours, theirs), (theirs, ours)) if _guilty(case, each, other)
    ]
    case.own_error = max((each.distance for each in guilty or (ours, theirs)), key=severity)
    if not guilty:
        allowance = max(ours.allowance, theirs.allowance)
        if (
            allowance > case.own
            and parties.tolerance.adaptive
            and not parties.differ(ours.results, theirs.results, allowance)
        ):
            parties.dispatches.excuse(case, allowance)
        else:
            inference.settle_innocent(case, parties.dispatches)
        return
    wrong = guilty[0]
    case.wrong_side = "both" if len(guilty) > 1 else wrong.party.name
    case.referee = RefereeReport(wrong.method, ours.distance, theirs.distance)
    parties.convict(case, ours.results, theirs.results, wrong.truth)
    _confirm(parties, case, guilty[-1])
    if case.incoming is None:
        case.explanation = f"Its inputs were identical on both sides. {case.explanation}"


def _guilty(case: Case, own: _Audit, other: _Audit) -> bool:
    if not own.failed or not case.notable:
        return False
    tainted = case.incoming is not None and case.incoming.notable
    # On inputs that an earlier fault blew up, f32 overflows where the referee's f64 does not.
    if tainted and not math.isfinite(own.distance.scaled_error):
        return not (other.failed or _wild(own.execution, other.execution))
    if other.failed and case.incoming is not None:
        # A weakness that both builds share does not explain why they differ.
        return own.distance.scaled_error > 4 * other.distance.scaled_error or not (
            tainted or case.basis == "guessed" or case.difference.within_tolerance
        )
    return True


def _wild(own: Execution, other: Execution) -> bool:
    def extent(execution: Execution) -> tuple[int, float]:
        found = [ref.statistics for ref in execution.record.operands or ()]
        peak = max((max(-each.minimum, each.maximum) for each in found), default=0.0)
        return sum(each.nans + each.infinities for each in found), peak

    (nonfinite, peak), (usual_nonfinite, usual_peak) = extent(own), extent(other)
    return nonfinite > usual_nonfinite or peak > 4 * usual_peak


def _confirm(parties: Parties, case: Case, wrong: _Audit) -> None:
    right = ruling.rounded(wrong.truth, wrong.results)
    parties.confirm(case, wrong.party, wrong.execution, wrong.inputs, right)


def _audit_unpaired(parties: Parties, cases: list[Case]) -> None:
    """Checks the dispatches that have no twin."""
    sides = parties.recorded, parties.replayed
    drifted = not parties.comparison.outputs_agree()
    # Those that fail, each with whether an unexplained difference leads back to it. Their
    # tensors are not held: there may be many.
    failed: list[list[tuple[Execution, bool]]] = []
    for side, party in enumerate(sides):
        makers = parties.dispatches.unpaired_makers[side]
        suspects = _leading_to(makers, _unexplained(party, side, cases, drifted))
        chosen = sorted({e.id: e for e in makers.values() if can_run_alone(e)}.items())
        party.referee.prepare(maker for _, maker in chosen)
        failed.append([])
        for _, maker in chosen:
            progress.step(f"Checking dispatch {maker.id} of the {party.name} build")
            with contextlib.suppress(NotAloneError):
                if _at_fault(party, maker, maker.id in suspects):
                    failed[-1].append((maker, maker.id in suspects))
    for side, party in enumerate(sides):
        for maker, suspect in failed[side]:
            # A weakness of both builds that shows in no difference is the program's own.
            if suspect or not failed[1 - side]:
                _convict_unpaired(parties, _audit(party, maker))


def _at_fault(party: Party, maker: Execution, suspect: bool) -> bool:
    if any(ref.statistics.nans for ref in maker.record.operands or ()):
        return False
    found = _audit(party, maker)
    # On a step, f32 and f64 may fall on different sides, so that alone proves no fault.
    kernel = maker.kernel
    steps = kernel is not None and kernel.precision is not None and inference.has_steps(kernel)
    return found.failed and (suspect or not steps or not inference.few(found.distance))


def _unexplained(party: Party, side: int, cases: list[Case], drifted: bool) -> Iterator[TensorRef]:
    for case in cases:
        open_ = case.status in ("inherited", "differs")
        if open_ and (drifted or case.basis != "guessed"):
            yield from (case.first, case.second)[side].record.operands or ()
    for scope in party.bundle.traced if drifted else ():
        if scope.end is not None:
            yield from tensors_in(scope.end.results + tuple(c.value for c in scope.end.changes))


def _leading_to(makers: dict[Digest, Execution], tensors: Iterable[TensorRef]) -> set[int]:
    waiting, seen = list(tensors), set()
    while waiting:
        maker = makers.get(waiting.pop().digest)
        if maker is not None and maker.id not in seen:
            seen.add(maker.id)
            waiting += maker.record.operands or ()
    return seen


def _convict_unpaired(parties: Parties, found: _Audit) -> None:
    maker, party = found.execution, found.party
    origin = f"dispatch {maker.id}, {maker.name}, which only the {party.name} build has"
    recorded = party is parties.recorded
    stand_in = maker if recorded else _stand_in(parties, maker)
    if stand_in is None:
        gap = Skipped(origin, "the referee finds fault with it", blocking=True)
        parties.comparison.skipped.append(gap)
        return
    entry = parties.dispatches.entries[stand_in.id]
    if entry.status == "introduced":
        return
    if isinstance(entry, Case) or entry.status != "unpaired":
        case = parties.dispatches.reopen(entry)
    else:
        case = parties.dispatches.reopen_unpaired(stand_in, found.distance)
    distances = (found.distance, None) if recorded else (None, found.distance)
    case.referee = RefereeReport(found.method, *distances)
    ours, theirs = (found.results, None) if recorded else (None, found.results)
    parties.convict(case, ours, theirs, found.truth)
    case.own_error, case.wrong_side = found.distance, party.name
    case.stands_for = None if recorded else maker.id
    _confirm(parties, case, found)
    case.explanation = f"The error comes from {origin}. {case.explanation}"


def _stand_in(parties: Parties, maker: Execution) -> Execution | None:
    """Culprits are listed by the recorded side's ids: of those, the nearest to a replayed one."""
    bundle = parties.recorded.bundle
    scope = next((s for s in bundle.traced if s.identity == maker.scope.identity), None)
    ours = list(bundle.executions(scope)) if scope else []
    twins = parties.dispatches.entries_by_id(replayed=True)
    ids = {at: e.first.id if isinstance(e, Case) else e.id for at, e in twins.items()}
    after = max((ours_ for theirs, ours_ in ids.items() if theirs < maker.id), default=-1)
    later = [each for each in ours if each.id > after] or ours[-1:]
    return next(
        (each for each in later if each.location == maker.location), next(iter(later), None)
    )
