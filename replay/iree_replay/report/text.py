"""Lines for a terminal, in which no name from a bundle can act as a control sequence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TextIO

import click


def printable(text: str) -> str:
    """Spells out every character that a terminal would act on, line breaks too."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def write_error(error: BaseException) -> None:
    """To stderr. A message keeps its own line breaks."""
    click.echo("error: " + "\n".join(map(printable, str(error).split("\n"))), err=True)


def size(length: int) -> str:
    unit = min(4, (len(str(length)) - 1) // 3)
    return f"{length / 1000**unit:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[unit]}"


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


class Screen:
    """Colours are dropped where the stream is no terminal."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._blank = stream, True

    def heading(self, title: str, text: str = "", colour: str | None = None) -> None:
        if not self._blank:
            click.echo(file=self._stream)
        self._echo(f"{click.style(printable(title), colour, bold=True)}  {printable(text)}")

    def line(self, text: str, colour: str | None = None) -> None:
        self._echo(f"  {click.style(printable(text), colour) if colour else printable(text)}")

    def section(self, title: str, lines: Sequence[str], limit: int | None = None) -> None:
        if lines:
            self.heading(title)
            for line in lines[:limit]:
                self.line(line)
            self.more(len(lines) - len(lines[:limit]))

    def more(self, hidden: int, advice: str = "--json lists all") -> None:
        if hidden > 0:
            self._echo(click.style(f"  and {hidden:,} more; {advice}", dim=True))

    def table(self, rows: Sequence[Sequence[str]], header: Sequence[str] = ()) -> None:
        cells = [list(map(printable, row)) for row in ([header] if header else []) + list(rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for number, row in enumerate(cells):
            text = "  ".join(map(str.ljust, row, widths)).rstrip()
            self._echo(f"  {click.style(text, dim=True) if header and not number else text}")

    def _echo(self, text: str) -> None:
        self._blank = False
        click.echo(text.rstrip(), file=self._stream)
