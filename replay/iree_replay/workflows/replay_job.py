"""The work of `run`, in a child process: recording the same calls again, then judging."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.records import Header
from iree_replay.compiler import flags
from iree_replay.compiler.build import Module
from iree_replay.compiler.tool import Compiler, installed_package
from iree_replay.drift.comparison import Comparison, Paths
from iree_replay.drift.findings import Report
from iree_replay.drift.pairing import wiring
from iree_replay.errors import DamagedBundleError, UsageError
from iree_replay.options import Capture, Running, Span
from iree_replay.runtime import devices
from iree_replay.runtime import flags as runtime_flags
from iree_replay.workflows import passes, programs, progress, weights
from iree_replay.workflows.environment import new_header
from iree_replay.workflows.journal import Journal
from iree_replay.workflows.live import poisoned
from iree_replay.workflows.recording import Recording
from iree_replay.workflows.replayer import Experiment, Replay


def replay_and_judge(job: Replay) -> Report:
    with open_recorded(job.bundle, job.running) as recorded:
        _replay(job, recorded)
        return _judge(job, recorded)


def replay(job: Replay) -> str | None:
    """Returns this environment's compiler, for another's to run kernels alone with."""
    with open_recorded(job.bundle, job.running) as recorded:
        _replay(job, recorded)
    return str(Compiler().path) if installed_package() else None


def judge(job: Replay) -> Report:
    with open_recorded(job.bundle, job.running) as recorded:
        return _judge(job, recorded)


def open_recorded(path: Path, running: Running) -> BundleReader:
    """Opens a bundle to run things from it: finds its weights, and applies its runtime flags."""
    recorded = BundleReader(path)
    if recorded.header.prepared_for is not None:
        raise UsageError(f"{path} is prepared, and holds no calls; give it to `iree-replay record`")
    if not recorded.live:
        problem = DamagedBundleError if recorded.damage else UsageError
        raise problem(f"{path} holds nothing to replay: its recording ended before anything ran")
    problems = [each.unreplayable for each in recorded.contexts.values()]
    if problems and all(problems):
        raise UsageError(f"{path} cannot be replayed: {problems[0]}")
    weights.relocate(recorded, running)
    devices.apply_flags(_runtime_flags(recorded, running))
    return recorded


def _runtime_flags(recorded: BundleReader, running: Running) -> list[str]:
    replaced = set(map(flags.name_of, (*running.runtime_flags, *running.build.drop_flags)))
    stored = [flag for flag in recorded.header.runtime_flags if flags.name_of(flag) not in replaced]
    risky = [flag for flag in stored if not runtime_flags.is_harmless(flag)]
    if risky and not running.build.trust_flags:
        raise flags.untrusted(risky)
    return [*stored, *running.runtime_flags]


def _header(job: Replay, recorded: BundleReader) -> Header:
    capture = recorded.header.capture
    if job.level not in (None, capture.level):
        capture = Capture(job.level)
    if not job.running.build.stored_binary:
        capture = dataclasses.replace(capture, grouped=False)
    if job.trace_operands:
        capture = dataclasses.replace(capture, trace_operands=True)
    used = _runtime_flags(recorded, job.running)
    # With nothing in a buffer, a crash leaves the dispatch in flight beyond doubt.
    return new_header(capture, recorded.header.description, runtime_flags=used, unbuffered=True)


def _replay(job: Replay, recorded: BundleReader) -> None:
    uri, build, header = job.running.device, job.running.build, _header(job, recorded)
    if job.kept and job.output.exists() and job.output.samefile(job.bundle):
        raise UsageError(f"{job.output} is the bundle being replayed; keep the replay elsewhere")
    elsewhere = () if job.kept else recorded.blobs
    recording = Recording(
        job.output, header, force=job.force, compress=job.kept, elsewhere=elsewhere
    )
    with recording:
        device = devices.open_device(uri)
        contexts = [each.id for each in recorded.contexts.values() if not each.unreplayable]
        inits = [
            s.begin for s in recorded.live if s.key.stage == "init" and s.key.context in contexts
        ]
        if not inits:
            raise DamagedBundleError(f"{job.bundle} has lost the records that start its run")
        held = {
            number: weights.stored_weights(recorded, recorded.weights(number))
            for number in sorted({number for begin in inits for number in begin.parameters})
        }
        used = sorted({number for begin in inits for number in begin.programs})
        capture, modules = _rebuilt(recorded, used, job.running, header.capture)
        recording.header = dataclasses.replace(header, capture=capture)
        journal = recording.journal
        for number, module in modules.items():
            journal.add_program(module, recorded.program(number).name, number)
        for number, each in held.items():
            journal.copy_weights(recorded.weights(number), each)
        for number in contexts:
            journal.add_context(device, number)
        if job.kept:
            _copy_expectations(recorded, journal)

        def poison(number: int) -> bytes | None:
            return poisoned(modules[number], uri, build, capture, len(modules) > 1)

        passes.run_passes(
            journal, recorded, repeat=job.running.repeat, poison=poison, own_device=device
        )


def _rebuilt(
    recorded: BundleReader, numbers: list[int], running: Running, capture: Capture
) -> tuple[Capture, dict[int, Module]]:
    """Ids and names pick other work in a build that divides it differently.

    Such a build keeps the whole of each call in which the filters picked anything.
    """
    modules = {
        number: programs.rebuilt_module(
            recorded, recorded.program(number), running.device, running.build, capture
        )
        for number in numbers
    }
    outlines = ((recorded.outline(number), module.outline) for number, module in modules.items())
    divided = (old and new and wiring(old) != wiring(new) for old, new in outlines)
    if not (capture.kernels or capture.dispatches) or not any(divided):
        return capture, modules
    calls = {
        scope.call
        for scope in recorded.traced
        for execution in recorded.executions(scope)
        if execution.record.operands is not None
    }
    if not calls:
        return capture, modules
    wider = Capture(trace_operands=capture.trace_operands)
    if None not in calls:  # No filter can pick an initializer's dispatches alone.
        spans = tuple(Span(call, call) for call in sorted(c for c in calls if c is not None))
        wider = dataclasses.replace(wider, level=capture.level, calls=spans)
    return _rebuilt(recorded, numbers, running, wider)


def _copy_expectations(recorded: BundleReader, journal: Journal) -> None:
    for each in recorded.expectations.values():
        values = tuple(journal.writer.value(recorded.value(stored)) for stored in each.values)
        journal.writer.metadata(dataclasses.replace(each, values=values))


def _judge(job: Replay, recorded: BundleReader) -> Report:
    progress.milestone(Experiment())
    with BundleReader(job.output) as replayed:
        replayed.blobs.fallback = recorded.blobs
        comparison = Comparison(recorded, replayed, job.judging)
        comparison.examine(progress.step)
        if (
            comparison.dispatches.cases
            or any(comparison.tracing)
            or not comparison.dispatches.direct
        ):
            from iree_replay.workflows.blame.trial import blame

            blame(comparison, job)
        kept = str(job.output) if job.kept else None
        return comparison.report(Paths(str(job.bundle), kept, _options(job.running, recorded)))


def _options(running: Running, recorded: BundleReader) -> tuple[str, ...]:
    """Without `--trust-flags`: reports get passed on, and each reader must consent anew."""
    options = list(running.runtime_flags)
    for name, path in (("--compiler", running.build.compiler), ("--python", running.build.python)):
        options += [name, path] if path else []
    used = {(each.scope, each.path) for each in recorded.parameters.values()}
    for scope, path in running.parameters:
        if (scope, str(Path(path).absolute())) in used:
            options.append(f"--parameters={f'{scope}=' * bool(scope)}{path}")
    return tuple(options)
