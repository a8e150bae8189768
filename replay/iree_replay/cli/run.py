from __future__ import annotations

from pathlib import Path

import click

from iree_replay.cli import shared
from iree_replay.cli.reporting import Reporting, format_options, progress
from iree_replay.drift.findings import EXIT_CODES
from iree_replay.drift.matrix import as_report, error_cell, matrix_of
from iree_replay.errors import Error, UsageError
from iree_replay.options import Build, Judging, Level, Running
from iree_replay.report import terminal
from iree_replay.workflows import replayer
from iree_replay.workflows.matrix.executors import Task


@click.command("run", cls=shared.RuntimeCommand)
@click.argument("bundles", metavar="BUNDLE...", nargs=-1, required=True, type=shared.FILE)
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
@click.option(
    "--time-limit",
    type=float,
    metavar="SECONDS",
    help="Give up on a cell that takes longer in all, compiling included.",
)
@click.option(
    "--jobs",
    type=click.IntRange(1),
    metavar="N",
    help="Cells at a time: 1 by default, or all that a cluster can run.",
)
@click.option("--scheduler", metavar="ADDRESS", help="Run the cells on this Dask cluster.")
@click.option(
    "--baseline",
    type=shared.FILE,
    metavar="FILE",
    help="Fail only on what got worse since this --json report.",
)
@format_options
@shared.force
def command(
    bundles: tuple[Path, ...],
    devices: tuple[str, ...],
    output: Path | None,
    capture: Level | None,
    trace_operands: bool,
    places: tuple[tuple[str, str], ...],
    build: Build,
    judging: Judging,
    repeat: int,
    timeout: float | None,
    time_limit: float | None,
    jobs: int | None,
    scheduler: str | None,
    baseline: Path | None,
    reporting: Reporting,
    force: bool,
) -> int:
    """Replay a bundle, report drift, and name the kernel that causes it.

    Replaying compiles and runs the bundle's program. A folder, or several bundles or devices,
    give a matrix with a cell for each bundle on each device.

    \b
      iree-replay run gpu.ireebundle --device local-task
      iree-replay run gpu.ireebundle --compile-flag=--iree-opt-level=O3 --html report.html
      iree-replay run archive/ --device local-task --device vulkan --jobs 4 --junit replay.xml
    """
    flags = shared.runtime_flags()
    running = Running(devices[0], build, places, flags, repeat, timeout, time_limit=time_limit)
    single = len(bundles) == len(devices) == 1 and not bundles[0].is_dir()
    if not single or scheduler is not None or baseline is not None:
        if output is not None:
            raise UsageError(
                "-o keeps one replay; give one bundle and one device, and neither --scheduler "
                "nor --baseline"
            )
        task = Task(bundles[0], running, judging, capture, trace_operands)
        return _run_cells(task, bundles, devices, jobs, scheduler, baseline, reporting, single)
    try:
        with progress() as on_step:
            report = replayer.replay(
                bundles[0],
                running,
                judging,
                output=output,
                force=force,
                level=capture,
                trace_operands=trace_operands,
                on_step=on_step,
            )
    except Error as error:
        # A CI system that finds no test case, or an old one, shows no failure.
        if junit := reporting.files.get("junit"):
            cell = error_cell(error, str(bundles[0]), str(bundles[0]), devices[0])
            Reporting({"junit": junit}).write(matrix_of([cell]))
        raise
    reporting.write(report, terminal.write)
    return EXIT_CODES[report.verdict]


def _run_cells(
    task: Task,
    paths: tuple[Path, ...],
    devices: tuple[str, ...],
    jobs: int | None,
    scheduler: str | None,
    baseline: Path | None,
    reporting: Reporting,
    single: bool,
) -> int:
    from iree_replay.report import matrix_table
    from iree_replay.workflows.matrix.cells import find_bundles, run_matrix

    with progress() as on_step:
        matrix = run_matrix(
            task,
            find_bundles(paths),
            devices,
            jobs=jobs,
            scheduler=scheduler,
            baseline=baseline,
            on_cell=lambda cell, done, total: on_step(
                f"Cell {done} of {total}: {cell.name} on {cell.device}: {cell.verdict}"
            ),
        )
    if single and (report := as_report(matrix)):
        # The test case must pass or fail as the exit code does, and the cell knows which.
        reporting.write(report, terminal.write, junit=matrix)
    else:
        reporting.write(matrix, matrix_table.write)
    return matrix.exit_code
