"""What `extract` prints, and the text that it writes for a bug report."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from iree_replay.drift.extraction import Extraction
from iree_replay.drift.findings import Report
from iree_replay.report import markdown, phrases
from iree_replay.report.text import Screen

_EXPECTS = {
    "recorded": "the recorded side's values",
    "replayed": "the replayed side's values",
    "referee": "the referee's values",
    "stored": "the expected outputs stored in the bundle",
    None: "only that the program does not fail",
}


def write(made: Extraction, stream: TextIO) -> None:
    screen = Screen(stream)
    screen.heading("Extracted", f"{_subject(made)}, into {made.folder}")
    screen.line(_method(made))
    if made.fails:
        screen.line("It was tried here, and shows the fault.")
    for warning in made.warnings:
        screen.line(f"warning: {warning}", "yellow")
    screen.heading("Next", f"sh {shlex.quote(str(Path(made.folder, 'run.sh')))}")


def write_readme(made: Extraction, report: Report, stream: TextIO) -> None:
    stream.write("\n\n".join(filter(None, _readme(made, report))) + "\n")


def _readme(made: Extraction, report: Report) -> Iterator[str]:
    title = {"match": "A check of", "failed": "Failure in"}.get(report.verdict, "Wrong result from")
    yield f"## {markdown.escaped(f'{title} {_subject(made)}, on {made.device}')}"
    yield markdown.escaped(report.summary)
    yield markdown.bullets(phrases.findings(report) + phrases.differing_outputs(report))
    yield "### To reproduce"
    yield markdown.fenced("sh run.sh", "sh")
    yield (
        "The script needs `iree-compile` and `iree-run-module` on the `PATH`. It fails while the "
        f"fault is there, and passes once it is gone. {markdown.escaped(_method(made))}"
    )
    yield markdown.bullets(made.warnings)
    guilty = [each for each in report.kernels if made.dispatch in (None, *each.ids)]
    for kernel in guilty[:1]:
        yield from markdown.culprit(report, kernel)
    yield from markdown.environments(report)


def _subject(made: Extraction) -> str:
    what = f"call {made.call}" if made.dispatch is None else f"dispatch {made.dispatch}"
    return f"{what}, {made.name}"


def _method(made: Extraction) -> str:
    return (
        f"It runs the {made.side} side's build on {made.device}, and expects "
        f"{_EXPECTS[made.expected_from]}."
    )
