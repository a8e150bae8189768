"""Lists what programs may rely on, one fact a line: Python names, flags and JSON keys.

    python -m tools.interface > formats/interface.txt

The tests fail if a line of that file is no longer true, so lines may only be added.
"""

from __future__ import annotations

import dataclasses
import inspect
import typing
from collections.abc import Iterator

import click

import iree_replay
from iree_replay.bundle.recover import Recovery
from iree_replay.bundle.verify import Verification
from iree_replay.cli.main import COMMANDS, cli
from iree_replay.drift.contents import Contents, DispatchDetail
from iree_replay.drift.extraction import Extraction
from iree_replay.drift.findings import Report
from iree_replay.drift.inventory import Inventory
from iree_replay.drift.matrix import Matrix
from iree_replay.drift.timings import Benchmark

_RESULTS = {
    "report": Report,
    "matrix": Matrix,
    "show": Contents,
    "show-dispatch": DispatchDetail,
    "extract": Extraction,
    "bench": Benchmark,
    "verify": Verification,
    "recover": Recovery,
    "devices": Inventory,
}


def interface() -> list[str]:
    lines = [line for name in iree_replay.__all__ for line in _python(name)]
    for name in COMMANDS:
        for option in cli.get_command(click.Context(cli), name).params:
            flags = [flag for flag in option.opts if flag.startswith("-")]
            lines += [f"command {name} {flag}" for flag in flags]
            choices = getattr(option.type, "choices", ())
            lines += [f"command {name} {flags[0]}={choice}" for choice in choices]
    listed: set[type] = set()
    return lines + [line for name, kind in _RESULTS.items() for line in _keys(name, kind, listed)]


def _python(name: str) -> Iterator[str]:
    value = getattr(iree_replay, name)
    yield f"python {name}"
    if inspect.isfunction(value) or name in ("Recorder", "LiveComparison"):
        yield from _parameters(name, value)
    if inspect.isclass(value) and issubclass(value, Exception):
        yield f"python {name} is a {value.__base__.__name__}"
    elif inspect.isclass(value):
        members = {*dir(value), *inspect.get_annotations(value)}
        for member in sorted(each for each in members if not each.startswith("_")):
            yield f"python {name}.{member}"
            if inspect.isfunction(method := getattr(value, member, None)):
                yield from _parameters(f"{name}.{member}", method)


def _parameters(name: str, function: typing.Any) -> Iterator[str]:
    found = [
        each for each in inspect.signature(function).parameters.values() if each.name != "self"
    ]
    for position, each in enumerate(found):
        place = "*" if each.kind == each.KEYWORD_ONLY else position
        default = "" if each.default is each.empty else f"={each.default!r}"
        yield f"python {name}({place}: {each.name}{default})"


def _keys(path: str, kind: typing.Any, listed: set[type]) -> Iterator[str]:
    """An object that stands in several places has its keys listed at the first."""
    if dataclasses.is_dataclass(kind) and kind not in listed:
        listed.add(kind)
        for key, inner in typing.get_type_hints(kind).items():
            yield f"json {path}.{key}"
            yield from _keys(f"{path}.{key}", inner, listed)
    for inner in typing.get_args(kind):
        yield from _keys(path, inner, listed)


if __name__ == "__main__":
    print(*interface(), sep="\n")
