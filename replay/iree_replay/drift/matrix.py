"""Many bundles on many devices, as plain data. Field names are the keys of the JSON report."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from iree_replay.drift.findings import (
    EXIT_CODES,
    SCHEMA,
    Data,
    Difference,
    Report,
    Side,
    Verdict,
    worst_exit_code,
)
from iree_replay.drift.plural import count
from iree_replay.errors import (
    CompileError,
    DamagedBundleError,
    DeviceError,
    Error,
    ProgramError,
    UsageError,
)

CellVerdict: TypeAlias = Verdict | Literal["error"]
Change: TypeAlias = Literal["same", "fixed", "better", "worse", "new"]
ErrorKind: TypeAlias = Literal["input", "compile", "device", "program", "damage", "other"]

# From best to worst, as the exit codes rank.
VERDICTS: tuple[CellVerdict, ...] = ("match", "incomplete", "drift", "failed", "error")
# Subclasses come first.
_ERRORS: dict[type[Error], tuple[ErrorKind, CellVerdict]] = {
    CompileError: ("compile", "error"),
    DeviceError: ("device", "error"),
    UsageError: ("input", "error"),
    ProgramError: ("program", "failed"),
    DamagedBundleError: ("damage", "incomplete"),
    Error: ("other", "error"),
}
# The fields of a `Side` that may explain a difference, with their labels.
SETTINGS = {
    "device": "Device",
    "device_name": "Device name",
    "driver_version": "Driver",
    "backend": "Backend",
    "compiler": "Compiler",
    "runtime": "Runtime",
    "compile_flags": "Compile flags",
    "runtime_flags": "Runtime flags",
    "cpu": "CPU",
    "system": "System",
}


@dataclass(frozen=True)
class Cell(Data):
    """One bundle on one device. Where there is no report, `summary` is the error."""

    bundle: str
    # The path below the folder that was given, which stays the same when the archive moves.
    name: str
    device: str
    verdict: CellVerdict
    summary: str
    worst: Difference | None = None
    guilty_kernels: list[str] = field(default_factory=list)
    worker: str | None = None
    # What prevented a report.
    error_kind: ErrorKind | None = None
    # These two are None without a baseline.
    change: Change | None = None
    change_reason: str | None = None
    report: Report | None = field(default=None, repr=False)

    @property
    def known(self) -> bool:
        """Whether it does not match, and the baseline excuses that."""
        return self.verdict != "match" and self.change in ("same", "better")

    @property
    def exit_code(self) -> int:
        return 0 if self.known else EXIT_CODES[self.verdict]


@dataclass(frozen=True)
class NotRun(Data):
    """A cell that the baseline has and this run has not."""

    bundle: str
    name: str
    device: str


@dataclass(frozen=True)
class Setting(Data):
    """The distinct values of one field of `Side`: in the recordings, and on each device."""

    name: str
    recorded: list[str]
    replayed: dict[str, list[str]]

    @property
    def label(self) -> str:
        return SETTINGS[self.name]


@dataclass(frozen=True)
class Matrix(Data):
    """The result of a run of several cells. `formats/report.schema.json` describes each field."""

    schema: int
    verdict: CellVerdict
    summary: str
    exit_code: int
    devices: list[str]
    environments: list[Setting]
    baseline: str | None
    not_run: list[NotRun]
    # Bundle by bundle, each on all of `devices` in order.
    cells: list[Cell] = field(repr=False)

    @property
    def rows(self) -> list[list[Cell]]:
        width = len(self.devices)
        return [self.cells[start : start + width] for start in range(0, len(self.cells), width)]


def cell_of(report: Report, bundle: str, name: str, device: str, worker: str | None = None) -> Cell:
    measured = [output.difference for output in report.outputs]
    # Expected outputs come from elsewhere, so a small distance from them is no drift.
    measured += [e.difference for e in report.expected if not e.difference.within_tolerance]
    measured += [entry.difference for entry in report.dispatches if entry.difference]
    worst = max(measured, key=lambda d: (not d.within_tolerance, d.scaled_error), default=None)
    kernels = [kernel.name for kernel in report.kernels]
    return Cell(
        bundle, name, device, report.verdict, report.summary, worst, kernels, worker, report=report
    )


def error_cell(
    error: Error, bundle: str, name: str, device: str, worker: str | None = None
) -> Cell:
    kind, verdict = next(found for type_, found in _ERRORS.items() if isinstance(error, type_))
    return Cell(bundle, name, device, verdict, str(error), worker=worker, error_kind=kind)


def matrix_of(
    cells: list[Cell], baseline: str | None = None, not_run: Sequence[NotRun] = ()
) -> Matrix:
    devices = list(dict.fromkeys(cell.device for cell in cells))
    return Matrix(
        SCHEMA,
        max((cell.verdict for cell in cells), key=VERDICTS.index),
        _summary(cells) + _against_baseline(cells, not_run) * (baseline is not None),
        worst_exit_code([cell.exit_code for cell in cells]),
        devices,
        _differing_settings(cells, devices),
        baseline,
        list(not_run),
        cells,
    )


def as_matrix(result: Report | Matrix) -> Matrix:
    """A single report is a matrix of one cell."""
    if isinstance(result, Matrix):
        return result
    bundle = result.recorded.bundle or ""
    return matrix_of([cell_of(result, bundle, bundle, result.replayed.device)])


def as_report(matrix: Matrix) -> Report | None:
    """The report of a matrix of one cell, with notes of what only the cell knows."""
    (cell,) = matrix.cells
    if cell.report is None:
        return None
    change = "known" if cell.known and cell.change == "same" else cell.change
    notes = [f"Against the baseline: {change} ({cell.change_reason})."] * bool(change)
    notes += [f"Replayed by the Dask worker {cell.worker}."] * bool(cell.worker)
    return dataclasses.replace(cell.report, notes=notes + cell.report.notes)


def setting(side: Side, name: str) -> str:
    value = side[name]
    if name == "device_name" and side.software:
        return f"{value} (software)"
    return " ".join(value) if isinstance(value, list) else value or ""


def _summary(cells: list[Cell]) -> str:
    verdicts = collections.Counter(cell.verdict for cell in cells)
    words = {"error": "could not start"}
    counts = ", ".join(f"{verdicts[v]:,} {words.get(v, v)}" for v in VERDICTS if verdicts[v])
    return f"{count(len(cells), 'cell')}: {counts}."


def _against_baseline(cells: list[Cell], not_run: Sequence[NotRun]) -> str:
    changes = {
        "worse": sum(cell.change == "worse" for cell in cells),
        "new and failing": sum(cell.change == "new" and cell.verdict != "match" for cell in cells),
        "fixed": sum(cell.change == "fixed" for cell in cells),
        "known": sum(cell.known for cell in cells),
        "not run": len(not_run),
    }
    listed = ", ".join(f"{number:,} {word}" for word, number in changes.items() if number)
    return f" Against the baseline: {listed or 'nothing is worse'}."


def _differing_settings(cells: list[Cell], devices: list[str]) -> list[Setting]:
    reports = [(cell.device, cell.report) for cell in cells if cell.report]
    found = []
    for name in SETTINGS:
        if any(setting(r.recorded, name) != setting(r.replayed, name) for _, r in reports):
            replayed = {
                device: _distinct((r.replayed for on, r in reports if on == device), name)
                for device in devices
            }
            found.append(Setting(name, _distinct((r.recorded for _, r in reports), name), replayed))
    return found


def _distinct(sides: Iterable[Side], name: str) -> list[str]:
    return list(dict.fromkeys(setting(side, name) for side in sides))
