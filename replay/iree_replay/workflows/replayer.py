"""`replay` and `diff`. A replay's work runs in child processes, so this imports nothing heavy."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from iree_replay.drift.findings import Report
from iree_replay.options import Judging, Level, Running
from iree_replay.workflows.child import ChildDiedError, OnStep, OutOfTimeError, Supervisor
from iree_replay.workflows.sealing import OPENED, seal_after

# How many kernels may crash when run alone before blame gives up its experiments.
_MAX_CRASHES = 3


@dataclass
class Replay:
    """One replay, as its jobs are told of it."""

    bundle: Path
    running: Running
    judging: Judging
    # Where the replay is recorded, and whether the user wants to keep that.
    output: Path
    kept: bool
    force: bool
    level: Level | None
    trace_operands: bool
    # The compiler of the environment that replayed, if that is not this one.
    compiler: str | None = None
    # The experiments that took a process down, each with what happened.
    fatal: dict[str, str] = field(default_factory=dict)
    experiments: bool = True


@dataclass(frozen=True)
class Experiment:
    """The milestone of a job that has replayed, and is now judging."""

    name: str | None = None


def replay(
    bundle: Path,
    running: Running,
    judging: Judging,
    *,
    output: Path | None = None,
    force: bool = False,
    level: Level | None = None,
    trace_operands: bool = False,
    on_step: OnStep | None = None,
) -> Report:
    """Safe to call from several threads."""
    replacing = output if force else None
    with Supervisor(running.timeout, on_step, replacing, running.time_limit) as supervisor:
        path = output or supervisor.scratch / "replay.ireebundle"
        job = Replay(
            bundle, running, judging, path, output is not None, force, level, trace_operands
        )
        return supervise(supervisor, job)


def supervise(supervisor: Supervisor, job: Replay) -> Report:
    """The replay stays at `job.output`, for the supervisor's later jobs to read."""
    try:
        if job.running.build.python is None:
            return cast(Report, supervisor.run("replay_job:replay_and_judge", job))
        job.compiler = supervisor.run("replay_job:replay", job, python=job.running.build.python)
    except ChildDiedError as died:
        if supervisor.milestone != OPENED or not seal_after(job.output, died.status, str(died)):
            _avoid(job, supervisor.milestone, died)
    except (KeyboardInterrupt, OutOfTimeError) as stop:
        if supervisor.milestone == OPENED and job.kept:
            seal_after(job.output, "interrupted", str(stop) or "it was interrupted")
        raise
    while True:
        try:
            return cast(Report, supervisor.run("replay_job:judge", job))
        except ChildDiedError as died:
            _avoid(job, supervisor.milestone, died)


def diff(first: Path, second: Path, judging: Judging, on_step: OnStep | None = None) -> Report:
    from iree_replay.bundle.reader import BundleReader
    from iree_replay.drift.comparison import Comparison, Paths

    with BundleReader(first) as ours, BundleReader(second) as theirs:
        comparison = Comparison(ours, theirs, judging)
        comparison.examine(on_step or (lambda text: None))
        return comparison.report(Paths(str(first), str(second)))


def _avoid(job: Replay, milestone: object, died: ChildDiedError) -> None:
    """Arranges for the next process not to repeat the experiment that ended this one."""
    if not isinstance(milestone, Experiment) or not job.experiments:
        raise died
    if milestone.name is not None:
        job.fatal[milestone.name] = str(died)
    job.experiments = milestone.name is not None and len(job.fatal) <= _MAX_CRASHES
