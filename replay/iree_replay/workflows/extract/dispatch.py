"""The repro of one dispatch: its kernel alone, on the inputs that it really had."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import dataclass
from pathlib import Path

from iree_replay.bundle.reader import Execution
from iree_replay.compiler.build import flags_after_flow
from iree_replay.compiler.caller import Call
from iree_replay.drift import ruling
from iree_replay.drift.comparison import Comparison
from iree_replay.drift.extraction import Extraction, Source
from iree_replay.drift.findings import SCHEMA, DispatchReport, SideName, WrongSide
from iree_replay.drift.thresholds import Check
from iree_replay.drift.tolerance import own_allowance, rule_for
from iree_replay.errors import DamagedBundleError, UsageError
from iree_replay.values.signature import Signature, Slot
from iree_replay.values.tensor import Scalar, Tensor
from iree_replay.workflows.blame.alone import Inputs, NotAloneError, inputs_of, results_of
from iree_replay.workflows.blame.parties import Parties, Party
from iree_replay.workflows.extract.repro import Expected, Repro
from iree_replay.workflows.extract.suspects import OTHER, Sides, together

_MODULE, _FUNCTION = "module", "main"
_USE_WHOLE_RUN = "The repro to use is that of the whole run: leave out --dispatch."


@dataclass(frozen=True)
class _Subject:
    """The execution that gives the kernel and its inputs, with each side's results on those."""

    party: Party
    execution: Execution
    inputs: Inputs
    results: dict[SideName, list[Tensor]]


def extract_dispatch(sides: Sides, ordinal: int, folder: Path) -> Extraction:
    from iree_replay.compiler.isolate import isolate  # Loading MLIR takes a while.

    if ordinal >= len(sides.report.dispatches):
        raise DamagedBundleError(f"the bundle is damaged before dispatch {ordinal}")
    entry = sides.report.dispatches[ordinal]
    wrong = entry.wrong_side or (sides.failed if entry.replayed_id is None else None)
    known = wrong or together(each.wrong_side for each in sides.report.dispatches)
    side = sides.suspect(known)
    try:
        subject = _subject(sides, entry, side)
        source, right = _right(subject, side, wrong)
    except NotAloneError as error:
        raise UsageError(
            f"no right values can be had for dispatch {ordinal}: {error}; leave out --dispatch"
        ) from None
    record, bundle = subject.execution.record, subject.party.bundle
    assert record.program is not None
    flow = bundle.program(record.program).flow
    if flow is None:
        raise DamagedBundleError(f"the flow IR of dispatch {ordinal} is missing")
    repro = Repro(folder, sides.bundles[side], entry.context, sides.job.running)
    repro.add_source(
        "kernel",
        isolate(bundle.blobs.read(flow).tobytes(), {_FUNCTION: record.position}, None),
        flags_after_flow(repro.flags_of(sides.bundles[side].program(record.program))),
    )
    numbers = (Scalar("i64", each) for each in subject.inputs.numbers)
    signature = Signature(_FUNCTION, (), (Slot("ref"),) * len(right))
    call = Call(_MODULE, signature, [*subject.inputs.tensors, *numbers])
    allowance, tolerance = _allowance(subject), sides.job.judging.tolerance
    faulty = subject.results.get(side, ())
    expected = [
        Expected(at, False, ours, Check(ours, theirs, rule_for(tolerance, ours.element, allowance)))
        for at, (ours, theirs) in enumerate(itertools.zip_longest(right, faulty))
    ]
    warnings = sides.doubts(known) + _warnings(sides, entry)
    warnings += repro.finish([call], expected, _MODULE)
    name = subject.execution.name
    return Extraction(
        SCHEMA, "", [], ordinal, entry.call, name, wrong, side, repro.device, source, warnings
    )


def _subject(sides: Sides, entry: DispatchReport, side: SideName) -> _Subject:
    recorded, replayed = sides.bundles["recorded"], sides.bundles["replayed"]
    parties = Parties(Comparison(recorded, replayed, sides.job.judging), sides.job)
    first, second = recorded.execution(entry.id), _twin(sides, entry)
    same_kernel = second is not None and parties.dispatches.direct and first.kernel == second.kernel
    if side == "replayed" and second is not None and not same_kernel:
        results = results_of(replayed, second)
        return _Subject(parties.replayed, second, inputs_of(replayed, second), {side: results})
    if side == "replayed" and second is None and not parties.dispatches.direct:
        raise UsageError(
            f"the replayed build has no twin of dispatch {entry.id}; leave out --dispatch, or the "
            "compiler options"
        )
    subject = _Subject(parties.recorded, first, inputs_of(recorded, first), {})
    if first.record.results is not None:
        subject.results["recorded"] = results_of(recorded, first)
    if second is not None and same_kernel:
        with contextlib.suppress(NotAloneError):  # The referee stands in.
            subject.results["replayed"] = (
                results_of(replayed, second)
                if _given(first) == _given(second)
                else parties.replayed.alone(second, subject.inputs)
            )
    return subject


def _given(execution: Execution) -> object:
    record = execution.record
    return [(ref.shape, ref.digest) for ref in record.operands or ()], record.scalars


def _twin(sides: Sides, entry: DispatchReport) -> Execution | None:
    ordinal = entry.replayed_id if entry.stands_for is None else entry.stands_for
    return None if ordinal is None else sides.bundles["replayed"].execution(ordinal)


def _right(
    subject: _Subject, side: SideName, wrong: WrongSide | None
) -> tuple[Source, list[Tensor]]:
    if wrong != "both" and OTHER[side] in subject.results:
        return OTHER[side], subject.results[OTHER[side]]
    answer = next(subject.party.referee.answers(subject.execution, subject.inputs))
    return "referee", ruling.rounded(answer.results, subject.results[subject.party.name])


def _allowance(subject: _Subject) -> float:
    """What blame allows the kernel on these inputs, so what a mended compiler will meet."""
    execution, referee = subject.execution, subject.party.referee
    own = own_allowance(execution)
    if ruling.may_cancel(execution.kernel):
        with contextlib.suppress(NotAloneError):
            answer = next(referee.answers(execution, subject.inputs))
            return referee.allowance(execution, subject.inputs, answer, own)
    return own


def _warnings(sides: Sides, entry: DispatchReport) -> list[str]:
    report = sides.report
    if entry.reproduces_alone is False:
        return [f"This dispatch is wrong in the program, but right alone. {_USE_WHOLE_RUN}"]
    if entry.status == "introduced":
        return []
    if report.culprits:
        return [f"Dispatch {entry.id} is no culprit; dispatch {report.culprits[0]} is."]
    if report.tracing_changed_result:
        return [f"Tracing changes the result, and no kernel is wrong alone. {_USE_WHOLE_RUN}"]
    return []
