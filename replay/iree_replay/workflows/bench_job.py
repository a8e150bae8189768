"""The work of `bench`, in child processes."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

from iree_replay.bundle.reader import BundleReader, Execution, Scope
from iree_replay.bundle.records import Program
from iree_replay.compiler import flags
from iree_replay.drift import calls, ruling
from iree_replay.drift.findings import Difference, WrongSide
from iree_replay.drift.metrics import severity
from iree_replay.drift.summary import contents_of
from iree_replay.drift.timings import CallTimes, Contender, Figure, KernelTimes, Timing
from iree_replay.drift.tolerance import CAP, own_allowance
from iree_replay.errors import ProgramError, UsageError
from iree_replay.options import Build, Capture, Tolerance
from iree_replay.runtime.devices import Device, open_device
from iree_replay.runtime.machine import Loaded, Machine
from iree_replay.values.tensor import Tensor
from iree_replay.workflows import programs, progress, weights
from iree_replay.workflows.bench import Bench, Plan
from iree_replay.workflows.blame.alone import (
    Alone,
    FailsAloneError,
    Inputs,
    NotAloneError,
    inputs_of,
    results_of,
)
from iree_replay.workflows.blame.referee import Referee
from iree_replay.workflows.carry import Carry
from iree_replay.workflows.replay_job import open_recorded
from iree_replay.workflows.session import binary_for


def plan(job: Bench) -> Plan:
    with open_recorded(job.bundle, job.running) as bundle:
        timed = [
            CallTimes(scope.key.context, scope.call, scope.begin.function, [])
            for scope in bundle.live
            if scope.call is not None and not bundle.context(scope.key.context).unreplayable
        ]
        kernels, runnable = _kernels(bundle)
        if not timed and not any(runnable):
            raise UsageError(f"{job.bundle} holds no call and no dispatch, so nothing to time")
        notes = [f"The bundle is damaged: {each}." for each in bundle.damage[:1]]
        notes += [f"Of the bundle: {each}." for each in contents_of(bundle).limits]
        build = job.running.build
        if (build.flags or build.drop_flags or build.compiler) and any(runnable):
            notes.append(
                "The kernels are those of the recorded build: whatever shapes dispatches, such as "
                "the optimisation level, changes only the calls."
            )
        if any(_always_traced(each, build) for each in bundle.programs.values()):
            notes.append("The program is built with tracing, so the calls' times include it.")
        return Plan(timed, kernels, runnable, notes, bool(bundle.damage))


def describe(job: Bench) -> Contender:
    """Raises if the device is not here, or if the flags for it are refused."""
    with open_recorded(job.bundle, job.running) as bundle:
        with progress.on_device():
            info = open_device(job.running.device).info
        for program in bundle.programs.values():
            if program.source is not None:
                programs.builder_for(program, info.uri, job.running.build)
    return Contender(info.uri, info.name, info.software)


def time_calls(job: Bench, wanted: Sequence[CallTimes]) -> list[Figure]:
    with open_recorded(job.bundle, job.running) as bundle:
        figures: dict[tuple[int, int], Figure] = {}
        for context in dict.fromkeys(each.context for each in wanted):
            found = _Context(job, bundle, context).time()
            figures |= {(context, call): figure for call, figure in found.items()}
        return [figures[each.context, each.call] for each in wanted]


def kernel_timer(runnable: Sequence[list[int]], job: Bench) -> Callable[[list[int]], Figure]:
    """A job for `run_each`."""
    bundle, uri = open_recorded(job.bundle, job.running), job.running.device
    builder = functools.cache(lambda each: programs.builder_for(each, uri, job.running.build))
    alone = Alone(uri, bundle, open_device(uri), builder)
    alone.prepare(bundle.execution(ids[0]) for ids in runnable if ids)
    backends = {each.backend for each in bundle.programs.values()}
    referee = Referee("recorded", bundle, backends, {})

    def check(number: int) -> tuple[Difference, WrongSide | None]:
        execution = bundle.execution(number)
        inputs = inputs_of(bundle, execution)
        results = results_of(bundle, execution), alone.run(execution, inputs)
        return _compare(referee, job.tolerance, execution, inputs, *results)

    def time_kernel(ids: list[int]) -> Figure:
        if not ids:
            return Figure(problem="the bundle lacks its source or its tensors")
        first, seconds = bundle.execution(ids[0]), []
        progress.step(f"Timing {first.name} on {uri}")
        try:
            worst = max(map(check, ids), key=lambda each: severity(each[0]))
            inputs = inputs_of(bundle, first)
            for _ in range(job.warmup + job.repetitions):
                alone.run(first, inputs)  # Uploads anew, so a tied operand starts as recorded.
                seconds.append(alone.seconds)
        except NotAloneError as error:
            return Figure(
                None, str(error), "failed" if isinstance(error, FailsAloneError) else None
            )
        found, wrong_side = worst
        return Figure(
            Timing.of(seconds[job.warmup :]),
            None,
            "identical" if found.identical else "close" if found.within_tolerance else "differs",
            found.max_abs_error,
            wrong_side,
        )

    return time_kernel


def _kernels(bundle: BundleReader) -> tuple[list[KernelTimes], list[list[int]]]:
    firsts: dict[Hashable, Execution] = {}
    counts: collections.Counter[Hashable] = collections.Counter()
    runnable: dict[Hashable, dict[Hashable, int]] = collections.defaultdict(dict)
    for execution in (each for scope in bundle.traced for each in bundle.executions(scope)):
        record = execution.record
        refs = (record.operands or ()) + (record.results or ())
        kernel = execution.site.kernel if execution.site else record.name
        key = record.program, kernel, execution.scope.key.stage, tuple(ref.shape for ref in refs)
        firsts.setdefault(key, execution)
        counts[key] += 1
        traced = record.operands is not None and record.results is not None
        if execution.site and traced and all(ref.kept for ref in refs):
            values = tuple(ref.digest for ref in refs), record.scalars
            runnable[key].setdefault(values, execution.id)
    ids = [list(runnable[key].values()) for key in firsts]
    kernels = [
        KernelTimes(first.name, first.scope.key.stage, next(iter(own), first.id), counts[key], [])
        for (key, first), own in zip(firsts.items(), ids, strict=True)
    ]
    return kernels, ids


def _compare(
    referee: Referee,
    tolerance: Tolerance,
    execution: Execution,
    inputs: Inputs,
    recorded: list[Tensor],
    results: list[Tensor],
) -> tuple[Difference, WrongSide | None]:
    """As blame does: a kernel whose terms cancel is allowed the rounding that it magnifies."""
    allowance = own_allowance(execution)
    found = ruling.compare(recorded, results, tolerance, allowance)
    if found.within_tolerance:
        return found, None
    try:
        answer = next(referee.answers(execution, inputs))
    except NotAloneError:
        return found, None
    if tolerance.adaptive and found.scaled_error <= CAP:
        allowance = referee.allowance(execution, inputs, answer, allowance)
        found = ruling.compare(recorded, results, tolerance, allowance)
    if found.within_tolerance or found.problem:
        return found, None
    return found, ruling.rule(answer.results, recorded, results, allowance).wrong


def _always_traced(program: Program, build: Build) -> bool:
    if program.source is None:
        return any(each.variant == "traced" for each in program.binaries)
    return "--iree-flow-trace-dispatch-tensors" in flags.merge(program.flags, build)


class _Context:
    """The calls of one context, on the untraced build."""

    def __init__(self, job: Bench, bundle: BundleReader, number: int) -> None:
        self._job, self._bundle = job, bundle
        self._device: Device = open_device(job.running.device)
        scopes = [scope for scope in bundle.live if scope.key.context == number]
        self._calls = [scope for scope in scopes if scope.call is not None]
        self._links = [
            (
                [self._load(each) for each in scope.begin.programs],
                [weights.stored_weights(bundle, bundle.weights(n)) for n in scope.begin.parameters],
            )
            for scope in scopes
            if scope.key.stage == "init"
        ]

    def time(self) -> dict[int, Figure]:
        job, machine = self._job, None
        keeps_state = programs.may_keep_state(self._bundle)
        seconds: dict[int, list[float]] = collections.defaultdict(list)
        failures: dict[int, Figure] = {}
        for number in range(rounds := job.warmup + job.repetitions):
            progress.step(f"Timing the calls on {job.running.device} ({number + 1} of {rounds})")
            if machine is None or keeps_state:
                machine = None  # Frees the old context's weights before the new one loads its own.
                machine = self._start()
            for call, outcome in self._round(machine):
                if isinstance(outcome, Figure):
                    failures[call] = outcome
                elif number >= job.warmup:
                    seconds[call].append(outcome)
        skipped = {s.key.number: Figure(problem="an earlier call failed") for s in self._calls}
        return skipped | {n: Figure(Timing.of(each)) for n, each in seconds.items()} | failures

    def _load(self, number: int) -> Loaded:
        running, program = self._job.running, self._bundle.program(number)
        module = programs.rebuilt_module(
            self._bundle, program, running.device, running.build, Capture("io")
        )
        return Loaded(binary_for(module, "untraced"), module.file_name)

    def _start(self) -> Machine:
        machine = Machine(self._device)
        with progress.on_device():
            for modules, parameters in self._links:
                machine.register(modules, parameters)
        return machine

    def _round(self, machine: Machine) -> Iterator[tuple[int, float | Figure]]:
        # Told of no results, this uploads each recorded argument anew: a call may overwrite them.
        carry = Carry(self._bundle, self._calls)
        for scope in self._calls:
            try:
                self._invoke(machine, scope, carry)
            except ProgramError as error:
                expected = scope.finished and not calls.succeeded(scope)
                yield scope.key.number, Figure(None, str(error), None if expected else "failed")
                if not expected:
                    return
            else:
                yield scope.key.number, machine.seconds

    def _invoke(self, machine: Machine, scope: Scope, carry: Carry) -> None:
        with progress.on_device():
            arguments = carry.arguments(self._device, scope.begin)
            machine.invoke(scope.begin.module, scope.begin.function, arguments)
