"""Holding a run against an earlier one, so that known faults pass and new ones do not."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from iree_replay.drift.findings import SCHEMA
from iree_replay.drift.matrix import (
    VERDICTS,
    Cell,
    CellVerdict,
    Change,
    Matrix,
    NotRun,
    matrix_of,
)
from iree_replay.errors import UsageError

# How many times larger a known error may get.
_GROWTH = 10
# An error as large as the values cannot get worse: leftover memory gives another one each time.
_WHOLLY_WRONG = 1.0


@dataclass(frozen=True)
class Findings:
    """What counts of a report."""

    # Each output and kernel that was compared, with its scaled error, or None if it is not at
    # fault. Kernels have the recording's names, which no later compiler changes.
    outputs: dict[str, float | None]
    kernels: dict[str, float | None]
    # How far the comparison got: the number of calls, and the id of the last dispatch.
    calls: int
    last: int
    blocked: bool
    # How the replay stopped, if it did not get to its end.
    stopped: str | None

    @staticmethod
    def of(report: Any) -> Findings:
        """Takes a `Report` or its JSON."""
        compared = [entry for entry in report["dispatches"] if entry["status"] != "unpaired"]
        kernels: dict[str, float | None] = {str(entry["name"]): None for entry in compared}
        for entry in (report["dispatches"][at] for at in report["culprits"]):
            error = _error(entry["own_error"] or entry["difference"])
            kernels[entry["name"]] = max(error, kernels[entry["name"]] or 0.0)
        return Findings(
            dict(_outputs(report)),
            kernels,
            len({(each["context"], each["call"]) for each in report["outputs"]}),
            max((int(entry["id"]) for entry in compared), default=-1),
            any(gap["blocking"] for gap in report["not_compared"]),
            next((f["status"] for f in report["failures"] if f["side"] == "replayed"), None),
        )

    def covers_less(self, before: Findings) -> bool:
        return (
            self.calls < before.calls
            or self.blocked > before.blocked
            # Where a slow program runs out of time is chance.
            or (self.stopped in ("failed", "crashed") and self.last < before.last)
        )


@dataclass(frozen=True)
class Earlier:
    """One cell of the earlier run."""

    bundle: str
    name: str
    device: str
    verdict: CellVerdict
    error_kind: str | None
    findings: Findings | None


@dataclass(frozen=True)
class Baseline:
    path: Path
    cells: list[Earlier]

    @staticmethod
    def read(path: Path) -> Baseline:
        """Takes the JSON of a matrix or of a single report."""
        advice = "give a file that `iree-replay run --json` wrote"
        try:
            data = json.loads(path.read_bytes())
            if data["schema"] != SCHEMA:
                raise UsageError(
                    f"the baseline {path} has schema {data['schema']!r}, and this version reads "
                    f"{SCHEMA}; {advice}"
                )
            cells = data["cells"] if "cells" in data else [_only_cell(data)]
            return Baseline(path, [_earlier(cell) for cell in cells])
        except OSError as error:
            raise UsageError(
                f"cannot read the baseline {path}: {error.strerror}; {advice}"
            ) from None
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            raise UsageError(f"the baseline {path} is not a report; {advice}") from None

    def judge(self, cells: list[Cell], outputs_only: bool = False) -> Matrix:
        by_path = {(Path(each.bundle).absolute(), each.device): each for each in self.cells}
        twins = [by_path.pop((Path(c.bundle).absolute(), c.device), None) for c in cells]
        # The archive may have moved since. No earlier cell excuses two of today's.
        by_name = {(each.name, each.device): each for each in by_path.values()}
        started = {cell.device for cell in cells if cell.report}
        judged = []
        for cell, twin in zip(cells, twins, strict=True):
            twin = twin or by_name.pop((cell.name, cell.device), None)
            change, reason = _change(twin, cell, outputs_only)
            # Or a baseline made with no driver, or with a mistyped flag, would pass for ever.
            if change == "same" and cell.device not in started:
                change, reason = "new", "no baseline excuses a device that gives no report at all"
            judged.append(dataclasses.replace(cell, change=change, change_reason=reason))
        not_run = [NotRun(each.bundle, each.name, each.device) for each in by_name.values()]
        return matrix_of(judged, str(self.path), not_run)


def _only_cell(report: dict[str, Any]) -> dict[str, Any]:
    bundle = report["recorded"]["bundle"]
    return {
        "bundle": bundle,
        "name": Path(bundle).name,
        "device": report["replayed"]["device"],
        "verdict": report["verdict"],
        "report": report,
    }


def _earlier(cell: dict[str, Any]) -> Earlier:
    return Earlier(
        str(cell["bundle"]),
        str(cell["name"]),
        str(cell["device"]),
        VERDICTS[VERDICTS.index(cell["verdict"])],
        cell.get("error_kind"),
        Findings.of(cell["report"]) if cell["report"] else None,
    )


def _outputs(report: Any) -> Iterator[tuple[str, float | None]]:
    for key, against in (("outputs", ""), ("expected", " against the expected")):
        for each in report[key]:
            context = f" in context {each['context']}" if each["context"] else ""
            error = None if each["difference"]["within_tolerance"] else _error(each["difference"])
            yield f"{each['name']} of call {each['call']}{context}{against}", error


def _error(difference: Any) -> float:
    """JSON has null for an infinite one."""
    error = difference["scaled_error"] if difference else None
    return math.inf if error is None else float(error)


def _change(before: Earlier | None, now: Cell, outputs_only: bool) -> tuple[Change, str]:
    if before is None:
        return "new", "not in the baseline"
    was = f"was {before.verdict}"
    if now.verdict == "match":
        return "same" if before.verdict == "match" else "fixed", was
    if VERDICTS.index(now.verdict) > VERDICTS.index(before.verdict):
        return "worse", was
    if before.findings is None:
        # Nothing is known of it but what stopped it, so only that is excused.
        if now.report:
            return "new", "had no report in the baseline"
        if now.error_kind != before.error_kind:
            return "new", "something else stopped it in the baseline"
        return "same", was
    found = Findings.of(now.report) if now.report else None
    # A fault that can no longer be seen has not gone away.
    if found is None or found.covers_less(before.findings):
        return "worse", "less of it could be compared"
    # The first reason of each kind is kept.
    changes = dict(reversed(list(_changes(before.findings, found, outputs_only))))
    if "worse" in changes:
        return "worse", changes["worse"]
    if now.verdict != before.verdict:
        return "better", was
    return ("better", changes["better"]) if changes else ("same", was)


def _changes(before: Findings, now: Findings, outputs_only: bool) -> Iterator[tuple[Change, str]]:
    # The outputs that follow from a wholly wrong kernel are anyone's guess.
    erratic = any(_GROWTH * (error or 0) >= _WHOLLY_WRONG for error in before.kernels.values())
    groups = [(before.kernels, now.kernels, True)] * (not outputs_only)
    for earlier, errors, steady in [*groups, (before.outputs, now.outputs, not erratic)]:
        for name, error in errors.items():
            known = earlier.get(name)
            if error is None:
                if known is not None:
                    yield "better", f"{name} is right now"
            elif known is None:
                # What a failure kept from being compared may have been wrong all along.
                if name in earlier or not before.stopped:
                    yield "worse", f"{name} is wrong too"
            elif steady and min(error, _WHOLLY_WRONG) > _GROWTH * known:
                yield "worse", f"the error of {name} grew from {known:.2g} to {error:.2g}"
