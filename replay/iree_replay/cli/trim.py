from __future__ import annotations

from pathlib import Path

import click

from iree_replay.cli import shared
from iree_replay.cli.reporting import Reporting, json_option
from iree_replay.options import Description, Level, ParameterPolicy
from iree_replay.report import listing
from iree_replay.workflows import jobs


@click.command("trim")
@click.argument("original", type=shared.FILE)
@shared.destination
@click.option("--first-calls", "calls", type=int, metavar="N", help="Keep the first N calls.")
@click.option("--capture", type=shared.choice(Level), help="Lower the capture level.")
@click.option(
    "--parameter-policy",
    type=click.Choice(["reference"], case_sensitive=False),
    help="Drop the weights for their path and digests.",
)
@shared.places
@shared.describing
@json_option
@shared.force
def command(
    original: Path,
    bundle: Path,
    calls: int | None,
    capture: Level | None,
    parameter_policy: ParameterPolicy | None,
    places: tuple[tuple[str, str], ...],
    description: Description,
    reporting: Reporting,
    force: bool,
) -> None:
    """Make a smaller bundle that still replays, executing nothing.

    \b
      iree-replay trim long.ireebundle --first-calls 3 --capture stats -o short.ireebundle
    """
    from iree_replay.bundle.trim import trim

    trim(
        original,
        bundle,
        calls=calls,
        level=capture,
        reference_parameters=parameter_policy == "reference",
        parameter_paths={scope: Path(path) for scope, path in places},
        description=description,
        force=force,
    )
    reporting.write(jobs.show(bundle), listing.write)
