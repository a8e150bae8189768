from __future__ import annotations

from pathlib import Path

import click

from iree_replay.cli import shared
from iree_replay.cli.reporting import Reporting, json_option
from iree_replay.report import listing
from iree_replay.workflows import jobs


@click.command("show")
@click.argument("bundle", type=shared.FILE)
@click.option(
    "--all/--summary",
    "whole",
    default=None,
    help="List every call and dispatch, which reads every tensor, or only the first few. "
    "The default is --summary, and --all with --json.",
)
@click.option(
    "--dispatch", type=int, metavar="ID", help="Show one dispatch, with its tensors and its kernel."
)
@json_option
@shared.force
def command(
    bundle: Path, whole: bool | None, dispatch: int | None, reporting: Reporting, force: bool
) -> int:
    """Show what is inside a bundle, executing nothing.

    \b
      iree-replay show gpu.ireebundle
      iree-replay show gpu.ireebundle --dispatch 43
    """
    if dispatch is not None:
        reporting.write(jobs.show_dispatch(bundle, dispatch), listing.write_detail)
        return 0
    contents = jobs.show(bundle, whole=bool(reporting.files) if whole is None else whole)
    reporting.write(contents, listing.write)
    return 4 if contents.damage else 0
