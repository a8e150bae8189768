"""Where a command's result and its progress go."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import click

from iree_replay.cli import shared
from iree_replay.errors import UsageError, WriteError
from iree_replay.report.text import printable

_SLOW_STEPS = ("Compiling", "Building", "Cell ")


@dataclass(frozen=True)
class Reporting:
    # Each format, named as its module in `report/` is, with its file.
    files: dict[str, str]

    @property
    def owns_stdout(self) -> bool:
        return "-" in self.files.values()

    def write(
        self, result: Any, terminal: Callable[[Any, TextIO], None] | None = None, **instead: Any
    ) -> None:
        """`instead` gives a format, by its name, another result to write."""
        problems = []
        for name, path in self.files.items():
            write = importlib.import_module(f"iree_replay.report.{name}").write
            try:
                with click.open_file(path, "w", encoding="utf-8", errors="replace") as stream:
                    write(instead.get(name, result), stream)
                    stream.flush()
            except OSError as error:
                problems.append(f"cannot write {path}: {error.strerror}")
        # Last, since whoever reads it may close the pipe, as `head` does.
        if terminal is not None and not self.owns_stdout:
            terminal(result, sys.stdout)
        if problems:
            raise WriteError("\n".join(problems))


def _reporting(
    json: str | None, html: str | None = None, junit: str | None = None, markdown: str | None = None
) -> Reporting:
    """Checks the files now, so that no long run ends in a report that cannot be written."""
    given = {"json": json, "html": html, "junit": junit, "markdown": markdown}
    files = {name: path for name, path in given.items() if path is not None}
    options = click.get_current_context().params
    named = (
        each
        for value in options.values()
        for each in (value if isinstance(value, tuple) else [value])
    )
    taken = {os.path.realpath(each) for each in named if isinstance(each, Path)}
    # The JSON may take the baseline's place, to renew it.
    baseline = options.get("baseline")
    if json and baseline and os.path.realpath(baseline) == os.path.realpath(json):
        taken.remove(os.path.realpath(json))
    for name, text in files.items():
        path = Path(text)
        if os.path.realpath(path) in taken:
            raise UsageError(f"--{name} {text} is also used for something else; name another file")
        taken.add(os.path.realpath(path))
        if path.suffix.lower() == ".ireebundle":
            raise UsageError(f"--{name} writes a report, and {text} names a bundle; change it")
        if text != "-" and (path.is_dir() or not path.parent.is_dir()):
            raise UsageError(f"cannot write {path}; name a file in a folder that exists")
        if text != "-" and path.is_file() and not options["force"]:
            raise UsageError(f"{path} already exists; give --force to overwrite it")
    return Reporting(files)


_JSON = click.option(
    "--json", type=shared.FILE_NAME, metavar="FILE", help="Write the result as JSON; - for stdout."
)
json_option = shared.group(_reporting, _JSON)
format_options = shared.group(
    _reporting,
    _JSON,
    click.option(
        "--html", type=shared.FILE_NAME, metavar="FILE", help="Write a self-contained page."
    ),
    click.option(
        "--junit",
        type=shared.FILE_NAME,
        metavar="FILE",
        help="Write JUnit XML, one test case a cell.",
    ),
    click.option(
        "--markdown",
        type=shared.FILE_NAME,
        metavar="FILE",
        help="Write Markdown for an issue or a job summary.",
    ),
)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal. A log gets a line for each step that may take long."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status("Starting") as status:
            yield lambda text: status.update(Text(printable(text)))
    else:
        yield (
            lambda text: (
                click.echo(printable(text), err=True) if text.startswith(_SLOW_STEPS) else None
            )
        )
