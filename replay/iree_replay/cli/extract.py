from __future__ import annotations

from pathlib import Path

import click

from iree_replay.cli import shared
from iree_replay.cli.reporting import Reporting, json_option, progress
from iree_replay.options import Build, Judging, Running
from iree_replay.report import repro
from iree_replay.workflows.extract.command import extract


@click.command("extract", cls=shared.RuntimeCommand)
@click.argument("bundle", type=shared.FILE)
@click.option(
    "-o", "folder", required=True, type=shared.FILE, metavar="DIR", help="The folder to write."
)
@click.option(
    "--dispatch", type=int, metavar="ID", help="Extract this dispatch, and not the whole run."
)
@click.option(
    "--device",
    metavar="URI",
    shell_complete=shared.complete_device,
    help="The device to replay on; local-task by default.",
)
@shared.places
@shared.extracting
@shared.tolerating
@shared.timeout
@json_option
@shared.force
def command(
    bundle: Path,
    folder: Path,
    dispatch: int | None,
    device: str | None,
    places: tuple[tuple[str, str], ...],
    build: Build,
    judging: Judging,
    timeout: float | None,
    reporting: Reporting,
    force: bool,
) -> int:
    """Write a repro for iree-compile and iree-run-module.

    It replays the bundle to find the wrong side, so give it the options that `run` had. DIR/run.sh
    fails while the fault is there, and DIR/README.md is the text for a bug report.

    \b
      iree-replay extract gpu.ireebundle --dispatch 43 -o repro
      iree-replay extract cpu.ireebundle --device vulkan -o repro
    """
    running = Running(device or "local-task", build, places, shared.runtime_flags(), 1, timeout)
    with progress() as on_step:
        made = extract(
            bundle,
            folder,
            running,
            judging,
            dispatch=dispatch,
            device_given=device is not None,
            force=force,
            on_step=on_step,
        )
    reporting.write(made, repro.write)
    return 0
