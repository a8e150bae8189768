"""A context of our own, whose every scope is recorded."""

from __future__ import annotations

import time
from collections.abc import Sequence

from iree_replay.bundle.records import Pass, Variant
from iree_replay.compiler.build import Module
from iree_replay.errors import ProgramError
from iree_replay.runtime.machine import Loaded, Machine
from iree_replay.runtime.transfer import Native
from iree_replay.workflows.journal import Call, Journal, OnDispatch, Track


def binary_for(module: Module, variant: Variant) -> bytes:
    """A module that lacks a variant, as a bare `.vmfb` does, runs as it is in every pass."""
    order: tuple[Variant, ...] = (
        variant,
        "traced" if variant == "poisoned" else variant,
        "untraced",
    )
    return next((module.binaries[v] for v in order if v in module.binaries), None) or next(
        iter(module.binaries.values())
    )


class Session:
    def __init__(
        self, journal: Journal, run: Pass, context: int, on_dispatch: OnDispatch | None = None
    ) -> None:
        self.track = track = Track(journal, run, context, on_dispatch)
        self.device = track.device
        self._machine: Machine | None = Machine(
            self.device, track.assembler.receive if track.traces else None
        )

    def register(self, programs: Sequence[int], parameters: Sequence[int]) -> None:
        journal, variant = self.track.journal, self.track.run.variant
        modules = [journal.modules[number] for number in programs]
        loaded = [Loaded(binary_for(module, variant), module.file_name) for module in modules]
        with self.track.running(
            self.track.begin_init(programs, parameters), (ProgramError,)
        ) as call:
            assert self._machine is not None
            start = time.perf_counter()
            self._machine.register(loaded, [journal.weights[number] for number in parameters])
            call.seconds = time.perf_counter() - start

    def call(
        self, module: str, function: str, arguments: Sequence[Native], label: str = ""
    ) -> Call:
        call = self.track.begin_call(module, function, arguments, label)
        assert self._machine is not None
        with self.track.running(call, (ProgramError,)):
            try:
                call.results = self._machine.invoke(module, function, arguments)
            finally:
                call.seconds = self._machine.seconds
        return call

    def close(self) -> None:
        if self._machine is not None:
            with self.track.running(self.track.begin_deinit(), ()) as call:
                start = time.perf_counter()
                self._machine = None
                call.seconds = time.perf_counter() - start
