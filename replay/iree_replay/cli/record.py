from __future__ import annotations

import math
import sys
from pathlib import Path
from typing import Any

import click

from iree_replay.cli import shared
from iree_replay.cli.reporting import Reporting, json_option, progress
from iree_replay.errors import UsageError
from iree_replay.options import Build, Invocation, Keeping, Running
from iree_replay.report import listing
from iree_replay.workflows import jobs

_THRESHOLDS = ("f16", "bf16", "f32", "f64")
_LIMIT = click.FloatRange(0, math.inf, max_open=True)


def read_programs(names: tuple[str, ...]) -> tuple[str | bytes, ...]:
    if not names:
        raise UsageError("no program was given; name a .mlir, a .vmfb or a prepared bundle")
    # A child process cannot read this one's pipes.
    return tuple(sys.stdin.buffer.read() if name in ("-", "/dev/stdin") else name for name in names)


@click.command("record", cls=shared.RuntimeCommand)
@click.argument("programs", nargs=-1, type=click.Path(readable=False, allow_dash=True))
@shared.destination
@click.option(
    "--device",
    "devices",
    multiple=True,
    metavar="URI",
    shell_complete=shared.complete_device,
    help="The device; local-task by default, or that of a prepared bundle.",
)
@click.option(
    "--module",
    "modules",
    multiple=True,
    metavar="FILE",
    help="A program, or - for stdin. Several are linked in order.",
)
@click.option("--function", metavar="NAME", help="The function to call, if there are several.")
@click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="VALUE",
    help="An argument, such as 2x2xf32=1 or @x.npy.",
)
@click.option(
    "--output",
    "outputs",
    multiple=True,
    metavar="PLACE",
    help="Where a result goes: -, @y.npy, +y.npy or nowhere.",
)
@click.option(
    "--output_max_element_count",
    type=click.IntRange(0),
    default=1024,
    metavar="N",
    help="How many elements to print.",
)
@click.option(
    "--expected_output",
    "expected",
    multiple=True,
    metavar="VALUE",
    help="A right result, which replays are judged against too.",
)
@click.option("--expected_f16_threshold", type=_LIMIT, metavar="ATOL", help="1e-3 by default.")
@click.option("--expected_bf16_threshold", type=_LIMIT, metavar="ATOL", help="1e-2 by default.")
@click.option("--expected_f32_threshold", type=_LIMIT, metavar="ATOL", help="1e-4 by default.")
@click.option("--expected_f64_threshold", type=_LIMIT, metavar="ATOL", help="1e-4 by default.")
@click.option("--expected_rtol", type=_LIMIT, default=1e-5, metavar="RTOL", help="1e-5 by default.")
@click.option(
    "--equality_mode",
    type=click.Choice(["approximate", "exact"]),
    help="With exact, all thresholds are zero.",
)
@click.option("--print_statistics", is_flag=True, help="Print the device allocator's statistics.")
# These two choose how IREE's own tool reads its files, which changes no result.
@click.option("--module_mode", type=click.Choice(["preload", "mmap"]), hidden=True)
@click.option("--parameter_mode", type=click.Choice(["preload", "mmap", "file"]), hidden=True)
@shared.places
@shared.source
@shared.building
@shared.keeping
@shared.repeat
@shared.timeout
@json_option
@shared.force
def command(
    bundle: Path,
    devices: tuple[str, ...],
    places: tuple[tuple[str, str], ...],
    build: Build,
    keeping: Keeping,
    repeat: int,
    timeout: float | None,
    reporting: Reporting,
    **line: Any,
) -> int:
    """Run a program and record it into a bundle.

    A program is a .mlir, .mlirbc or .vmfb file, or a prepared bundle. The flags of
    iree-run-module work as they are, among them --flagfile and the runtime's own, such as
    --device_allocator and --task_topology_group_count.

    \b
      iree-replay record model.mlir --function=main --input=@input.npy \\
          --parameters=model=model.safetensors --device vulkan -o gpu.ireebundle
    """
    if len(devices) > 1:
        raise UsageError(
            "a program sharded over several devices cannot be recorded; give one --device"
        )
    device = devices[0] if devices else ""
    running = Running(device, build, places, shared.runtime_flags(), repeat, timeout)
    with progress() as on_step:
        recorded = jobs.record(bundle, _invocation(line), running, keeping, on_step)
    click.echo(recorded.printed, nl=False, err=reporting.owns_stdout)
    click.echo(recorded.statistics, nl=False, err=True)
    listing.write_brief(recorded.contents, sys.stderr)
    reporting.write(recorded.contents)
    return recorded.contents.exit_code


def _invocation(line: dict[str, Any]) -> Invocation:
    exact = line["equality_mode"] == "exact"
    given = {name: 0.0 if exact else line[f"expected_{name}_threshold"] for name in _THRESHOLDS}
    return Invocation(
        read_programs(line["modules"] + line["programs"]),
        line["sources"],
        line["function"] or None,
        line["inputs"],
        line["outputs"],
        line["output_max_element_count"],
        line["expected"],
        tuple((name, atol) for name, atol in given.items() if atol is not None),
        0.0 if exact else line["expected_rtol"],
        line["print_statistics"],
    )
