"""A report on one screen, however many dispatches the model has."""

from __future__ import annotations

import collections
import itertools
import math
from typing import TextIO, get_args

from iree_replay.drift.findings import (
    DispatchReport,
    HealthReport,
    KernelReport,
    OutputReport,
    Report,
    Side,
    Status,
)
from iree_replay.report import phrases
from iree_replay.report.phrases import number
from iree_replay.report.text import Screen, clipped

COLOURS = {"match": "green", "drift": "red", "failed": "magenta", "incomplete": "yellow"}
_LISTED = 3
_BARS = "▁▂▃▄▅▆▇█"
_BAR_COLUMNS = 48


def write(report: Report, stream: TextIO) -> None:
    screen = Screen(stream)
    screen.heading(report.verdict.upper(), report.summary, COLOURS[report.verdict])
    screen.table([["recorded", describe(report.recorded)], ["replayed", describe(report.replayed)]])
    passing = f"; --atol {report.passing_atol:g} would pass" if report.passing_atol else ""
    tolerance = f"tolerance: {report.tolerance}{passing * (report.verdict == 'drift')}"
    outputs(screen, "Outputs", tolerance, report.outputs)
    outputs(screen, "Expected outputs", "against the replay", report.expected)
    _dispatches(screen, report)
    for kernel in report.kernels[:1]:
        _culprit(screen, report, kernel)
    screen.section("Other culprits", [_brief(report, each) for each in report.kernels[1:]], _LISTED)
    screen.section("Findings", phrases.findings(report, health=False), 2 * _LISTED)
    health(screen, report.health, sides=True)
    gaps = sorted(report.not_compared, key=lambda gap: not gap.blocking)
    screen.section("Not compared", [f"{gap.what}: {gap.reason}" for gap in gaps], _LISTED)
    for command in report.next_commands:
        screen.heading("Next", command)


def describe(side: Side) -> str:
    software = ", a software driver" * side.software
    name = side.cpu if side.device.startswith("local-") else side.device_name
    build = " ".join(filter(None, (side.backend, side.compiler and f"by IREE {side.compiler}")))
    parts = (
        f"{side.device}{f' ({name}{software})' * bool(name)}",
        build,
        " ".join(side.compile_flags),
    )
    return clipped(", ".join(filter(None, parts)), 200)


def outputs(screen: Screen, title: str, note: str, found: list[OutputReport]) -> None:
    if not found:
        return
    screen.heading(title, note)
    # The first that goes wrong says most. Where none does, the worst says how close it was.
    wrong = [each for each in found if not each.difference.within_tolerance]
    right = [each for each in found if each.difference.within_tolerance]
    if len(found) > _LISTED:
        right.sort(key=lambda each: -each.difference.scaled_error)
    header = "", "type", "", "max abs error", "rel L2", "ULPs", "cosine", "wrong"
    screen.table([_output(each) for each in (wrong + right)[:_LISTED]], header)
    hidden = max(0, len(wrong) - _LISTED)
    screen.more(len(found) - _LISTED, f"{hidden:,} of them differ; --json lists all")
    for each in wrong[:_LISTED]:
        if each.difference.problem:
            screen.line(f"{each.name}: {each.difference.problem}")


def health(screen: Screen, found: list[HealthReport], *, sides: bool) -> None:
    lines: dict[tuple[str, str | None], list[str]] = collections.defaultdict(list)
    for each in found:
        what = {"nan": "First NaN", "inf": "First Inf", "all_zero": "All zero"}[each.kind]
        where = f"{each.name} of call {each.call}"
        if each.id is not None:
            where = f"dispatch {each.id}, {each.name}{f', {each.location}' * bool(each.location)}"
        extent = f": {each.count:,}, the first at {each.position}" * (each.position is not None)
        lines[f"{what}: {where}{extent}", each.source_line].append(each.side)
    if lines:
        screen.heading("Health")
    for (text, source), seen in lines.items():
        side = " (both sides)" if len(seen) > 1 else f" ({seen[0]} side)"
        screen.line(text + side * sides)
        if source:
            screen.line(f"  {clipped(source, 110)}")


def _output(output: OutputReport) -> list[str]:
    d = output.difference
    status = "identical" if d.identical else "close" if d.within_tolerance else "DIFFERS"
    context = f"context {output.context} " * bool(output.context)
    start = [f"{context}call {output.call} {output.name}", d.type, status]
    if d.identical or d.problem:
        return start + [""] * 5
    counts = (("NaN", d.nans), ("Inf", d.infinities))
    moved = "".join(f", {what} {a:,} to {b:,}" for what, (a, b) in counts if a != b)
    return [
        *start,
        f"{number(d.max_abs_error)} at {d.position or []}",
        number(d.relative_l2),
        f"{d.max_ulps:,}" if d.max_ulps is not None and d.max_ulps < 1e6 else number(d.max_ulps),
        "-" if d.cosine is None else f"{d.cosine:.6f}",
        phrases.share(d.mismatched_share) + moved,
    ]


def _dispatches(screen: Screen, report: Report) -> None:
    entries = report.dispatches
    if not entries:
        return
    counts = collections.Counter(entry.status for entry in entries)
    listed = ", ".join(f"{counts[each]:,} {each}" for each in get_args(Status) if counts[each])
    screen.heading("Dispatches", f"{len(entries):,}: {listed}")
    errors = {entry.id: _error(entry) for entry in entries}
    differing = [e for e in entries if e.status not in ("identical", "unpaired")]
    if not differing:
        return
    beyond = next((e for e in differing if e.status != "close"), None)
    marks = {max(differing, key=lambda e: errors[e.id]).id: "largest"}
    marks |= {differing[0].id: "first to differ"} | ({beyond.id: "drift starts"} if beyond else {})
    screen.table(
        [[marks[at], str(at), number(errors[at]), entries[at].name] for at in sorted(marks)],
        ("", "id", "rel L2", "kernel"),
    )
    if len(entries) > _LISTED:
        bars = _bars(list(errors.values()))
        screen.line(
            f"0 {bars} {len(entries) - 1}  rel L2 by id, from {_BARS[0]} 1e-7 to {_BARS[-1]} 1"
        )


def _error(entry: DispatchReport) -> float:
    d = entry.difference
    if d is None or entry.status == "unpaired":
        return 0.0
    return math.inf if math.isinf(d.max_abs_error) else d.relative_l2


def _bars(errors: list[float]) -> str:
    columns = min(len(errors), _BAR_COLUMNS)
    edges = [at * len(errors) // columns for at in range(columns + 1)]
    peaks = (max(errors[start:stop]) for start, stop in itertools.pairwise(edges))
    top = len(_BARS) - 1
    return "".join(
        _BARS[round(min(top, max(0, top + math.log10(peak))))] if peak else " " for peak in peaks
    )


def _culprit(screen: Screen, report: Report, kernel: KernelReport) -> None:
    entry = report.dispatches[kernel.shown]
    runs = f"dispatch{'es' * (len(kernel.ids) > 1)} {phrases.ids(kernel.ids)}"
    screen.heading("Culprit", f"{kernel.name} ({runs})", "red")
    if kernel.location:
        screen.line(f"{kernel.location}  {clipped(kernel.source_line or '', 100)}", "cyan")
    measured = entry.own_error or entry.difference
    narrow = kernel.accumulates_in not in (None, "f32", "f64", "cf64", "cf128")
    own = f"Its own {phrases.difference(measured)}." if measured and not measured.problem else ""
    for line in (
        own + f" It accumulates in {kernel.accumulates_in}." * narrow,
        entry.explanation,
        phrases.referee(kernel.referee),
    ):
        if line:
            screen.line(line)
    rows = [
        [str(each.position), each.recorded or "-", each.replayed or "-", each.referee or "-"]
        for each in kernel.worst_elements[:_LISTED]
    ]
    if rows:
        screen.table(rows, ("worst at", "recorded", "replayed", "referee"))


def _brief(report: Report, kernel: KernelReport) -> str:
    entry = report.dispatches[kernel.shown]
    place = ", ".join(filter(None, (f"dispatch {phrases.ids(kernel.ids)}", kernel.location)))
    side = f", wrong side: {entry.wrong_side}" * bool(entry.wrong_side)
    return f"{kernel.name} ({place}){side}"
