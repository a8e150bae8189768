"""`bench`: timing a bundle's calls and kernels. Each device works in child processes of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from iree_replay.drift.findings import SCHEMA, worst_exit_code
from iree_replay.drift.timings import Benchmark, CallTimes, Contender, Figure, KernelTimes
from iree_replay.errors import Error, ProgramError, exit_code
from iree_replay.options import Running, Tolerance
from iree_replay.workflows.batch import run_each
from iree_replay.workflows.child import ChildDiedError, OnStep, Supervisor


@dataclass(frozen=True)
class Bench:
    """One benchmark on one device, as its jobs are told of it."""

    bundle: Path
    running: Running
    tolerance: Tolerance
    warmup: int
    repetitions: int


@dataclass(frozen=True)
class Plan:
    """What there is to time, with no figures yet."""

    calls: list[CallTimes]
    kernels: list[KernelTimes]
    # For each kernel, the ids of its executions that can be run alone, one for each distinct input.
    runnable: list[list[int]]
    notes: list[str]
    damaged: bool


def bench(job: Bench, devices: Sequence[str], on_step: OnStep | None = None) -> Benchmark:
    with Supervisor(job.running.timeout, on_step) as supervisor:
        plan: Plan = supervisor.run("bench_job:plan", job)
        contenders = []
        for uri in dict.fromkeys(devices):
            own = dataclasses.replace(job, running=dataclasses.replace(job.running, device=uri))
            contender, calls, kernels = _on_device(supervisor, own, plan)
            contenders.append(contender)
            for call, figure in zip(plan.calls, calls, strict=True):
                call.figures.append(figure)
            for kernel, figure in zip(plan.kernels, _with_shares(plan, kernels), strict=True):
                kernel.figures.append(figure)
    return Benchmark(
        SCHEMA, job.warmup, job.repetitions, contenders, plan.calls, plan.kernels, plan.notes
    )


def _on_device(
    supervisor: Supervisor, job: Bench, plan: Plan
) -> tuple[Contender, list[Figure], list[Figure]]:
    contender, codes = Contender(job.running.device), [4] * plan.damaged
    try:
        contender = supervisor.run("bench_job:describe", job)
    except Error as error:
        absent = Figure(problem=str(error))
        contender = dataclasses.replace(contender, problem=str(error), exit_code=exit_code(error))
        return contender, [absent] * len(plan.calls), [absent] * len(plan.kernels)

    def lost(error: Error) -> Figure:
        codes.append(exit_code(error))
        ran = isinstance(error, ProgramError)
        return Figure(problem=str(error), status="failed" if ran else None)

    try:
        calls = supervisor.run("bench_job:time_calls", job, plan.calls)
    except Error as error:
        calls = [lost(error)] * len(plan.calls)
    try:
        found = run_each(supervisor, "bench_job:kernel_timer", plan.runnable, job)
        kernels = [lost(each) if isinstance(each, ChildDiedError) else each for each in found]
    except Error as error:
        kernels = [lost(error)] * len(plan.kernels)
    codes += [{"differs": 1, "failed": 3}.get(each.status, 0) for each in calls + kernels]
    return dataclasses.replace(contender, exit_code=worst_exit_code(codes)), calls, kernels


def _with_shares(plan: Plan, figures: list[Figure]) -> list[Figure]:
    totals = [
        kernel.executions * figure.time.median
        if figure.time and kernel.scope == "execute"
        else None
        for kernel, figure in zip(plan.kernels, figures, strict=True)
    ]
    whole = sum(filter(None, totals))
    return [
        dataclasses.replace(figure, share=total / whole) if total else figure
        for figure, total in zip(figures, totals, strict=True)
    ]
