from __future__ import annotations

from pathlib import Path

import click

from iree_replay.cli import shared
from iree_replay.cli.record import read_programs
from iree_replay.cli.reporting import Reporting, json_option, progress
from iree_replay.options import Build, Invocation, Keeping, Running
from iree_replay.report import listing
from iree_replay.workflows import jobs


@click.command("prepare")
@click.argument(
    "programs", nargs=-1, required=True, type=click.Path(readable=False, allow_dash=True)
)
@shared.destination
@click.option(
    "--device",
    required=True,
    metavar="URI",
    shell_complete=shared.complete_device,
    help="The device to compile for. It need not be here.",
)
@shared.places
@shared.source
@shared.building
@shared.keeping
@json_option
@shared.force
def command(
    programs: tuple[str, ...],
    bundle: Path,
    device: str,
    places: tuple[tuple[str, str], ...],
    sources: tuple[str, ...],
    build: Build,
    keeping: Keeping,
    reporting: Reporting,
    force: bool,
) -> None:
    """Compile for a machine that has IREE's runtime only.

    There, give the prepared bundle to `record` as the program.

    \b
      iree-replay prepare model.mlir --device cuda \\
          --compile-flag=--iree-cuda-target=sm_80 -o prepared.ireebundle
    """
    invocation = Invocation(read_programs(programs), sources)
    with progress() as on_step:
        contents = jobs.prepare(
            bundle, invocation, Running(device, build, places), keeping, on_step
        )
    reporting.write(contents, listing.write_brief)
