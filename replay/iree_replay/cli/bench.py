from __future__ import annotations

from pathlib import Path

import click

from iree_replay.cli import shared
from iree_replay.cli.reporting import Reporting, json_option, progress
from iree_replay.options import Build, Judging, Running
from iree_replay.report import timings
from iree_replay.workflows.bench import Bench, bench


@click.command("bench", cls=shared.RuntimeCommand)
@click.argument("bundle", type=shared.FILE)
@click.option(
    "--device",
    "devices",
    multiple=True,
    default=["local-task"],
    metavar="URI",
    shell_complete=shared.complete_device,
    help="The device; local-task by default. Repeatable.",
)
@click.option(
    "--warmup", type=click.IntRange(0), default=2, metavar="N", help="Untimed runs; 2 by default."
)
@click.option(
    "--repeat", type=click.IntRange(1), default=10, metavar="N", help="Timed runs; 10 by default."
)
@shared.places
@shared.recompiling
@shared.tolerating
@shared.timeout
@json_option
@shared.force
def command(
    bundle: Path,
    devices: tuple[str, ...],
    warmup: int,
    repeat: int,
    places: tuple[tuple[str, str], ...],
    build: Build,
    judging: Judging,
    timeout: float | None,
    reporting: Reporting,
    force: bool,
) -> int:
    """Time each call, and each kernel alone on its recorded inputs.

    Exits with 1 if a kernel's results differ from the recording's.

    \b
      iree-replay bench gpu.ireebundle --device local-task --device vulkan
    """
    running = Running(devices[0], build, places, shared.runtime_flags(), timeout=timeout)
    with progress() as on_step:
        found = bench(Bench(bundle, running, judging.tolerance, warmup, repeat), devices, on_step)
    reporting.write(found, timings.write)
    return found.exit_code
