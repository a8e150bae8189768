from __future__ import annotations

from pathlib import Path

import click

from iree_replay.cli import shared
from iree_replay.cli.reporting import Reporting, format_options, progress
from iree_replay.drift.findings import EXIT_CODES
from iree_replay.options import Build, Judging, Level, Running
from iree_replay.report import terminal
from iree_replay.workflows import replayer


@click.command("run", cls=shared.RuntimeCommand)
@click.argument("bundle", type=shared.FILE)
@click.option(
    "--device", default="local-task", metavar="URI", help="The device; local-task by default."
)
@click.option(
    "-o", "output", type=shared.FILE, metavar="BUNDLE", help="Keep the replay as a bundle."
)
@click.option(
    "--capture", type=shared.choice(Level), help="How much to trace; as recorded by default."
)
@shared.trace_operands
@shared.places
@shared.rebuilding
@shared.judging
@shared.repeat
@shared.timeout
@format_options
@shared.force
def command(
    bundle: Path,
    device: str,
    output: Path | None,
    capture: Level | None,
    trace_operands: bool,
    places: tuple[tuple[str, str], ...],
    build: Build,
    judging: Judging,
    repeat: int,
    timeout: float | None,
    reporting: Reporting,
    force: bool,
) -> int:
    """Replay a bundle, report drift, and name the kernel that causes it.

    Replaying compiles and runs the bundle's program.

    \b
      iree-replay run gpu.ireebundle --device local-task
      iree-replay run gpu.ireebundle --compile-flag=--iree-opt-level=O3 --html report.html
    """
    running = Running(device, build, places, shared.runtime_flags(), repeat, timeout)
    with progress() as on_step:
        report = replayer.replay(
            bundle,
            running,
            judging,
            output=output,
            force=force,
            level=capture,
            trace_operands=trace_operands,
            on_step=on_step,
        )
    reporting.write(report, terminal.write)
    return EXIT_CODES[report.verdict]
