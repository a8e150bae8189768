"""A repro's folder: its files, and the script that hands them to IREE's own tools.

No file is named after anything in a bundle, and whatever the script takes from one is quoted.
"""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.records import Program
from iree_replay.compiler import caller, flags, targets
from iree_replay.drift import thresholds
from iree_replay.drift.thresholds import Check
from iree_replay.errors import UsageError
from iree_replay.options import Running
from iree_replay.runtime import flags as runtime_flags
from iree_replay.runtime.parameters import Weights, save_weights
from iree_replay.values.elements import ElementType
from iree_replay.values.tensor import Opaque, Scalar, Tensor, Value, type_name

SCRIPT = "run.sh"
# What the script prints between compiling and running.
RUNNING = "Running the repro."
# `git bisect run` skips a commit that gives this.
NOT_BUILT = 125

_HEAD = f"""#!/bin/sh
# Exits with 1 while the fault is there, with 0 once it is gone, and with {NOT_BUILT} if it cannot
# be tried. IREE_COMPILE and IREE_RUN_MODULE name other tools than those on the PATH.
compile=${{IREE_COMPILE:-iree-compile}} run=${{IREE_RUN_MODULE:-iree-run-module}}
case $compile in [!/]*/*) compile=$PWD/$compile ;; esac
case $run in [!/]*/*) run=$PWD/$run ;; esac
case $0 in */*) CDPATH='' cd -- "${{0%/*}}/" || exit {NOT_BUILT} ;; esac
"""


@dataclass(frozen=True)
class Expected:
    """A result of the last call or, if `in_place`, an argument as that call leaves it."""

    position: int
    in_place: bool
    # A value of the type that the program has there.
    found: Tensor | Scalar
    check: Check

    def __str__(self) -> str:
        return f"{'argument' if self.in_place else 'result'} {self.position}"


class Repro:
    """Collects what one side's build needs to run on that side's device."""

    def __init__(self, folder: Path, bundle: BundleReader, context: int, running: Running) -> None:
        self.device = bundle.context(context).device.uri
        self._folder, self._running = folder, running
        self._warnings: list[str] = []
        self._compiles: list[str] = []
        self._target_flags: list[str] = []
        self._arguments = [
            f"--device={self.device}",
            *self._vetted(bundle.header.runtime_flags, runtime_flags.is_harmless),
        ]

    def flags_of(self, program: Program) -> list[str]:
        """Those that its target was built with."""
        target = targets.choose(self.device, (*program.target_flags, *program.flags))
        return self._vetted(list(dict.fromkeys(target.flags)), flags.is_harmless)

    def add_source(self, stem: str, text: bytes, compile_flags: Sequence[str]) -> None:
        (self._folder / f"{stem}.mlir").write_bytes(text)
        start = f'"$compile" {stem}.mlir -o {stem}.vmfb'
        self._compiles.append(_command(start, compile_flags, NOT_BUILT))
        self._arguments.append(f"--module={stem}.vmfb")
        self._target_flags = [flag for flag in compile_flags if "target" in flags.name_of(flag)]

    def add_binary(self, stem: str, binary: bytes) -> None:
        (self._folder / f"{stem}.vmfb").write_bytes(binary)
        self._arguments.append(f"--module={stem}.vmfb")

    def add_weights(self, number: int, weights: Weights) -> None:
        name = f"weights_{number}.irpa"
        save_weights(weights, self._folder / name)
        self._arguments.append(f"--parameters={f'{weights.scope}=' * bool(weights.scope)}{name}")

    def finish(
        self, calls: Sequence[caller.Call], expected: Sequence[Expected], last_module: str
    ) -> list[str]:
        """Writes the script that makes these calls, and returns any warnings."""
        inputs = (value for call in calls for value in call.arguments)
        for number, value in enumerate(inputs):
            self._arguments.append(f"--input={self._spelled(value, f'input_{number}.bin')}")
        outputs = [
            caller.Output(e.position, e.in_place, e.found, thresholds.comparable(e.check.right))
            for e in expected
        ]
        if caller.is_needed(calls, outputs, last_module):
            target = targets.choose(self.device, self._target_flags).flags
            used = [*target, "--iree-input-demote-f64-to-f32=false"]
            self.add_source("calls", caller.caller(calls, outputs).encode(), used)
            self._write_script(caller.FUNCTION, [each.check for each in expected])
        else:
            signature, checks = calls[0].signature, {e.position: e.check for e in expected}
            self._write_script(signature.name, list(map(checks.get, range(len(signature.results)))))
        return self._warnings + [
            f"iree-run-module compares {each} ({each.check.right.type}) bit for bit, so a right "
            "result that is rounded another way fails too."
            for each in expected
            if thresholds.is_stricter(each.check)
        ]

    def _write_script(self, function: str, results: Sequence[Check | None]) -> None:
        """`results` has a check, or None, for each result of the function."""
        checks = [each for each in results if each is not None]
        positions = [at for at, each in enumerate(results) if each is not None]
        expected = [
            self._spelled(thresholds.comparable(check.right), f"expected_{at}.bin")
            for at, check in zip(positions, checks, strict=True)
        ]
        runs = []
        for each in thresholds.rounds(checks):
            arguments = [*self._arguments, f"--function={function}"]
            chosen = {positions[at]: expected[at] for at in each.checks}
            for at in range(len(results) if chosen else 0):
                arguments.append(f"--expected_output={chosen.get(at, '(ignored)')}")
            arguments += [f"--expected_{name}_threshold={v:g}" for name, v in each.atol.items()]
            arguments += [f"--expected_rtol={each.rtol:g}"] * bool(each.atol)
            runs.append(_command('"$run"', arguments, 1))
        script = self._folder / SCRIPT
        # Without this, a missing tool or driver would pass for the fault.
        driver = shlex.quote(f"--list_devices={self.device.partition(':')[0]}")
        probe = f'"$run" {driver} >/dev/null || exit {NOT_BUILT}\n'
        parts = [_HEAD, probe, *self._compiles, f"echo '{RUNNING}'\n", *runs]
        script.write_text("\n".join(parts), encoding="utf-8", errors="surrogateescape")
        script.chmod(script.stat().st_mode | 0o111)

    def _vetted(self, stored: Sequence[str], is_harmless: Callable[[str], bool]) -> list[str]:
        """A flag that the replay dropped may be what causes the fault, so it stays if it may."""
        build = self._running.build
        typed = (*build.flags, *self._running.runtime_flags)
        risky = [f for f in stored if not (build.trust_flags or f in typed or is_harmless(f))]
        dropped = set(map(flags.name_of, (*typed, *build.drop_flags)))
        if refused := [flag for flag in risky if flags.name_of(flag) not in dropped]:
            raise flags.untrusted(refused)
        self._warnings += [f"The repro lacks {flag}; --trust-flags keeps it." for flag in risky]
        kept = [flag for flag in stored if flag not in risky]
        flags.check_own(kept)
        return kept

    def _spelled(self, value: Value, file_name: str) -> str:
        if value is None:
            return "(null)"
        if isinstance(value, Scalar):
            return repr(value.value)
        if isinstance(value, Tensor) and value.container != "vm.buffer":
            # The tool reads several types wrongly from a `.npy`, and all of them well as bytes.
            (self._folder / file_name).write_bytes(value.data.data)
            type_ = type_name(ElementType(value.element.hal_code), value.shape)
            return f"{'&' * (value.container == 'hal.buffer')}{type_}=@{file_name}"
        kind = "a list" if isinstance(value, tuple) else "a VM buffer"
        kind = value.description if isinstance(value, Opaque) else kind
        raise UsageError(
            f"iree-run-module cannot pass {kind} as an argument; extract one kernel with "
            "--dispatch, or hand over the bundle itself"
        )


def _command(start: str, arguments: Sequence[str], failure: int) -> str:
    return " \\\n  ".join([start, *map(shlex.quote, arguments)]) + f" || exit {failure}\n"
