"""Holding a run against an earlier one, so that known faults pass and new ones do not."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from iree_replay.drift.findings import SCHEMA
from iree_replay.drift.matrix import VERDICTS, Cell, CellVerdict, Change, Matrix, matrix_of
from iree_replay.errors import UsageError


@dataclass(frozen=True)
class Earlier:
    """What counts of one cell of the earlier run."""

    bundle: str
    name: str
    device: str
    verdict: CellVerdict
    guilty_kernels: frozenset[str]
    outputs_match: bool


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
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise UsageError(f"the baseline {path} is not a report; {advice}") from None

    def judge(self, cells: list[Cell]) -> Matrix:
        by_path = {(Path(each.bundle), each.device): each for each in self.cells}
        twins = [by_path.pop((Path(cell.bundle), cell.device), None) for cell in cells]
        # The archive may have moved since. No earlier cell excuses two of today's.
        by_name = {(each.name, each.device): each for each in by_path.values()}
        twins = [
            twin or by_name.pop((cell.name, cell.device), None)
            for cell, twin in zip(cells, twins, strict=True)
        ]
        judged = []
        for cell, twin in zip(cells, twins, strict=True):
            change, reason = _change(twin, cell)
            judged.append(dataclasses.replace(cell, change=change, change_reason=reason))
        not_run = [f"{each.name} on {each.device}" for each in by_name.values()]
        return matrix_of(judged, str(self.path), not_run)


def _only_cell(report: dict[str, Any]) -> dict[str, Any]:
    bundle = report["recorded"]["bundle"]
    return {
        "bundle": bundle,
        "name": Path(bundle).name,
        "device": report["replayed"]["device"],
        "verdict": report["verdict"],
        "guilty_kernels": [kernel["name"] for kernel in report["kernels"]],
        "report": report,
    }


def _earlier(cell: dict[str, Any]) -> Earlier:
    return Earlier(
        str(cell["bundle"]),
        str(cell["name"]),
        str(cell["device"]),
        VERDICTS[VERDICTS.index(cell["verdict"])],
        frozenset(cell["guilty_kernels"]),
        bool(cell["report"] and cell["report"]["outputs_match"]),
    )


def _change(before: Earlier | None, now: Cell) -> tuple[Change, str]:
    if before is None:
        return "new", "not in the baseline"
    was = f"was {before.verdict}"
    if now.verdict == before.verdict:
        # A known fault must not hide a second one in the same bundle.
        added = [name for name in now.guilty_kernels if name not in before.guilty_kernels]
        if added and before.guilty_kernels:
            return "worse", f"{added[0]} is wrong too"
        if (
            now.verdict == "drift"
            and now.report
            and before.outputs_match > now.report.outputs_match
        ):
            return "worse", "its outputs matched"
        return "same", was
    if now.verdict == "match":
        return "fixed", was
    if before.verdict == "error":
        return "new", "could not start in the baseline"
    # Drift that can no longer be compared has not gone away.
    hidden = (before.verdict, now.verdict) == ("drift", "incomplete")
    worse = hidden or VERDICTS.index(now.verdict) > VERDICTS.index(before.verdict)
    return "worse" if worse else "better", was
