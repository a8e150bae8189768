"""Blame by experiment: whether a dispatch's error is its own, and which side has it.

Where both sides have the same kernel, the replayed one runs alone on the recorded inputs.
`audit.py` has the method for builds whose kernels differ.
"""

from __future__ import annotations

import dataclasses

from iree_replay.bundle.reader import Execution
from iree_replay.bundle.records import Digest
from iree_replay.compiler.tool import installed_package
from iree_replay.drift import inference, ruling, wording
from iree_replay.drift.comparison import Comparison
from iree_replay.drift.dispatches import Case
from iree_replay.drift.findings import DispatchReport, RefereeReport, Skipped
from iree_replay.drift.tolerance import CAP, own_allowance
from iree_replay.errors import DamagedBundleError
from iree_replay.values.tensor import Tensor
from iree_replay.workflows import progress
from iree_replay.workflows.blame.alone import (
    Alone,
    Inputs,
    NotAloneError,
    can_run_alone,
    inputs_of,
    results_of,
)
from iree_replay.workflows.blame.audit import audit
from iree_replay.workflows.blame.parties import Parties, Party
from iree_replay.workflows.blame.referee import Answer
from iree_replay.workflows.replayer import Replay


@dataclasses.dataclass(frozen=True)
class _Opinion:
    """The referee's view of two results of one kernel on the same inputs."""

    report: RefereeReport
    ruling: ruling.Ruling | None = None
    answer: Answer | None = None


def blame(comparison: Comparison, job: Replay) -> None:
    """Settles each case that can be tried. The rest keep what `inference.py` made of them."""
    cases = [
        c for c in comparison.dispatches.cases if can_run_alone(c.first) and can_run_alone(c.second)
    ]
    if not job.experiments or installed_package() is None:
        why = "the compiler is not installed" if job.experiments else "they kept crashing"
        if cases:
            comparison.skipped.append(Skipped("kernels alone", why))
        return
    parties = Parties(comparison, job)
    try:
        same = [case for case in cases if _same_kernel(case)]
        left = [case for case in cases if not _same_kernel(case)]
        if isinstance(parties.replayed.own, Alone):
            parties.replayed.own.prepare(case.second for case in same)
        for number, case in enumerate(same):
            progress.step(f"Running dispatch {case.first.id} alone ({number + 1} of {len(same)})")
            try:
                _try(parties, case)
            except NotAloneError:
                left.append(case)
        audit(parties, sorted(left, key=lambda case: case.first.id))
        for party, changes in zip(
            (parties.recorded, parties.replayed), comparison.tracing, strict=True
        ):
            if changes:
                _try_untraced(parties, party, (changes[0].context, changes[0].call))
    except DamagedBundleError as error:
        comparison.skipped.append(Skipped("kernels alone", str(error), blocking=True))


def _same_kernel(case: Case) -> bool:
    return case.basis == "direct" and case.first.kernel == case.second.kernel


def _try(parties: Parties, case: Case) -> None:
    recorded, replayed = parties.recorded, parties.replayed
    held: dict[Digest, Tensor] = {}
    inputs, ours = (
        inputs_of(recorded.bundle, case.first, held),
        results_of(recorded.bundle, case.first),
    )
    alone = replayed.alone(case.second, inputs)
    own_error = ruling.compare(ours, alone, parties.tolerance, case.own)
    if not own_error.within_tolerance:
        _decide(parties, case, inputs, ours, alone)
    elif case.incoming is None and case.notable:
        _decide(parties, case, inputs, ours, results_of(replayed.bundle, case.second))
    else:
        # Right on the recorded inputs. Was it also right in the program, on its own?
        inputs, theirs = (
            inputs_of(replayed.bundle, case.second, held),
            results_of(replayed.bundle, case.second),
        )
        alone = replayed.alone(case.second, inputs)
        case.own_error = own_error
        if not (
            parties.differ(alone, theirs, case.own)
            and _only_in_program(parties, case, inputs, alone, theirs)
        ):
            case.acquit()
            inference.check_operands(case, parties.dispatches)


def _decide(
    parties: Parties, case: Case, inputs: Inputs, ours: list[Tensor], theirs: list[Tensor]
) -> None:
    """The two sides gave different results on the same inputs."""
    case.own_error = ruling.compare(ours, theirs, parties.tolerance, case.own)
    opinion = _ask(parties.recorded, case.first, inputs, ours, theirs, case.own)
    if _excused(parties, parties.recorded, case, case.first, inputs, opinion, ours, theirs):
        return
    case.referee, truth = opinion.report, opinion.answer.results if opinion.answer else None
    case.wrong_side = opinion.ruling.wrong if opinion.ruling else None
    parties.convict(case, ours, theirs, truth)
    if case.wrong_side == "recorded":
        parties.confirm(case, parties.recorded, case.first, inputs, theirs)
    elif case.wrong_side is not None and truth is not None:
        right = ours if case.wrong_side == "replayed" else ruling.rounded(truth, ours)
        parties.confirm(case, parties.replayed, case.second, inputs, right)
    else:
        case.explanation = "On the same inputs, the two sides give different results."
    if case.incoming is None:
        case.explanation = f"Its inputs were identical on both sides. {case.explanation}"


def _only_in_program(
    parties: Parties, case: Case, inputs: Inputs, alone: list[Tensor], theirs: list[Tensor]
) -> bool:
    opinion = _ask(parties.replayed, case.second, inputs, alone, theirs, case.own)
    if opinion.ruling is not None and opinion.ruling.wrong != "replayed":
        return False
    if _excused(parties, parties.replayed, case, case.second, inputs, opinion, alone, theirs):
        return False
    case.own_error = ruling.compare(alone, theirs, parties.tolerance, case.own)
    case.referee, case.reproduces_alone = opinion.report, False
    case.wrong_side = "replayed" if opinion.ruling else None
    case.explanation = wording.tried_alone("replayed", wrong=False)
    ours = results_of(parties.recorded.bundle, case.first)
    parties.convict(case, ours, theirs, opinion.answer.results if opinion.answer else None)
    return True


def _ask(
    party: Party,
    execution: Execution,
    inputs: Inputs,
    first: list[Tensor],
    second: list[Tensor],
    allowance: float,
) -> _Opinion:
    opinions = []
    try:
        for answer in party.referee.answers(execution, inputs):
            ruled = ruling.rule(answer.results, first, second, allowance)
            problem = None if ruled.wrong else "both sides are about as near to it"
            report = RefereeReport(answer.method, ruled.recorded, ruled.replayed, problem)
            opinions.append(_Opinion(report, ruled, answer))
            # A referee that agrees with nobody may be the one that is wrong.
            if ruled.wrong != "both":
                return opinions[-1]
    except NotAloneError as error:
        return _Opinion(RefereeReport(problem=str(error)))
    return opinions[0]


def _excused(
    parties: Parties,
    party: Party,
    case: Case,
    execution: Execution,
    inputs: Inputs,
    opinion: _Opinion,
    first: list[Tensor],
    second: list[Tensor],
) -> bool:
    """Whether the difference is rounding after all, which this kernel magnifies."""
    if (
        not parties.tolerance.adaptive
        or opinion.answer is None
        or parties.differ(first, second, CAP)
    ):
        return False
    allowance = party.referee.allowance(execution, inputs, opinion.answer, case.own)
    if parties.differ(first, second, allowance):
        return False
    parties.dispatches.excuse(case, allowance)
    return True


def _try_untraced(parties: Parties, party: Party, call: tuple[int, int]) -> None:
    """Tracing hid a fault, or caused one. Alone, a kernel is built with no traces around it."""
    if isinstance(party.own, str):
        parties.comparison.notes.append(wording.untried(party.name, party.own))
        return
    context, number = call
    scopes = [
        s for s in party.bundle.traced if s.key.context == context and (s.call or 0) <= number
    ]
    executions = [e for scope in scopes for e in party.bundle.executions(scope) if can_run_alone(e)]
    party.own.prepare(executions)
    entries = parties.dispatches.entries_by_id(replayed=party is parties.replayed)
    for execution in executions:
        entry = entries.get(execution.id)
        if entry is None or entry.status in ("introduced", "unpaired"):
            continue
        progress.step(f"Running dispatch {execution.id} alone, untraced")
        try:
            _try_one_untraced(parties, party, execution, entry)
        except NotAloneError:
            continue


def _try_one_untraced(
    parties: Parties, party: Party, execution: Execution, entry: Case | DispatchReport
) -> None:
    inputs, traced = inputs_of(party.bundle, execution), results_of(party.bundle, execution)
    alone, own = party.alone(execution, inputs), own_allowance(execution)
    if not parties.differ(traced, alone, own):
        return
    sides = (alone, traced) if party is parties.recorded else (traced, alone)
    opinion = _ask(party, execution, inputs, *sides, own)
    if opinion.ruling is not None and opinion.ruling.wrong not in (party.name, "both"):
        return
    case = parties.dispatches.reopen(entry)
    case.own_error = ruling.compare(traced, alone, parties.tolerance, own)
    case.referee, case.reproduces_alone = opinion.report, True
    case.wrong_side = party.name if opinion.ruling else None
    case.explanation = (
        f"On the {party.name} side it is right when traced, and wrong alone and untraced."
    )
    parties.convict(case, *sides, opinion.answer.results if opinion.answer else None)
