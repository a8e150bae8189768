"""The sentences of a report, which every format shows alike."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Iterator

from iree_replay.bundle.reader import BundleReader, Scope
from iree_replay.drift.dispatches import Dispatches
from iree_replay.drift.findings import DispatchReport, OutputReport, Report, SideName, Skipped
from iree_replay.drift.plural import count

OUTSIDE_KERNELS = "That points to scheduling, memory or the driver, not to a kernel's code."
DIVIDED = (
    "The two builds divide the work differently here, so each side was compared with its own "
    "referee. The error shown is the larger of those two."
)
_FILTERED = "left out by the capture filters"
# How many dispatches before the first that drifts are worth capturing with it.
_LEAD_IN = 3


def altered(operand: int, side: SideName) -> str:
    return (
        f"On the {side} side, operand {operand} changed between its producer and this dispatch. "
        f"{OUTSIDE_KERNELS}"
    )


def tried_alone(side: SideName, wrong: bool) -> str:
    if wrong:
        return f"Run alone on the {side} side's device, the kernel is wrong too."
    return f"On the {side} side it is wrong in the program, but right alone. {OUTSIDE_KERNELS}"


def unconfirmed(reason: str, extract: str) -> str:
    return (
        f"The result first goes wrong here, but the kernel is unconfirmed: {reason}. To confirm "
        f"it, make a repro with `{extract} -o repro` and run repro/run.sh where it went wrong."
    )


def untried(side: SideName, reason: str) -> str:
    return (
        f"The kernels of the {side} side are unconfirmed: {reason}. Where it is, "
        "`iree-replay run` on the same bundle tries each of them alone."
    )


def tracing_notes(changes: list[list[OutputReport] | None]) -> list[str]:
    return [
        f"Tracing changes the result on the {side} side: {found[0].name} of call {found[0].call} "
        "is not the same in the traced and the untraced build. The fault depends on scheduling, "
        "memory or the driver, or on code that only one of the builds has."
        for side, found in zip(("recorded", "replayed"), changes, strict=True)
        if found
    ]


def path_notes(diverged: list[Scope]) -> list[str]:
    return [
        f"The two sides ran different dispatches in {scope}: a branch or a loop went another way."
        for scope in diverged[:1]
    ]


def dispatch_gaps(dispatches: Dispatches, entries: list[DispatchReport]) -> Iterator[Skipped]:
    estimated = sum(bool(entry.difference and entry.difference.estimated) for entry in entries)
    twinless = (
        "the other side did not run it" if dispatches.direct else "the other build has no twin"
    )
    for number, reason in (
        (dispatches.filtered, _FILTERED),
        (dispatches.lacking, twinless),
        (estimated, "compared by statistics only, which miss a small error in a few elements"),
    ):
        if number:
            yield Skipped(count(number, "dispatch"), reason)
    if dispatches.unexamined:
        # What stopped it may have proved harmless, and then the rest decides the verdict.
        open_ = not any(entry.status in ("introduced", "differs") for entry in entries)
        yield Skipped(
            count(dispatches.unexamined, "dispatch"), "--fail-fast stopped before them", open_
        )
    if divided := sum(entry.explanation == DIVIDED for entry in entries):
        reason = "the builds divide the work differently; each side agrees with its own referee"
        yield Skipped(f"{count(divided, 'dispatch')} with their twins", reason)
    if extra := len(dispatches.second_only):
        yield Skipped(f"{count(extra, 'dispatch')} of the replayed side", twinless)


def bundle_gaps(bundle: BundleReader, side: SideName) -> Iterator[Skipped]:
    where = f"the {side} side"
    for problem in bundle.damage[:3]:
        yield Skipped(f"part of {where}", f"its bundle is damaged: {problem}", blocking=True)
    status = bundle.ending.status if bundle.ending else "cut"
    # A failure of the replayed side is the verdict itself.
    if status in ("cut", "interrupted") or (status != "complete" and side == "recorded"):
        yield Skipped(f"the rest of {where}", "its recording stopped early", blocking=True)
    for note in bundle.notes:
        yield Skipped(
            f"part of {where}" if note.incomplete else f"on {where}", note.text, note.incomplete
        )
    if not bundle.traced and bundle.passes:
        why = (
            "it was captured at level io"
            if bundle.header.capture.level == "io"
            else "it has no trace"
        )
        yield Skipped(f"the dispatches of {where}", why)


def conclude(report: Report, options: list[str]) -> Report:
    """`options` are for the next command to repeat, beside the device and the compiler's flags."""
    return dataclasses.replace(
        report, summary=_summary(report), next_commands=_next_commands(report, options)
    )


def _summary(report: Report) -> str:
    if report.verdict == "failed":
        failure = report.failures[-1]
        again = " The recording failed too." * (len(report.failures) > 1)
        verb = {"crashed": "crashed", "timeout": "timed out"}.get(failure.status, "failed")
        return f"The replayed side {verb}{f' in {failure.scope}' * bool(failure.scope)}.{again}"
    if report.verdict == "incomplete":
        if report.failures and report.failures[0].status in ("failed", "crashed", "timeout"):
            return "The recorded failure did not happen again, so that call has nothing to match."
        gap = next(each for each in report.not_compared if each.blocking)
        return f"Nothing differs in what was compared. Not compared: {gap.what} ({gap.reason})."
    if report.verdict == "drift":
        return _drift(report)
    compared = [entry.difference for entry in report.dispatches if entry.status != "unpaired"]
    agreeing = [each for each in compared if each and each.within_tolerance]
    same = all(
        each.identical for each in agreeing + [output.difference for output in report.outputs]
    )
    what = count(len(report.outputs), "output")
    if compared and not report.culprits and len(agreeing) == len(compared):
        what += f" and {count(len(compared), 'dispatch')}"
    verb = "is" if what == "1 output" else "are"
    return f"{what} {verb} {'identical' if same else 'within tolerance'}."


def _drift(report: Report) -> str:
    outputs = " The outputs still match." * report.outputs_match
    if report.culprits:
        first = report.dispatches[report.culprits[0]]
        sides = {report.dispatches[at].wrong_side for at in report.culprits} - {None}
        wrong = ""
        if sides == {"recorded"} or sides == {"replayed"}:
            side = report.recorded if "recorded" in sides else report.replayed
            wrong = f" The {sides.pop()} side ({side.device}) is wrong."
        elif sides:
            wrong = " Both sides are wrong."
        others = len(report.kernels) - 1
        more = f" So {'does' if others == 1 else 'do'} {count(others, 'other kernel')}." * bool(
            others
        )
        return f"Dispatch {first.id}, {first.name}, introduces the error.{more}{wrong}{outputs}"
    if report.tracing_changed_result:
        return "Tracing changes the result, and no kernel was found wrong."
    if flaky := next((each for each in report.flaky if not each.within_tolerance), None):
        what = flaky.name if flaky.id is None else f"dispatch {flaky.id}, {flaky.name},"
        return f"On the {flaky.side} side, {what} is not the same from run to run."
    if start := next((entry for entry in report.dispatches if entry.status == "differs"), None):
        where = f"dispatch {start.id}, {start.name}"
        return f"Drift starts at {where}; its cause is not established.{outputs}"
    if report.outputs_match and report.expected_match is False:
        return "The two sides agree with each other, but not with the expected outputs."
    if report.amplifiers and any(entry.status == "inherited" for entry in report.dispatches):
        return "No kernel is wrong: small rounding differences grow until the outputs differ."
    if all(output.difference.within_tolerance for output in report.outputs):
        return "The two sides take different paths through the program."
    agree = all(entry.status in ("identical", "close") for entry in report.dispatches)
    if report.dispatches and agree and not any(gap.blocking for gap in report.not_compared):
        if _estimated(report):
            return "The outputs differ, by too little for the dispatches' statistics to show where."
        return "The outputs differ though no dispatch does: look at copies, fills and transfers."
    return "The outputs differ."


def _estimated(report: Report) -> bool:
    """Whether some dispatch differs, and only its statistics say by how much."""
    differences = (entry.difference for entry in report.dispatches)
    return any(each.estimated and not each.identical for each in differences if each)


def _next_commands(report: Report, options: list[str]) -> list[str]:
    if report.verdict != "drift" or report.recorded.bundle is None:
        return []
    start = next((e for e in report.dispatches if e.status in ("introduced", "differs")), None)
    if start is not None and start.difference is not None and start.difference.estimated:
        span = f"{max(0, start.id - _LEAD_IN)}-{start.id}"
        return [f"iree-replay record ... --capture full --dispatches {span}"]
    left_out = any(gap.reason == _FILTERED for gap in report.not_compared)
    unseen = not report.outputs_match and (left_out or _estimated(report))
    if report.recorded.capture == "io" or (start is None and unseen):
        return ["iree-replay record ... --capture full"]
    if not report.recorded.compiler:
        return ["iree-replay record ... --source MODEL.mlir"]
    words = ["iree-replay", "extract", report.recorded.bundle]
    words += ["--dispatch", str(report.culprits[0])] if report.culprits else []
    return [shlex.join([*words, *_replay_options(report, options), "-o", "repro"])]


def _replay_options(report: Report, given: list[str]) -> list[str]:
    recorded, replayed = report.recorded.compile_flags, report.replayed.compile_flags
    options = ["--device", report.replayed.device] * (report.replayed.device != "local-task")
    options += [f"--compile-flag={flag}" for flag in replayed if flag not in recorded]
    kept = {flag.partition("=")[0] for flag in replayed}
    names = (flag.partition("=")[0] for flag in recorded)
    options += [f"--drop-flag={name}" for name in names if name not in kept]
    if "--compiler" in report.replayed.compiler and "--compiler" not in given:
        options += ["--compiler", "PATH"]
    return options + given
