"""Numbers and findings as text, for the formats to share. Nothing here is escaped."""

from __future__ import annotations

import math

from iree_replay.drift.findings import (
    Difference,
    Failure,
    FlakyReport,
    HealthReport,
    KernelReport,
    RefereeReport,
    Report,
)
from iree_replay.drift.matrix import VERDICTS, Cell, Matrix
from iree_replay.drift.plural import count

_LISTED = 4


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if value == 0 or 0.01 <= value < 999.5 or not math.isfinite(value):
        return f"{value:.3g}"
    digits, exponent = f"{value:.1e}".split("e")
    return f"{digits}e{int(exponent)}"


def share(value: float | None) -> str:
    if value is None:
        return "-"
    return "<0.1%" if 0 < value < 0.001 else f"{round(100 * value, 1):g}%"


def ids(listed: list[int]) -> str:
    return ", ".join(map(str, listed[:_LISTED])) + ", ..." * (len(listed) > _LISTED)


def values(distinct: list[str]) -> str:
    """One setting over many bundles, a value a line."""
    more = [f"and {len(distinct) - _LISTED} more"] * (len(distinct) > _LISTED)
    return "\n".join([value or "-" for value in distinct[:_LISTED]] + more) or "-"


def difference(d: Difference) -> str:
    if d.problem:
        return d.problem
    allowed = f" (allowed {number(d.tolerance)})" * (d.tolerance is not None)
    wrong = f", {share(d.mismatched_share)} of {d.type} wrong" * bool(d.mismatched)
    guess = ", estimated from statistics" * d.estimated
    return (
        f"error {number(d.scaled_error)}{allowed}, max abs {number(d.max_abs_error)}{wrong}{guess}"
    )


def referee(found: RefereeReport) -> str:
    if (found.recorded is None) != (found.replayed is None):
        off = found.recorded or found.replayed
        assert off is not None
        return f"Against the referee ({found.method}), it is off by {number(off.scaled_error)}."
    if found.recorded is None or found.replayed is None:
        return f"No referee: {found.problem.rstrip('.')}." if found.problem else ""
    return (
        f"Against the referee ({found.method}), the recorded side is off by "
        f"{number(found.recorded.scaled_error)} and the replayed side by "
        f"{number(found.replayed.scaled_error)}.{' It cannot tell.' * bool(found.problem)}"
    )


def guilt(report: Report, kernel: KernelReport) -> list[str]:
    entry = report.dispatches[kernel.shown]
    measured = entry.own_error or entry.difference
    place = f"Dispatch {ids(kernel.ids)}{f' at {kernel.location}' * bool(kernel.location)}"
    lines = [
        f"{place}: {difference(measured)}." if measured else f"{place}.",
        entry.explanation,
        referee(kernel.referee),
        entry.wrong_side and f"Wrong side: {entry.wrong_side}.",
    ]
    return [line for line in lines if line]


def differing_outputs(report: Report) -> list[str]:
    lines = [
        f"Call {output.call} ({output.function}), {output.name}{against}: "
        f"{difference(output.difference)}."
        for outputs, against in ((report.outputs, ""), (report.expected, ", against the expected"))
        for output in outputs
        if not output.difference.within_tolerance
    ]
    more = len(lines) - _LISTED
    return lines[:_LISTED] + [f"And {count(more, 'more output')}."] * (more > 0)


def gaps(report: Report) -> list[str]:
    return [f"Not compared: {gap.what}: {gap.reason}." for gap in report.not_compared]


def findings(report: Report, *, health: bool = True) -> list[str]:
    """All that a report says besides its culprits and its tables."""
    found = [*map(failure, report.failures), *map(flaky, report.flaky), *report.notes]
    if not report.culprits:
        start = next((entry for entry in report.dispatches if entry.status == "differs"), None)
        if start is not None and start.explanation:
            found.append(f"Dispatch {start.id}, {start.name}: {start.explanation}")
    for entry in (report.dispatches[at] for at in report.amplifiers):
        found.append(
            f"Dispatch {entry.id}, {entry.name}, multiplies the error by {number(entry.gain)}."
        )
    return found + list(map(_health, report.health if health else ()))


def failure(failure: Failure) -> str:
    verbs = {"timeout": "timed out", "interrupted": "was interrupted", "cut": "is cut off"}
    text = f"The {failure.side} side {verbs.get(failure.status, failure.status)}"
    text += f"{f' in {failure.scope}' * bool(failure.scope)}: {failure.message.rstrip('.')}."
    if failure.last_finished is not None:
        text += f" Dispatch {failure.last_finished}, {failure.last_finished_name}, finished last."
    if failure.in_flight is not None:
        text += f" Next came dispatch {failure.in_flight}, {failure.in_flight_name}."
    if failure.maybe_lost:
        which = "Dispatches" if failure.last_finished is None else "Later ones"
        text += f" {which} may have finished and been lost in a buffer; --unbuffered loses none."
    return text


def flaky(flaky: FlakyReport) -> str:
    within = ", though within tolerance" * flaky.within_tolerance
    return f"On the {flaky.side} side, {_place(flaky)} changes from run to run{within}."


def _health(health: HealthReport) -> str:
    what = {"nan": "NaN", "inf": "infinity", "all_zero": "all-zero result"}[health.kind]
    return f"The {health.side} side's first {what} is in {_place(health)}."


def _place(found: HealthReport | FlakyReport) -> str:
    if found.id is None:
        return f"{found.name} of call {found.call}"
    return f"dispatch {found.id} ({', '.join(filter(None, (found.name, found.location)))})"


def account(cell: Cell) -> list[str]:
    """A cell in plain lines, for a test's log."""
    lines = [cell.summary]
    if change(cell):
        lines.append(f"Against the baseline: {change(cell)}.")
    if report := cell.report:
        for kernel in report.kernels:
            lines.append(f"Culprit: {kernel.name}")
            lines += [f"  {line}" for line in (kernel.source_line, *guilt(report, kernel)) if line]
        lines += findings(report) + differing_outputs(report) + gaps(report)
        lines += [f"Next: {command}" for command in report.next_commands]
    return "\n".join(lines).split("\n")


def worst(cell: Cell) -> str:
    figure = "" if cell.worst is None else number(cell.worst.max_abs_error)
    partial = cell.verdict == "match" and cell.report and cell.report.not_compared
    return f"{figure} (in part)" if partial else figure


def cause(cell: Cell) -> str:
    """The culprit where there is one, or else the first line of what happened."""
    if not cell.guilty_kernels:
        first, *rest = cell.summary.strip().split("\n")
        reason = rest[:1] if first.endswith(":") else []  # The compiler's comes on the next line.
        return " ".join([first, *map(str.strip, reason)])
    others = len(cell.guilty_kernels) - 1
    return cell.guilty_kernels[0] + f" and {others} more" * bool(others)


def change(cell: Cell) -> str:
    """Empty where the baseline has nothing to say."""
    if cell.change is None or (cell.verdict == "match" and cell.change != "fixed"):
        return ""
    return "known" if cell.change == "same" else f"{cell.change}: {cell.change_reason}"


def changes(matrix: Matrix) -> list[str]:
    """The cells that changed since the baseline, those that fail the run first."""
    changed = [cell for cell in matrix.cells if change(cell) and cell.change != "same"]
    lines = [
        f"{str(cell.change).capitalize()}: {cell.name} on {cell.device} is now {cell.verdict} "
        f"({cell.change_reason})."
        for cell in sorted(changed, key=lambda cell: not cell.exit_code)
    ]
    for device in dict.fromkeys(each.device for each in matrix.not_run):
        names = values([each.name for each in matrix.not_run if each.device == device])
        lines.append(f"In the baseline but not run on {device}: {', '.join(names.splitlines())}.")
    return lines


def worst_first(matrix: Matrix) -> list[tuple[int, list[Cell]]]:
    """The rows with their ordinals: those that fail the run, those that do not match, the rest."""
    return sorted(
        enumerate(matrix.rows),
        key=lambda row: max((bool(c.exit_code), VERDICTS.index(c.verdict)) for c in row[1]),
        reverse=True,
    )
