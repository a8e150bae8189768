"""The options that several commands take. Each group reaches a command as one object."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, get_args

import click

from iree_replay.compiler import flags
from iree_replay.options import (
    Build,
    Capture,
    Description,
    Judging,
    Keeping,
    Level,
    ParameterPolicy,
    Preset,
    Tolerance,
)
from iree_replay.runtime.flags import is_runtime_flag
from iree_replay.values.flagfile import expand_flagfiles, read_flagfile

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


class _File(click.Path):
    """Refuses the empty path that an unset variable leaves, which would mean this folder."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":
            self.fail("the path is empty", param, ctx)
        return super().convert(value, param, ctx)


FILE = _File(path_type=Path, readable=False)
# For text that is mostly a path, which the shell can then complete.
FILE_NAME = _File(readable=False)


def complete_device(_context: click.Context, _option: click.Parameter, typed: str) -> list[str]:
    drivers = "local-task", "local-sync", "vulkan", "cuda", "hip", "metal"
    return [driver for driver in drivers if driver.startswith(typed)]


def group(make: Callable[..., object], *options: Decorator) -> Decorator:
    """Adds options whose values go to `make`. The command gets its result, under its name."""
    names = inspect.signature(make).parameters

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def gathered(**values: Any) -> Any:
            own = {name: values.pop(name) for name in names if name in values}
            return command(**values, **{make.__name__.lstrip("_"): make(**own)})

        decorated: Callable[..., Any] = gathered
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


def choice(literal: object) -> click.Choice[str]:
    return click.Choice(get_args(literal), case_sensitive=False)


class RuntimeCommand(click.Command):
    """Also takes `--flagfile`, and the flags of IREE's runtime, which `runtime_flags` returns."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args = args if ctx.resilient_parsing else expand_flagfiles(args)
        ctx.meta[__name__] = tuple(filter(is_runtime_flag, args))
        args = [each for arg in args if not is_runtime_flag(arg) for each in _switch(arg)]
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if error.option_name.startswith(("--iree-", "--mlir-")):
                advice = f"give it as --compile-flag={error.option_name}..."
                raise click.UsageError(f"{error.option_name} is the compiler's; {advice}") from None
            raise


def runtime_flags() -> tuple[str, ...]:
    found: tuple[str, ...] = click.get_current_context().meta.get(__name__, ())
    return found


def _switch(argument: str) -> list[str]:
    """IREE's tools let a switch take a value."""
    name, _, value = argument.partition("=")
    if name == "--print_statistics" and value.lower() in ("true", "1", "false", "0"):
        return [name] * (value.lower() in ("true", "1"))
    return [argument]


def _build(
    compile_flag: tuple[str, ...],
    compile_flagfile: tuple[Path, ...],
    drop_flag: tuple[str, ...],
    compiler: str | None,
    python: str | None = None,
    trust_flags: bool = False,
    stored_binary: bool = False,
) -> Build:
    filed = [flag for path in compile_flagfile for flag in read_flagfile(path)]
    own = flags.merge(filed, Build(compile_flag, drop_flag))
    return Build(own, drop_flag, trust_flags, compiler, python, stored_binary)


_COMPILING = (
    click.option(
        "--compile-flag",
        multiple=True,
        metavar="FLAG",
        help="Add a compiler flag, or override one by name.",
    ),
    click.option(
        "--compile-flagfile",
        multiple=True,
        type=FILE,
        metavar="FILE",
        help="Read compiler flags, one a line.",
    ),
    click.option("--drop-flag", multiple=True, metavar="NAME", help="Leave out a stored flag."),
    click.option("--compiler", type=FILE_NAME, metavar="PATH", help="Use another iree-compile."),
)
_PYTHON = click.option(
    "--python",
    type=FILE_NAME,
    metavar="PATH",
    help="Compile and run in another environment, with its IREE.",
)
_TRUST = click.option(
    "--trust-flags", is_flag=True, help="Apply stored flags that are not known to be harmless."
)
_STORED = click.option(
    "--stored-binary", is_flag=True, help="Run the stored .vmfb instead of recompiling."
)

compiling = group(_build, *_COMPILING)
building = group(_build, *_COMPILING, _PYTHON)
recompiling = group(_build, *_COMPILING, _TRUST)
extracting = group(_build, *_COMPILING, _PYTHON, _TRUST)
rebuilding = group(_build, *_COMPILING, _PYTHON, _TRUST, _STORED)


def _judging(
    tolerance: Preset,
    atol: float | None,
    rtol: float | None,
    outputs_only: bool = False,
    fail_fast: bool = False,
) -> Judging:
    return Judging(Tolerance(tolerance, atol, rtol), outputs_only, fail_fast)


_TOLERANCE = (
    click.option(
        "--tolerance",
        type=choice(Preset),
        default="default",
        help="How far floats may differ. The default adapts to each kernel.",
    ),
    click.option("--atol", type=float, help="Pass elements within atol + rtol * |recorded|."),
    click.option("--rtol", type=float, help="See --atol."),
)
tolerating = group(_judging, *_TOLERANCE)
judging = group(
    _judging,
    *_TOLERANCE,
    click.option("--outputs-only", is_flag=True, help="Let the outputs alone decide the verdict."),
    click.option("--fail-fast", is_flag=True, help="Stop at the first dispatch out of tolerance."),
)


def _description(title: str, notes: str, label: tuple[str, ...]) -> Description:
    # An argument that is not UTF-8 arrives with surrogates, which no bundle can hold.
    title, notes, *labels = (
        os.fsencode(each).decode(errors="replace") for each in (title, notes, *label)
    )
    return Description(title, notes, tuple(labels))


def _keeping(
    capture: Level,
    kernels: tuple[str, ...],
    dispatches: tuple[str, ...],
    calls: tuple[str, ...],
    trace_operands: bool,
    parameter_policy: ParameterPolicy,
    title: str,
    notes: str,
    label: tuple[str, ...],
    unbuffered: bool,
) -> Keeping:
    kept = Capture.parse(capture, kernels, dispatches, calls, trace_operands)
    force = click.get_current_context().params["force"]
    return Keeping(kept, _description(title, notes, label), parameter_policy, unbuffered, force)


trace_operands = click.option(
    "--trace-operands",
    is_flag=True,
    help="Trace every use of a value, to see if it changes between uses.",
)
_DESCRIBING = (
    click.option("--title", default="", help="A title for the bundle."),
    click.option("--notes", default="", help="Notes for whoever opens it."),
    click.option("--label", multiple=True, help="A label, such as known-bug."),
)
describing = group(_description, *_DESCRIBING)
keeping = group(
    _keeping,
    click.option(
        "--capture",
        type=choice(Level),
        default="full",
        help="Keep each dispatch's tensors (the default), its statistics, or calls only.",
    ),
    click.option(
        "--kernels",
        multiple=True,
        metavar="PATTERN",
        help="Keep tensors only of kernels whose name holds this.",
    ),
    click.option(
        "--dispatches",
        multiple=True,
        metavar="RANGE",
        help="Keep tensors only of these ids: 7, 7-12 or 7-.",
    ),
    click.option(
        "--calls",
        multiple=True,
        metavar="RANGE",
        help="Keep tensors only of these calls' dispatches.",
    ),
    trace_operands,
    click.option(
        "--parameter-policy",
        type=choice(ParameterPolicy),
        default="embed",
        help="Store the weights (the default), or their path and digests.",
    ),
    *_DESCRIBING,
    click.option(
        "--unbuffered",
        is_flag=True,
        help="Write each dispatch at once: slower, but a crash loses none.",
    ),
)


def _places(parameters: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    """A file with no `SCOPE=` is for the unnamed scope, as in IREE's tools."""
    split = (
        ("", "", each) if "=" not in each or os.path.lexists(each) else each.partition("=")
        for each in parameters
    )
    return tuple((scope, path) for scope, _, path in split)


places = group(
    _places,
    click.option(
        "--parameters",
        multiple=True,
        type=FILE_NAME,
        metavar="[SCOPE=]FILE",
        help="Weights: .irpa, .safetensors or .gguf.",
    ),
)
destination = click.option(
    "-o", "bundle", required=True, type=FILE, metavar="BUNDLE", help="The bundle to write."
)
source = click.option(
    "--source",
    "sources",
    multiple=True,
    type=FILE_NAME,
    metavar="FILE",
    help="The MLIR of a .vmfb, one for each. Give its flags too.",
)
timeout = click.option(
    "--timeout", type=float, metavar="SECONDS", help="Give up on a call that takes longer."
)
repeat = click.option(
    "--repeat",
    type=int,
    default=1,
    metavar="N",
    help="Run N times, and name the first dispatch that varies.",
)
force = click.option("--force", is_flag=True, help="Overwrite files that exist.")
