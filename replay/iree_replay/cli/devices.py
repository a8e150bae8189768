from __future__ import annotations

from pathlib import Path

import click

from iree_replay.cli import shared
from iree_replay.cli.reporting import Reporting, json_option, progress
from iree_replay.errors import UsageError
from iree_replay.options import Build, Running
from iree_replay.report import inventory
from iree_replay.workflows.device_check import Keep, check_devices, list_devices


@click.command("devices", cls=shared.RuntimeCommand)
@click.option("--check", is_flag=True, help="Test each usable device on every element type.")
@click.option(
    "--device",
    "devices",
    multiple=True,
    metavar="URI",
    shell_complete=shared.complete_device,
    help="Only this one. Repeatable.",
)
@click.option(
    "--keep", type=shared.FILE, metavar="DIR", help="Record each type that fails as a bundle."
)
@shared.compiling
@click.option(
    "--timeout",
    type=float,
    default=60,
    metavar="SECONDS",
    help="Give up on a driver, a compile or a call that takes longer; 60 by default.",
)
@json_option
@shared.force
def command(
    check: bool,
    devices: tuple[str, ...],
    keep: Path | None,
    build: Build,
    timeout: float,
    reporting: Reporting,
    force: bool,
) -> int:
    """List the devices, and why the others cannot be used.

    With --check, exits with 1 if a type is wrong, and with 3 if one crashes or hangs.

    \b
      iree-replay devices
      iree-replay devices --check --device vulkan --keep faults
    """
    if not check and (keep is not None or build != Build()):
        raise UsageError("--keep and the compiler options belong to the check; give --check too")
    running = Running(build=build, runtime_flags=shared.runtime_flags(), timeout=timeout)
    with progress() as on_step:
        found = list_devices(devices, running)
        if check:
            found = check_devices(found, running, Keep(keep, force) if keep else None, on_step)
    reporting.write(found, inventory.write)
    return found.exit_code
