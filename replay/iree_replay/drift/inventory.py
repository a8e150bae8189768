"""What `devices` found, as plain data. Field names are the keys of `devices --json`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from iree_replay.drift.findings import Data, worst_exit_code


@dataclass(frozen=True)
class DeviceEntry(Data):
    """A device, or a driver that offers none. Only one with no `problem` can be used."""

    device: str
    driver: str
    name: str = ""
    driver_version: str = ""
    software: bool = False
    problem: str | None = None


@dataclass(frozen=True)
class TypeCheck(Data):
    """One element type on one device. `failed` is a crash, a hang or an error as it ran."""

    device: str
    type: str
    status: Literal["exact", "wrong", "unsupported", "failed"]
    detail: str | None = None
    # Where its failure is kept.
    bundle: str | None = None


@dataclass(frozen=True)
class Inventory(Data):
    schema: int
    devices: list[DeviceEntry]
    checks: list[TypeCheck] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return worst_exit_code([{"wrong": 1, "failed": 3}.get(c.status, 0) for c in self.checks])
