from __future__ import annotations

from pathlib import Path

import click

from iree_replay.cli import shared
from iree_replay.cli.reporting import Reporting, format_options, progress
from iree_replay.drift.findings import EXIT_CODES
from iree_replay.options import Judging
from iree_replay.report import terminal
from iree_replay.workflows import replayer


@click.command("diff")
@click.argument("first", type=shared.FILE)
@click.argument("second", type=shared.FILE)
@shared.judging
@format_options
@shared.force
def command(first: Path, second: Path, judging: Judging, reporting: Reporting, force: bool) -> int:
    """Report drift between two bundles, executing nothing.

    The report calls the first one "recorded" and the second "replayed".

    \b
      iree-replay diff old-driver.ireebundle new-driver.ireebundle
    """
    with progress() as on_step:
        report = replayer.diff(first, second, judging, on_step)
    reporting.write(report, terminal.write)
    return EXIT_CODES[report.verdict]
