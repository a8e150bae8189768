"""What `extract` wrote, as plain data. Field names are the keys of `extract --json`."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal, TypeAlias

from iree_replay.drift.findings import Data, SideName, WrongSide

Source: TypeAlias = Literal["recorded", "replayed", "referee", "stored"]


@dataclass(frozen=True)
class Extraction(Data):
    schema: int
    folder: str
    files: list[str]
    # The dispatch and its kernel, or else the call whose outputs are checked.
    dispatch: int | None
    call: int | None
    name: str
    wrong_side: WrongSide | None
    # The side whose build and device the repro uses.
    side: SideName
    device: str
    # None where all that is known is that the program must not fail.
    expected_from: Source | None
    warnings: list[str]
    # Whether `run.sh` showed the fault here. None if it could not be tried.
    fails: bool | None = None

    def warn(self, warning: str) -> Extraction:
        return dataclasses.replace(self, warnings=[*self.warnings, warning])
