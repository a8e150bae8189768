"""A matrix for the terminal: a line a bundle, then what is wrong with each cell that fails."""

from __future__ import annotations

import collections
from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from iree_replay.drift.matrix import Cell, Matrix
from iree_replay.drift.plural import count
from iree_replay.report import phrases
from iree_replay.report.terminal import COLOURS
from iree_replay.report.text import printable

_COLOURS = COLOURS | {"error": "red"}
# In a log, no name should be broken across lines.
_UNLIMITED = 10_000


def write(matrix: Matrix, stream: TextIO) -> None:
    console = Console(file=stream, width=None if stream.isatty() else _UNLIMITED)
    cells = _table("Bundle", *matrix.devices)
    for row in matrix.rows:
        cells.add_row(_text(row[0].name), *map(_cell, row))
    console.print(cells, Text(), sep="\n")
    if matrix.environments:
        settings = _table("Differs", "recorded", *matrix.devices)
        for each in matrix.environments:
            columns = each.recorded, *each.replayed.values()
            settings.add_row(each.label, *(_text(phrases.values(values)) for values in columns))
        console.print(settings, Text(), sep="\n")
    if causes := _causes(matrix):
        console.print(*causes, Text(), sep="\n", soft_wrap=True)
    summary = _text(matrix.summary, "bold red" if matrix.exit_code else "bold green")
    console.print(*map(_text, phrases.changes(matrix)), summary, sep="\n", soft_wrap=True)


def _causes(matrix: Matrix) -> list[Text]:
    # A missing device fails a whole column with one message, which is said once.
    groups = collections.defaultdict(list)
    for cell in matrix.cells:
        if cell.verdict != "match":
            groups[cell.summary if cell.report is None else id(cell)].append(cell)
    lines = []
    for cell, *others in groups.values():
        more = f" and {count(len(others), 'more cell')}" * bool(others)
        place = cell.report and cell.report.kernels and cell.report.kernels[0].location
        cause = (
            f"{phrases.cause(cell)}{f' at {place}' * bool(place)}" if cell.report else cell.summary
        )
        lines.append(
            _text(f"{cell.name} on {cell.device}{more}: ") + _verdict(cell) + _text(f": {cause}")
        )
    return lines


def _cell(cell: Cell) -> Text:
    mark = phrases.change(cell).partition(":")[0]
    culprits = cell.report and phrases.ids(cell.report.culprits)
    parts = phrases.worst(cell), culprits and f"from dispatch {culprits}", mark and f"({mark})"
    return _verdict(cell) + _text("".join(f" {part}" for part in parts if part))


def _verdict(cell: Cell) -> Text:
    return Text.assemble(
        (cell.verdict, f"{'bold ' * bool(cell.exit_code)}{_COLOURS[cell.verdict]}")
    )


def _table(*headers: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(_text(header), overflow="fold")
    return table


def _text(text: str, style: str = "") -> Text:
    return Text("\n".join(map(printable, text.split("\n"))), style)
