"""Makes a wrapper around `iree-compile` that miscompiles chosen kernels, for `--compiler PATH`.

    python tools/plant_fault.py -o WRAPPER KIND:KERNEL... [--only untraced|traced|program]

KERNEL is any part of a kernel's name, and every kernel that has it gets the fault: `dispatch_1_`
leaves `dispatch_10` alone. The wrapper stops at `executable-sources`, edits and compiles on, so
the flow IR stays healthy, as it does under a real fault in code generation.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

KINDS = {
    "operator": "one arithmetic operator is replaced by another",
    "constant": "a constant, or else the result, is 0.05% too large",
    "f16-accumulate": "every sum is rounded to f16's precision after each step",
    "element": "the middle element of the result grows by its magnitude, and by at least 1",
    "nan": "the middle element of the result is NaN",
    "bias-sign": "a broadcast operand is subtracted instead of added",
    "crash": "the kernel writes to an unmapped address (llvm-cpu only)",
    "hang": "the kernel never returns (llvm-cpu only)",
}
ONLY = {
    "untraced": "only where the IR has no trace operations",
    "traced": "only where it has",
    "program": "only in a whole program, not in kernels that run alone",
}
_PHASE = "executable-sources"
_HEALTHY_PHASES = (
    *("start", "input", "abi", "preprocessing", "global-optimization", "dispatch-creation"),
    *("flow", "stream", _PHASE),
)
_HERE = Path(__file__).resolve()


@dataclass(frozen=True)
class Fault:
    kind: str
    kernel: str

    @staticmethod
    def parse(text: str) -> Fault:
        kind, _, kernel = text.partition(":")
        if kind not in KINDS or not kernel:
            raise ValueError(f"{text!r} is not KIND:KERNEL; the kinds are {', '.join(KINDS)}")
        return Fault(kind, kernel)


def make_wrapper(path: str | Path, *faults: str, only: str | None = None) -> Path:
    """Writes an executable that stands in for the installed `iree-compile`, under any name."""
    from iree_replay.compiler.tool import Compiler

    if not [Fault.parse(fault) for fault in faults]:
        raise ValueError("no fault to plant; give at least one KIND:KERNEL")
    if only is not None and only not in ONLY:
        raise ValueError(f"only={only!r} is none of {', '.join(ONLY)}")
    run = "import sys; sys.path[0] = sys.argv[1]; from tools.plant_fault import wrap; wrap()"
    held = [str(_HERE.parent.parent), str(Compiler().path), only or "", *faults]
    # The compile cache knows a wrapper by its text, which must change when the faults' code does.
    code = _HERE.read_bytes() + _HERE.with_name("kernel_faults.py").read_bytes()
    wrapper = Path(path).absolute()
    wrapper.parent.mkdir(parents=True, exist_ok=True)
    wrapper.write_text(
        f"#!/bin/sh\n# From tools/plant_fault.py, {hashlib.sha256(code).hexdigest()[:16]}.\n"
        f'exec {shlex.join([sys.executable, "-c", run, *held])} -- "$@"\n'
    )
    wrapper.chmod(0o755)
    return wrapper


@dataclass(frozen=True)
class _Command:
    """The arguments of `iree-compile`, sorted by the step that needs them."""

    source: str
    flags: tuple[str, ...]
    first_step: tuple[str, ...]
    last_step: tuple[str, ...]
    # Whether it ends, or never starts, before kernels become code.
    healthy: bool

    @staticmethod
    def parse(arguments: Sequence[str]) -> _Command:
        source, healthy = "-", False
        flags: list[str] = []
        first: list[str] = []
        last: list[str] = []
        rest = iter(arguments)
        for argument in rest:
            name, equals, value = argument.lstrip("-").partition("=")
            if not argument.startswith("-") or argument == "-":
                if argument == "-" or Path(argument).exists():
                    source = argument
                else:  # The value of the flag before it.
                    flags.append(argument)
            elif name in ("o", "compile-to", "compile-from", "iree-input-type"):
                value = value if equals else next(rest, "")
                (last if name in ("o", "compile-to") else first).append(f"--{name}={value}")
                healthy |= name == "compile-to" and value in _HEALTHY_PHASES
            else:
                flags.append(argument)
                healthy |= name == "version" or name.startswith(("help", "iree-hal-list"))
        return _Command(source, tuple(flags), tuple(first), tuple(last), healthy)


def wrap() -> None:
    """What a wrapper runs. Its arguments are those that `make_wrapper` holds, then its own."""
    end = sys.argv.index("--")
    (compiler, only, *faults), arguments = sys.argv[2:end], sys.argv[end + 1 :]
    command = _Command.parse(arguments)
    if command.healthy:
        os.execv(compiler, [compiler, *arguments])
    piped = sys.stdin.buffer.read() if command.source == "-" else None
    text = Path(command.source).read_bytes() if piped is None else piped
    if not _applies(only, text, command.flags):
        sys.exit(subprocess.run([compiler, *arguments], input=piped).returncode)
    with tempfile.TemporaryDirectory(prefix="plant-fault-") as scratch:
        # Text, because bytecode at this phase loses the data of `dense_resource` constants.
        middle = Path(scratch, "sources.mlir")
        stop = [f"--compile-to={_PHASE}", "--mlir-print-debuginfo", f"--o={middle}"]
        step = [compiler, command.source, *command.flags, *command.first_step, *stop]
        with subprocess.Popen(step, stdin=subprocess.PIPE) as first:
            # Loading MLIR takes a while, which can pass while the compiler works.
            from tools import kernel_faults

            first.communicate(piped)
        if first.returncode:
            sys.exit(first.returncode)
        try:
            kernel_faults.plant(middle, [Fault.parse(fault) for fault in faults])
        except kernel_faults.DoesNotApply as error:
            sys.exit(f"plant_fault: error: {error}")
        step = [compiler, str(middle), *command.flags, *command.last_step]
        sys.exit(subprocess.run([*step, f"--compile-from={_PHASE}"]).returncode)


def _applies(only: str, text: bytes, flags: Sequence[str]) -> bool:
    traced = b"tensor.trace" in text or any("trace-dispatch-tensors" in flag for flag in flags)
    # A program's flow IR has been through the pass that wraps its entry points; kernels that
    # were cut out of it have not.
    alone = b"flow.executable" in text and b"iree.abi." not in text
    return {"untraced": not traced, "traced": traced, "program": not alone, "": True}[only]


def main() -> None:
    def listed(title: str, meanings: dict[str, str]) -> str:
        return "\n".join([title, *(f"  {name:16}{text}" for name, text in meanings.items())])

    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"{listed('kinds:', KINDS)}\n\n{listed('--only:', ONLY)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("faults", nargs="+", metavar="KIND:KERNEL")
    parser.add_argument("-o", dest="wrapper", required=True, type=Path, help="the script to write")
    parser.add_argument("--only", choices=ONLY, help="plant the faults in some builds only")
    parser.add_argument("--force", action="store_true", help="overwrite WRAPPER")
    options = parser.parse_args()
    if options.wrapper.exists() and not options.force:
        parser.error(f"{options.wrapper} exists; choose another name, or pass --force")
    try:
        make_wrapper(options.wrapper, *options.faults, only=options.only)
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
