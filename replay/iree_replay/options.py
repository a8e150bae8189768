"""The choices a user makes, as plain data. Importing this loads no NumPy and no IREE."""

from __future__ import annotations

import fnmatch
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from iree_replay.errors import UsageError

Level: TypeAlias = Literal["full", "stats", "io"]
ParameterPolicy: TypeAlias = Literal["embed", "reference"]
Preset: TypeAlias = Literal["default", "exact", "iree", "torch"]


def check_choice(what: str, value: str, choices: object) -> None:
    if value not in get_args(choices):
        raise UsageError(f"unknown {what} {value!r}; use one of {', '.join(get_args(choices))}")


def several(given: str | Iterable[object]) -> tuple[str, ...]:
    """One item where a list is expected is a list of one; a string is not its letters."""
    single = isinstance(given, str) or not isinstance(given, Iterable)
    return (str(given),) if single else tuple(map(str, given))


def path_of(given: object, what: str) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"{what} must be a path, not a {type(given).__name__}")
    return Path(given)


def by_scope(parameters: object) -> Mapping[str, Any]:
    if not isinstance(parameters or {}, Mapping):
        raise UsageError('parameters map each scope to its weights, as in {"model": "model.irpa"}')
    return parameters if isinstance(parameters, Mapping) else {}


@dataclass(frozen=True)
class Span:
    """Ordinals from `first` to `last`, both included. A `last` of None has no end."""

    first: int = 0
    last: int | None = None

    def __contains__(self, ordinal: int) -> bool:
        return self.first <= ordinal and (self.last is None or ordinal <= self.last)

    def __str__(self) -> str:
        if self.first == self.last:
            return str(self.first)
        return f"{self.first}-{'' if self.last is None else self.last}"

    @staticmethod
    def parse(text: str) -> Span:
        """Reads `7`, `7-12` or `7-`."""
        first, dash, last = (part.strip() for part in text.partition("-"))
        try:
            span = Span(int(first), int(last) if last else None if dash else int(first))
        except ValueError:
            raise UsageError(f"{text!r} is not a range; write 7, 7-12 or 7-") from None
        if span.last is not None and span.last < span.first:
            raise UsageError(f"the range {text!r} ends before it starts")
        return span


@dataclass(frozen=True)
class Capture:
    """How much to keep of each dispatch. Filters of different kinds must all hold."""

    level: Level = "full"
    kernels: tuple[str, ...] = ()
    dispatches: tuple[Span, ...] = ()
    calls: tuple[Span, ...] = ()
    trace_operands: bool = False
    # Whether neighbouring dispatches share one trace. That saves waits, but a crash is then known
    # only to lie among them. It changes how results arrive, not what is kept.
    grouped: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        check_choice("capture level", self.level, Level)
        if self.level == "io" and (self.filtered or self.trace_operands):
            raise UsageError("capture level io traces nothing; drop the filters, or use full")
        if self.level == "stats" and self.trace_operands and not self.filtered:
            raise UsageError("capture level stats traces no operands; use full to trace each use")
        if self.grouped and (self.level != "stats" or self.filtered):
            raise UsageError("only an unfiltered capture of level stats can be grouped")

    @staticmethod
    def parse(
        level: Level,
        kernels: str | Iterable[str],
        dispatches: str | Iterable[str],
        calls: str | Iterable[str],
        trace_operands: bool,
    ) -> Capture:
        """From a user's arguments, where ranges are text, such as `3,7-12`."""
        ids, numbers = (
            tuple(Span.parse(part) for text in several(each) for part in text.split(","))
            for each in (dispatches, calls)
        )
        return Capture(level, several(kernels), ids, numbers, trace_operands)

    @property
    def filtered(self) -> bool:
        return bool(self.kernels or self.dispatches or self.calls)

    def wants_kernel(self, name: str) -> bool:
        return not self.kernels or any(
            fnmatch.fnmatchcase(name, f"*{pattern}*") for pattern in self.kernels
        )

    def wants_dispatch(self, ordinal: int) -> bool:
        return not self.dispatches or any(ordinal in span for span in self.dispatches)

    def wants_call(self, call: int | None) -> bool:
        return not self.calls or (call is not None and any(call in span for span in self.calls))

    def level_of(self, selected: bool) -> Level:
        """What to keep of one dispatch, given whether the filters select it."""
        if self.filtered:
            return "full" if selected else "stats" if self.level == "stats" else "io"
        return self.level


@dataclass(frozen=True)
class Build:
    """How to compile: flags to add or override, stored flags to drop, and whose compiler."""

    flags: tuple[str, ...] = ()
    drop_flags: tuple[str, ...] = ()
    trust_flags: bool = False
    compiler: str | None = None
    python: str | None = None
    stored_binary: bool = False


@dataclass(frozen=True)
class Tolerance:
    """How far floats may differ. Integers and booleans are always exact.

    With `atol` or `rtol`, or a preset other than `default`, an element passes within
    `atol + rtol * |recorded|`; the one not given comes from the preset, or is zero.
    """

    preset: Preset = "default"
    atol: float | None = None
    rtol: float | None = None

    def __post_init__(self) -> None:
        check_choice("tolerance", self.preset, Preset)
        for name, value in (("atol", self.atol), ("rtol", self.rtol)):
            if value is not None and not (math.isfinite(value) and value >= 0):
                raise UsageError(f"{name} must be a finite number, zero or more; got {value}")

    @property
    def adaptive(self) -> bool:
        return self == Tolerance()

    @property
    def flags(self) -> list[str]:
        """The command line's options that give this tolerance."""
        named = [f"--tolerance={self.preset}"] * (self.preset != "default")
        return named + [f"--{name}={value}" for name, value in self._bounds.items()]

    def __str__(self) -> str:
        given = [f"{name} {value:g}" for name, value in self._bounds.items()]
        named = [] if given and self.preset == "default" else [self.preset]
        return ", ".join(named + given)

    @property
    def _bounds(self) -> dict[str, float]:
        bounds = {"atol": self.atol, "rtol": self.rtol}
        return {name: value for name, value in bounds.items() if value is not None}


@dataclass(frozen=True)
class Description:
    """What the author says about a bundle."""

    title: str = ""
    notes: str = ""
    labels: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not all(isinstance(each, str) for each in (self.title, self.notes, *self.labels)):
            raise UsageError("a title, notes and labels are text; give strings")


@dataclass(frozen=True)
class Judging:
    """How to compare two runs."""

    tolerance: Tolerance = Tolerance()
    outputs_only: bool = False
    fail_fast: bool = False


@dataclass(frozen=True)
class Running:
    """Where and how to run a program's calls."""

    device: str = "local-task"
    build: Build = Build()
    # Each scope with the file that holds its weights.
    parameters: tuple[tuple[str, str], ...] = ()
    runtime_flags: tuple[str, ...] = ()
    repeat: int = 1
    timeout: float | None = None
    # Whether `parameters` are offered to many bundles, each of which takes only its own.
    shared_parameters: bool = False
    # For a whole replay, where `timeout` is for each stretch of work on the device.
    time_limit: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.device, str):
            raise UsageError("a replay runs in a process of its own; name its device by a URI")
        if self.repeat < 1:
            raise UsageError(f"cannot run {self.repeat} times; give a repeat of 1 or more")
        for name, seconds in (("timeout", self.timeout), ("time limit", self.time_limit)):
            if seconds is not None and not 0 < seconds < math.inf:
                raise UsageError(f"a {name} is a number of seconds above zero; got {seconds}")


@dataclass(frozen=True)
class Keeping:
    """What to put in a new bundle, and how to write it."""

    capture: Capture = Capture()
    description: Description = Description()
    parameter_policy: ParameterPolicy = "embed"
    unbuffered: bool = False
    force: bool = False

    def __post_init__(self) -> None:
        check_choice("parameter policy", self.parameter_policy, ParameterPolicy)


@dataclass(frozen=True)
class Invocation:
    """One call, as an `iree-run-module` command line gives it."""

    # Each is a path, or a program's bytes.
    programs: tuple[str | bytes, ...]
    sources: tuple[str, ...] = ()
    function: str | None = None
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    max_elements: int = 1024
    expected: tuple[str, ...] = ()
    # The absolute tolerance of expected outputs, by element type.
    thresholds: tuple[tuple[str, float], ...] = ()
    rtol: float = 1e-5
    print_statistics: bool = False
