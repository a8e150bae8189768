"""Flagfiles: a command line kept in a file, one flag a line.

Every command line passes through here, so this module imports nothing heavy.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from iree_replay.errors import UsageError

MAX_DEPTH = 16

_FLAG = re.compile(r"(?P<name>--?\w[\w.-]*)\s*(?:=\s*(?P<value>.*))?")


def expand_flagfiles(arguments: Sequence[str]) -> list[str]:
    """Replaces each `--flagfile=F` and `--flagfile F` with the flags in F."""
    expanded: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if argument == "--":
            # What follows is another program's command line.
            expanded += [argument, *remaining]
        elif name == "--flagfile":
            expanded += read_flagfile(value if equals else next(remaining, ""))
        else:
            expanded.append(argument)
    return expanded


def read_flagfile(path: str | Path) -> list[str]:
    """The flags in a file, with those of the flagfiles that it names in their places."""
    return _read(str(path), parents=())


def _read(path: str, parents: tuple[Path, ...]) -> list[str]:
    lines = _lines(path)
    identity = Path(path).resolve()
    if identity in parents:
        raise UsageError(f"flagfile {path} includes itself; remove that --flagfile line")
    if len(parents) == MAX_DEPTH:
        raise UsageError(f"flagfile {path} is nested too deeply; the limit is {MAX_DEPTH} files")

    flags: list[str] = []
    for number, line in enumerate(map(str.strip, lines), start=1):
        if not line or line.startswith(("#", "//")):
            continue
        match = _FLAG.fullmatch(_unquote(line))
        if match is None:
            raise UsageError(
                f"{path}:{number}: {line[:60]!r} is not a flag; write one --name=value a line"
            )
        name, value = match["name"], match["value"]
        if name == "--flagfile":
            flags += _read(_unquote(value or ""), (*parents, identity))
        else:
            flags.append(name if value is None else f"{name}={_unquote(value)}")
    return flags


def _lines(path: str) -> list[str]:
    if not path or "\0" in path:
        raise UsageError("--flagfile needs a file name, as in --flagfile=run.flags")
    try:
        return Path(path).read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise UsageError(f"cannot read flagfile {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"flagfile {path} is not UTF-8 text; save it as UTF-8") from error


def _unquote(text: str) -> str:
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1] if quoted else text
