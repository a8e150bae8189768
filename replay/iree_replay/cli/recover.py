from __future__ import annotations

from pathlib import Path

import click

from iree_replay.cli import shared
from iree_replay.cli.reporting import Reporting, json_option


@click.command("recover")
@click.argument("damaged", type=shared.FILE)
@shared.destination
@json_option
@shared.force
def command(damaged: Path, bundle: Path, reporting: Reporting, force: bool) -> None:
    """Copy all that is sound in a damaged bundle, and say what was lost.

    \b
      iree-replay recover killed.ireebundle -o recovered.ireebundle
    """
    from iree_replay.bundle.recover import recover
    from iree_replay.report.upkeep import write_recovery

    reporting.write(recover(damaged, bundle, force=force), write_recovery)
