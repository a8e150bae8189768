"""What is in one bundle, as plain data. Field names are the keys of `show --json`."""

from __future__ import annotations

from dataclasses import dataclass, field

from iree_replay.drift.findings import (
    SCHEMA,
    Data,
    Failure,
    FlakyReport,
    HealthReport,
    OutputReport,
    Side,
)


@dataclass(frozen=True, slots=True)
class Statistics(Data):
    """All but the counts describe the finite elements. Moments are None where not worked out."""

    minimum: float
    maximum: float
    mean: float | None
    rms: float | None
    nans: int
    infinities: int


@dataclass(frozen=True, slots=True)
class ValueEntry(Data):
    """A tensor has `statistics`, a number its `value`, and a list its `items`."""

    type: str
    statistics: Statistics | None = None
    kept: bool = True
    value: str | None = None
    items: list[ValueEntry] | None = None


@dataclass(frozen=True, slots=True)
class DispatchEntry(Data):
    id: int
    name: str
    location: str | None
    scope: str
    context: int
    call: int | None
    site: int
    occurrence: int
    # None where they were not traced.
    operands: list[ValueEntry] | None
    results: list[ValueEntry] | None
    scalars: list[int]


@dataclass(frozen=True, slots=True)
class ScopeEntry(Data):
    scope: str
    context: int
    call: int | None
    label: str
    function: str
    dispatches: int
    seconds: float | None
    finished: bool
    error: str | None
    arguments: list[ValueEntry]
    results: list[ValueEntry]
    changed_arguments: list[int]


@dataclass(frozen=True)
class ProgramEntry(Data):
    name: str
    file_name: str
    has_source: bool
    kernels: int | None
    sites: int | None


@dataclass(frozen=True)
class WeightsEntry(Data):
    scope: str
    count: int
    bytes: int
    embedded: bool
    path: str | None


@dataclass(frozen=True)
class Contents(Data):
    """`scopes` and `dispatches` list only the first few, unless all were asked for."""

    schema: int
    status: str
    size: int
    title: str
    notes: str
    labels: list[str]
    environment: Side
    programs: list[ProgramEntry]
    parameters: list[WeightsEntry]
    passes: list[str]
    scope_count: int
    call_count: int
    dispatch_count: int
    health: list[HealthReport]
    failure: Failure | None
    damage: list[str]
    # What the bundle cannot do, and how to get more.
    limits: list[str]
    scopes: list[ScopeEntry] = field(repr=False)
    dispatches: list[DispatchEntry] = field(repr=False)
    # These take a look at every call, so a summary leaves them out.
    expected_match: bool | None = None
    expected: list[OutputReport] = field(default_factory=list)
    tracing_changed_result: bool | None = None
    flaky: list[FlakyReport] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        """That of the command that made the bundle."""
        if self.status in ("failed", "crashed", "timeout"):
            return 3
        if self.expected_match is False or not all(each.within_tolerance for each in self.flaky):
            return 1
        return 4 if self.damage or self.status not in ("complete", "prepared") else 0


@dataclass(frozen=True)
class DispatchDetail(Data):
    dispatch: DispatchEntry
    source_line: str | None
    ir: str | None
    schema: int = SCHEMA
