"""What a comparison found, as plain data. Field names are the keys of the JSON report."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Verdict: TypeAlias = Literal["match", "drift", "failed", "incomplete"]
Status: TypeAlias = Literal["identical", "close", "introduced", "inherited", "differs", "unpaired"]
SideName: TypeAlias = Literal["recorded", "replayed"]
WrongSide: TypeAlias = Literal["recorded", "replayed", "both"]

SCHEMA = 1
EXIT_CODES = {"match": 0, "drift": 1, "error": 2, "failed": 3, "incomplete": 4}


def worst_exit_code(codes: list[int]) -> int:
    return next((code for code in (2, 3, 1, 4) if code in codes), 0)


def plain(value: Any) -> Any:
    """As strict JSON holds it: a number that is not finite becomes None."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return {name: plain(getattr(value, name)) for name in value.__dataclass_fields__}


class Data:
    """Fields can be read as attributes, or by key as in the JSON."""

    __slots__ = ()

    def __getitem__(self, key: str) -> Any:
        if key not in {each.name for each in dataclasses.fields(self)}:  # type: ignore[arg-type]
            raise KeyError(key)
        return getattr(self, key)

    def to_dict(self) -> dict[str, Any]:
        """The same data as `--json` writes."""
        data: dict[str, Any] = plain(self)
        return data


@dataclass(frozen=True, slots=True)
class Difference(Data):
    """How two tensors differ. An error is infinite where a NaN or an infinity has moved."""

    type: str
    identical: bool = True
    within_tolerance: bool = True
    max_abs_error: float = 0.0
    position: list[int] | None = None
    relative_l2: float = 0.0
    max_ulps: int | None = 0
    cosine: float | None = 1.0
    mismatched: int | None = 0
    mismatched_share: float | None = 0.0
    # The largest error over its element's magnitude or, if that is smaller, the tensor's.
    scaled_error: float = 0.0
    # What the default tolerance allows of `scaled_error`. None under any other.
    tolerance: float | None = None
    # Counts on the first side, then on the second.
    nans: tuple[int, int] = (0, 0)
    infinities: tuple[int, int] = (0, 0)
    undefined: int = 0
    # Whether this is worked out from statistics, for want of the tensors.
    estimated: bool = False
    problem: str | None = None


@dataclass(frozen=True, slots=True)
class DispatchReport(Data):
    id: int
    name: str
    location: str | None
    scope: str
    context: int
    call: int | None
    site: int
    occurrence: int
    status: Status
    max_abs_error: float | None = None
    wrong_side: WrongSide | None = None
    reproduces_alone: bool | None = None
    replayed_id: int | None = None
    # Of the result that differs most: in the program, and with the kernel on equal inputs.
    difference: Difference | None = None
    own_error: Difference | None = None
    # How many times larger the relative error is in its results than in its operands.
    gain: float | None = None
    explanation: str | None = None
    # The id in `replayed_only` of the guilty dispatch, if this one is a culprit in its place.
    stands_for: int | None = None


@dataclass(frozen=True)
class OutputReport(Data):
    context: int
    call: int
    function: str
    # Such as `result 0` or `argument 1`.
    name: str
    difference: Difference


@dataclass(frozen=True)
class Element(Data):
    """Values are text, since JSON has no NaN and rounds large integers."""

    position: list[int]
    recorded: str
    replayed: str
    referee: str | None


@dataclass(frozen=True)
class RefereeReport(Data):
    """Each side's distance from a third computation, or the reason there is none."""

    method: str | None = None
    recorded: Difference | None = None
    replayed: Difference | None = None
    problem: str | None = None


@dataclass(frozen=True)
class ErrorMap(Data):
    """The largest scaled error in each cell of a grid over the tensor, seen as a matrix."""

    rows: int
    columns: int
    cells: list[list[float]]
    # Elements by decade of scaled error: equal, below 1e-8, below 1e-7, ..., 1 or more.
    histogram: list[int]


@dataclass(frozen=True)
class KernelReport(Data):
    """A guilty kernel with all its guilty executions. The evidence is that of `shown`."""

    name: str
    ids: list[int]
    shown: int
    location: str | None
    source_line: str | None
    ir: str | None
    accumulates_in: str | None
    referee: RefereeReport
    worst_elements: list[Element]
    error_map: ErrorMap | None


@dataclass(frozen=True)
class HealthReport(Data):
    """Where something first appears: in a dispatch's result or, if `id` is None, in an output."""

    side: SideName
    kind: Literal["nan", "inf", "all_zero"]
    id: int | None
    name: str
    call: int | None
    location: str | None = None
    source_line: str | None = None
    position: list[int] | None = None
    count: int = 0


@dataclass(frozen=True)
class FlakyReport(Data):
    """The first dispatch, or else output, that was not the same in a later run."""

    side: SideName
    id: int | None
    name: str
    call: int | None
    location: str | None
    run: int
    within_tolerance: bool


@dataclass(frozen=True)
class Failure(Data):
    side: SideName
    status: str
    message: str
    scope: str | None = None
    last_finished: int | None = None
    last_finished_name: str | None = None
    in_flight: int | None = None
    in_flight_name: str | None = None
    # Whether dispatches after `last_finished` may have finished and been lost in a buffer.
    maybe_lost: bool = False


@dataclass(frozen=True)
class Skipped(Data):
    what: str
    reason: str
    # Whether a verdict of `match` is out of the question for it.
    blocking: bool = False


@dataclass(frozen=True)
class Side(Data):
    bundle: str | None
    title: str
    created: str
    device: str
    device_name: str
    driver_version: str
    software: bool
    backend: str
    compiler: str
    runtime: str
    compile_flags: list[str]
    runtime_flags: list[str]
    capture: str
    cpu: str
    system: str


@dataclass(frozen=True)
class Report(Data):
    """The result of `replay` or `diff`. `formats/report.schema.json` describes each field."""

    schema: int
    verdict: Verdict
    summary: str
    outputs_match: bool
    expected_match: bool | None
    tracing_changed_result: bool | None
    culprits: list[int]
    amplifiers: list[int]
    health: list[HealthReport]
    not_compared: list[Skipped]
    recorded: Side
    replayed: Side
    tolerance: str
    passing_atol: float | None
    outputs: list[OutputReport]
    expected: list[OutputReport]
    kernels: list[KernelReport]
    flaky: list[FlakyReport]
    failures: list[Failure]
    notes: list[str]
    next_commands: list[str]
    dispatches: list[DispatchReport] = field(repr=False)
    # The dispatches that only the second side has, by that side's ids.
    replayed_only: list[DispatchReport] = field(repr=False)
