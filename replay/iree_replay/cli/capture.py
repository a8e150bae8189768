from __future__ import annotations

import sys
from pathlib import Path

import click

from iree_replay.cli import shared
from iree_replay.cli.reporting import Reporting, json_option, progress
from iree_replay.errors import exit_code
from iree_replay.options import Build, Keeping, Running
from iree_replay.report import listing
from iree_replay.report.text import write_error


@click.command("capture", context_settings={"allow_interspersed_args": False})
@click.argument("application", nargs=-1, required=True, metavar="-- COMMAND...")
@shared.destination
@click.option("--live", is_flag=True, help="Trace each call in the process, not afterwards.")
@shared.source
@shared.compiling
@shared.keeping
@shared.timeout
@json_option
@shared.force
def command(
    application: tuple[str, ...],
    bundle: Path,
    live: bool,
    sources: tuple[str, ...],
    build: Build,
    keeping: Keeping,
    timeout: float | None,
    reporting: Reporting,
    force: bool,
) -> int:
    """Record an unchanged Python program that uses iree.runtime.

    Its output and exit status stay its own. Where it compiles with iree.compiler, the source and
    flags are taken from there. Where it loads a .vmfb, give --source and --compile-flag.

    \b
      iree-replay capture -o app.ireebundle -- python app.py
    """
    from iree_replay.workflows.capture.command import Application, capture

    stdout = sys.stderr.fileno() if reporting.owns_stdout else None
    running = Running(build=build, timeout=timeout)
    given = Application(application, sources, live, stdout)
    captured = capture(bundle, given, running, keeping, progress)
    if captured.contents:
        listing.write_brief(captured.contents, sys.stderr)
        reporting.write(captured.contents)
    if captured.error is None:
        return captured.status
    write_error(captured.error)
    return captured.status or exit_code(captured.error)
