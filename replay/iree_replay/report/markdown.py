"""GitHub's Markdown, for an issue or a job summary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from iree_replay.drift.findings import KernelReport, Report
from iree_replay.drift.matrix import SETTINGS, Cell, Matrix, setting
from iree_replay.report import phrases
from iree_replay.report.text import printable

# An issue holds 65,536 characters, and a job summary 1 MiB.
_MAX_KERNELS, _MAX_IR, _MAX_ROWS, _MAX_BULLETS = 4, 10_000, 200, 50
# An underscore inside a word is no emphasis, and kernels' names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+]")


def write(report: Report | Matrix, stream: TextIO) -> None:
    blocks = _matrix(report) if isinstance(report, Matrix) else _report(report)
    stream.write("\n\n".join(filter(None, blocks)) + "\n")


def _report(report: Report) -> Iterator[str]:
    subject = report.recorded.title or report.recorded.bundle or ""
    device = report.replayed.device
    yield f"## {report.verdict.capitalize()}: {escaped(subject)} on {escaped(device)}"
    yield escaped(report.summary)
    yield bullets(
        phrases.findings(report) + phrases.differing_outputs(report) + phrases.gaps(report)
    )
    for kernel in report.kernels[:_MAX_KERNELS]:
        yield from culprit(report, kernel)
    if others := report.kernels[_MAX_KERNELS:]:
        yield "### Other culprits"
        yield bullets(f"{kernel.name}, dispatch {phrases.ids(kernel.ids)}" for kernel in others)
    if report.next_commands:
        yield "### Next"
        yield fenced("\n".join(report.next_commands), "sh")
    yield from environments(report)


def environments(report: Report) -> Iterator[str]:
    sides = report.recorded, report.replayed
    yield "### Environments"
    rows = ([label, *(setting(side, name) for side in sides)] for name, label in SETTINGS.items())
    yield _table(["", "Recorded", "Replayed"], (map(escaped, row) for row in rows if any(row[1:])))
    yield f"Tolerance: {escaped(report.tolerance)}."


def culprit(report: Report, kernel: KernelReport) -> Iterator[str]:
    yield f"### Culprit: {escaped(kernel.name)}"
    if kernel.source_line:
        yield fenced(kernel.source_line, "mlir")
    yield bullets(phrases.guilt(report, kernel))
    if kernel.worst_elements:
        rows = ((str(e.position), e.recorded, e.replayed, e.referee) for e in kernel.worst_elements)
        header = ["Position", "Recorded", "Replayed", "Referee"]
        yield _table(header, ([escaped(value or "") for value in row] for row in rows))
    if kernel.ir:
        yield "<details><summary>The kernel's IR</summary>"
        yield fenced(kernel.ir[:_MAX_IR] + "\n// (cut short)" * (len(kernel.ir) > _MAX_IR), "mlir")
        yield "</details>"


def _matrix(matrix: Matrix) -> Iterator[str]:
    yield f"## {escaped(matrix.summary)}"
    yield bullets(phrases.changes(matrix))
    rows = [row for _, row in phrases.worst_first(matrix)]
    devices = list(map(escaped, matrix.devices))
    lines = ([escaped(row[0].name), *map(_cell, row)] for row in rows[:_MAX_ROWS])
    yield _table(["Bundle", *devices], lines)
    if len(rows) > _MAX_ROWS:
        yield f"The worst {_MAX_ROWS} of {len(rows):,} bundles."
    if matrix.environments:
        yield "### What differs between the environments"
        settings = (
            [each.label, *map(phrases.values, (each.recorded, *each.replayed.values()))]
            for each in matrix.environments
        )
        yield _table(["", "Recorded", *devices], (map(escaped, row) for row in settings))


def _cell(cell: Cell) -> str:
    verdict = f"**{cell.verdict}**" if cell.exit_code else cell.verdict
    notes = phrases.change(cell), phrases.cause(cell) * (cell.verdict != "match")
    return "<br>".join(
        [f"{verdict} {phrases.worst(cell)}".strip(), *map(escaped, filter(None, notes))]
    )


def _table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def bullets(items: Iterable[str]) -> str:
    listed = list(items)
    if (more := len(listed) - _MAX_BULLETS) > 0:
        listed[_MAX_BULLETS:] = [f"And {more:,} more, which --json lists."]
    return "\n".join(f"- {escaped(item)}" for item in listed)


def escaped(text: str) -> str:
    return "<br>".join(_MARKUP.sub(r"\\\g<0>", printable(line)) for line in text.split("\n"))


def fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join([fence + language, *map(printable, text.rstrip().split("\n")), fence])
