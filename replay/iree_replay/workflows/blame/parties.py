"""The two sides of a comparison, and what can be run of each on this machine."""

from __future__ import annotations

import functools
import shlex
from dataclasses import dataclass

from iree_replay.bundle.reader import BundleReader, Execution
from iree_replay.bundle.records import Program
from iree_replay.compiler.build import Builder
from iree_replay.compiler.tool import Compiler
from iree_replay.drift import ruling, wording
from iree_replay.drift.comparison import Comparison
from iree_replay.drift.dispatches import Case
from iree_replay.drift.evidence import worst_result
from iree_replay.drift.findings import SideName
from iree_replay.errors import Error
from iree_replay.options import Build
from iree_replay.runtime.devices import open_device
from iree_replay.values.tensor import Tensor
from iree_replay.workflows import programs
from iree_replay.workflows.blame.alone import Alone, Inputs, NotAloneError
from iree_replay.workflows.blame.referee import Referee
from iree_replay.workflows.replayer import Replay


@dataclass(frozen=True)
class Party:
    name: SideName
    bundle: BundleReader
    referee: Referee
    # Its own build on its own device, or why that is not to be had.
    own: Alone | str

    def alone(self, execution: Execution, inputs: Inputs) -> list[Tensor]:
        if isinstance(self.own, str):
            raise NotAloneError(self.own)
        return self.own.run(execution, inputs)


class Parties:
    def __init__(self, comparison: Comparison, job: Replay) -> None:
        self.comparison, self.dispatches = comparison, comparison.dispatches
        self.tolerance = comparison.judging.tolerance
        self._job = job
        self._shown: set[object] = set()
        first, second = comparison.bundles
        self._backends = {p.backend for each in (first, second) for p in each.programs.values()}
        self.recorded = self._party("recorded", first, self._as_recorded("recorded", first))
        self.replayed = self._party("replayed", second, self._as_replayed(second))

    def differ(self, first: list[Tensor], second: list[Tensor], allowance: float) -> bool:
        return not ruling.compare(first, second, self.tolerance, allowance).within_tolerance

    def confirm(
        self, case: Case, party: Party, execution: Execution, inputs: Inputs, right: list[Tensor]
    ) -> None:
        """Runs the wrong side's kernel alone on that side's device, if it is at hand."""
        try:
            case.reproduces_alone = self.differ(right, party.alone(execution, inputs), case.own)
        except NotAloneError as error:
            bundle = shlex.quote(str(self._job.bundle))
            command = f"iree-replay extract {bundle} --dispatch {case.first.id}"
            case.explanation = wording.unconfirmed(str(error), command)
        else:
            case.explanation = wording.tried_alone(party.name, case.reproduces_alone)

    def convict(
        self,
        case: Case,
        recorded: list[Tensor] | None,
        replayed: list[Tensor] | None,
        truth: list[Tensor] | None,
    ) -> None:
        """Keeps the tensors of each kernel's first guilty execution, for the report to show."""
        case.status = "introduced"
        kernel = case.first.record.program, case.first.name
        if kernel in self._shown:
            return
        self._shown.add(kernel)
        first, second, *_ = (each for each in (recorded, replayed, truth) if each is not None)
        at = worst_result(first, second if recorded and replayed else ruling.rounded(second, first))
        ours, theirs, right = (
            each[at] if each and at < len(each) else None for each in (recorded, replayed, truth)
        )
        case.evidence = ours, theirs, right

    def _party(self, name: SideName, bundle: BundleReader, own: Alone | str) -> Party:
        return Party(name, bundle, Referee(name, bundle, self._backends, self._job.fatal), own)

    def _as_replayed(self, bundle: BundleReader) -> Alone | str:
        running = self._job.running
        if running.build.stored_binary:
            return self._as_recorded("replayed", bundle)
        path = running.build.compiler or self._job.compiler

        @functools.cache
        def builder(program: Program) -> Builder:
            if program.source is None:  # Its binary ran as stored, so nobody has vetted its flags.
                return programs.builder_for(program, running.device, running.build)
            return Builder(Compiler(path), running.device, program.flags)

        try:
            device = open_device(running.device)
        except Error as error:
            return str(error)
        return Alone("the replayed build, alone", bundle, device, builder, fatal=self._job.fatal)

    def _as_recorded(self, name: SideName, bundle: BundleReader) -> Alone | str:
        """Only the same device and the same compiler can confirm what the bundle holds."""
        info, *others = {context.device for context in bundle.contexts.values()}
        if others:
            return "its contexts ran on several devices"
        build = Build(trust_flags=self._job.running.build.trust_flags)
        here = self.comparison.bundles[1].header.environment
        try:
            device = open_device(info.uri)
        except Error:
            return f"its device, {info.uri}, is not here"
        same_cpu = bundle.header.environment.cpu == here.cpu or not device.shares_memory
        if device.info != info or not same_cpu:
            return f"its device is not the {info.uri} of this machine"
        for program in bundle.programs.values():
            if program.custom_compiler or program.compiler not in ("", Compiler().version):
                return "its compiler is not the one installed here"
        builder = functools.cache(lambda program: programs.builder_for(program, info.uri, build))
        return Alone(f"the {name} build, alone", bundle, device, builder, fatal=self._job.fatal)
