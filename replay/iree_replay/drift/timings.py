"""What `bench` measured, as plain data. Field names are the keys of `bench --json`."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from iree_replay.drift.findings import Data, WrongSide, worst_exit_code


@dataclass(frozen=True)
class Timing(Data):
    """In seconds. `spread` is the range of the middle half of the repetitions."""

    median: float
    spread: float
    minimum: float
    maximum: float

    @staticmethod
    def of(seconds: Sequence[float]) -> Timing:
        spread = 0.0
        if len(seconds) > 1:
            low, _, high = statistics.quantiles(seconds, method="inclusive")
            spread = high - low
        return Timing(statistics.median(seconds), spread, min(seconds), max(seconds))


@dataclass(frozen=True)
class Figure(Data):
    """A call or a kernel on one device. With no time, `problem` says why."""

    time: Timing | None = None
    problem: str | None = None
    # For a kernel: how its results compare with the recording's, in its worst execution.
    status: Literal["identical", "close", "differs", "failed"] | None = None
    max_abs_error: float | None = None
    # Where it differs: whom the referee finds wrong, if it can tell. This device is `replayed`.
    wrong_side: WrongSide | None = None
    # Its part in the time of all the kernels that calls run. None for an initializer's.
    share: float | None = None


@dataclass(frozen=True)
class CallTimes(Data):
    context: int
    call: int
    function: str
    # One for each device, in their order.
    figures: list[Figure]


@dataclass(frozen=True)
class KernelTimes(Data):
    """A kernel at one set of shapes. `dispatch` is the execution whose inputs it is timed on."""

    name: str
    scope: str
    dispatch: int
    executions: int
    figures: list[Figure]


@dataclass(frozen=True)
class Contender(Data):
    device: str
    name: str = ""
    software: bool = False
    # Why nothing could be run on it.
    problem: str | None = None
    exit_code: int = 0


@dataclass(frozen=True)
class Benchmark(Data):
    schema: int
    warmup: int
    repetitions: int
    devices: list[Contender]
    calls: list[CallTimes]
    kernels: list[KernelTimes]
    notes: list[str]

    @property
    def exit_code(self) -> int:
        return worst_exit_code([each.exit_code for each in self.devices])
