from __future__ import annotations

from pathlib import Path

import click

from iree_replay.cli import shared
from iree_replay.cli.reporting import Reporting, json_option


@click.command("verify")
@click.argument("bundle", type=shared.FILE)
@json_option
@shared.force
def command(bundle: Path, reporting: Reporting, force: bool) -> int:
    """Check every byte of a bundle, executing nothing.

    Exits with 4 if it is damaged or was cut short.

    \b
      iree-replay verify gpu.ireebundle
    """
    from iree_replay.bundle.verify import verify
    from iree_replay.report.upkeep import write_verification

    found = verify(bundle)
    reporting.write(found, write_verification)
    return 0 if found.ok else 4
