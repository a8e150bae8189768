"""The work of `extract` before and after its replay, in child processes."""

from __future__ import annotations

import dataclasses
import itertools
import subprocess
from pathlib import Path

from iree_replay.bundle.reader import BundleReader
from iree_replay.compiler import targets
from iree_replay.compiler.tool import Compiler, environment, installed_package
from iree_replay.drift.extraction import Extraction
from iree_replay.drift.findings import Report
from iree_replay.errors import DeviceError, UsageError
from iree_replay.runtime import devices, native
from iree_replay.workflows import progress
from iree_replay.workflows.extract import repro
from iree_replay.workflows.extract.calls import extract_calls
from iree_replay.workflows.extract.dispatch import extract_dispatch
from iree_replay.workflows.extract.suspects import Sides
from iree_replay.workflows.replay_job import open_recorded
from iree_replay.workflows.replayer import Replay


def check(path: Path, dispatch: int | None) -> str | None:
    """Refuses a dispatch that cannot be cut out. Returns the device, if only one kind will do."""
    with BundleReader(path) as bundle:
        if dispatch is not None:
            execution = bundle.execution(dispatch)
            if execution.site is None:
                raise UsageError(
                    f"the bundle has no source for dispatch {dispatch}; record with --source, or "
                    "leave out --dispatch"
                )
            operands = execution.record.operands
            if operands is None or not all(ref.kept for ref in operands):
                raise UsageError(
                    f"the bundle lacks the inputs of dispatch {dispatch}; record again with "
                    f"--capture full --dispatches {dispatch}, or leave out --dispatch"
                )
        fixed = (each for each in bundle.programs.values() if not each.source and each.backend)
        return next((targets.usual_device(each.backend) for each in fixed), None)


def write(job: Replay, report: Report, dispatch: int | None, folder: Path) -> Extraction:
    progress.step("Writing the repro")
    with open_recorded(job.bundle, job.running) as recorded, BundleReader(job.output) as replayed:
        replayed.blobs.fallback = recorded.blobs
        sides = Sides(job, report, {"recorded": recorded, "replayed": replayed})
        if dispatch is None:
            return extract_calls(sides, folder)
        return extract_dispatch(sides, dispatch, folder)


def attempt(job: Replay, report: Report, made: Extraction, folder: Path) -> Extraction:
    """Runs the script, if its device is here."""
    if absent := _absent(job.bundle, made):
        return made.warn(f"The repro was not tried: {absent}. Run it where it went wrong.")
    progress.step("Compiling and running the repro")
    given = job.running.build.compiler if made.side == "replayed" else None
    compiler = Compiler(given) if given or installed_package() else None
    code, output = _run(folder, compiler)
    if code == 0:
        return dataclasses.replace(made, fails=False).warn(_passes(report, made, compiler))
    crashes = any(failure.side == made.side for failure in report.failures)
    if code != repro.NOT_BUILT and ("[FAILED]" in output or crashes):
        return dataclasses.replace(made, fails=True)
    said = next((line for line in output.splitlines() if not line.startswith("EXEC")), "nothing")
    return made.warn(f"The repro fails here before comparing anything: {said[:300]}")


def _absent(path: Path, made: Extraction) -> str | None:
    if made.side == "replayed":
        return None
    with BundleReader(path) as bundle:
        info = next(c.device for c in bundle.contexts.values() if c.device.uri == made.device)
    try:
        if devices.open_device(info.uri).info != info:
            return f"its device is not the {info.uri} of this machine"
    except DeviceError:
        return f"its device, {info.uri}, is not here"
    return None


def _run(folder: Path, compiler: Compiler | None) -> tuple[int, str]:
    tools = {"IREE_RUN_MODULE": str(native.tool("iree-run-module"))}
    tools |= {"IREE_COMPILE": str(compiler.path)} if compiler else {}
    with subprocess.Popen(
        ["/bin/sh", folder / repro.SCRIPT],
        env=environment() | tools,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as script:
        assert script.stdout is not None
        compiling = "".join(itertools.takewhile(f"{repro.RUNNING}\n".__ne__, script.stdout))
        with progress.on_device():
            running = script.stdout.read()
    return script.returncode, running or compiling


def _passes(report: Report, made: Extraction, compiler: Compiler | None) -> str:
    text = "The repro passes here"
    if report.verdict == "match":
        return f"{text}: the replay found nothing wrong."
    used = report.recorded.compiler
    if made.side == "recorded" and compiler and used not in ("", compiler.version):
        return f"{text} with the installed compiler. Run it with the recording's: {used}."
    if made.dispatch is None and report.culprits:
        return f"{text}. Extract the culprit instead, with --dispatch {report.culprits[0]}."
    return f"{text}, so it does not show the fault."
