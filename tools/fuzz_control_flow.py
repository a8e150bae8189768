"""Records random programs of loops and branches, and reports those that tracing breaks.

    python -m tools.fuzz_control_flow --count 50 --seed 0

Traces change how IREE schedules and frees buffers, and most of all around control flow. The
programs work on integers, so both builds must give the same bits. One whose untraced build fails
is IREE's own fault, and is only counted.
"""

from __future__ import annotations

import argparse
import collections
import itertools
import random
import sys
import tempfile
from pathlib import Path

import iree_replay
from iree_replay.errors import CompileError
from iree_replay.options import Capture, Invocation, Keeping, Running
from iree_replay.workflows import jobs

_TYPE = "tensor<4x4xi32>"
_INPUTS = "4x4xi32=" + " ".join(str(at * at + 3) for at in range(16)), "3"


class Program:
    def __init__(self, seed: int) -> None:
        self._random, self._names = random.Random(seed), (f"%v{at}" for at in itertools.count())
        self._lines = [
            f"func.func @main(%x: {_TYPE}, %n: i32) -> {_TYPE} {{",
            *(f"%c{at} = arith.constant {at} : index" for at in range(3)),
            f"%zeros = arith.constant dense<0> : {_TYPE}",
            "%steps = arith.index_cast %n : i32 to index",
        ]
        values = self._block(["%x"], "%steps", 0)
        self._lines += [f"return {self._product(values[-1], self._pick(values))} : {_TYPE}", "}"]

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def _pick(self, values: list[str]) -> str:
        return self._random.choice(values[-4:])

    def _add(self, text: str) -> str:
        self._lines.append(f"{(name := next(self._names))} = {text}")
        return name

    def _product(self, left: str, right: str) -> str:
        operands = f"ins({left}, {right} : {_TYPE}, {_TYPE}) outs(%zeros : {_TYPE})"
        return self._add(f"linalg.matmul {operands} -> {_TYPE}")

    def _block(self, outer: list[str], index: str, depth: int) -> list[str]:
        values = list(outer)
        for _ in range(self._random.randint(0, 3) if depth else 4):
            kind = self._random.choice(["product", "product", "sum", "if", "for"][: 5 - depth])
            left, right = values[-1], self._pick(values)
            if kind == "product":
                values.append(self._product(left, right))
            elif kind == "sum":
                values.append(self._add(f"arith.addi {left}, {right} : {_TYPE}"))
            elif kind == "if":
                values.append(self._branch(values, index, depth))
            else:
                values += self._loop(values, depth)
            if kind == "if" and depth:
                values.append(self._product(values[-1], self._pick(values)))
        return values

    def _branch(self, values: list[str], index: str, depth: int) -> str:
        rest = self._add(f"arith.remui {index}, %c2 : index")
        even = self._add(f"arith.cmpi eq, {rest}, %c0 : index")
        name = self._add(f"scf.if {even} -> {_TYPE} {{")
        for closing in ("} else {", "}"):
            inner = self._block(values, index, depth + 1)
            self._lines += [f"scf.yield {self._random.choice(inner[-2:])} : {_TYPE}", closing]
        return name

    def _loop(self, values: list[str], depth: int) -> list[str]:
        name, index, first, second = itertools.islice(self._names, 4)
        carried = f"iter_args({first} = {values[-1]}, {second} = {self._pick(values)})"
        types = f"{_TYPE}, {_TYPE}"
        self._lines.append(
            f"{name}:2 = scf.for {index} = %c0 to %steps step %c1 {carried} -> ({types}) {{"
        )
        inner = self._block(
            [*values, first, second, self._product(first, second)], index, depth + 1
        )
        self._lines += [f"scf.yield {inner[-1]}, {self._pick(inner)} : {types}", "}"]
        return [f"{name}#1", f"{name}#0"]


def outcome(text: str, device: str, bundle: Path) -> str:
    def record(level: str) -> bool:
        invocation = Invocation((text.encode(),), inputs=_INPUTS)
        running, keeping = (
            Running(device, repeat=2, timeout=20),
            Keeping(Capture(level), force=True),
        )
        found = jobs.record(bundle, invocation, running, keeping).contents
        return not found.exit_code and not found.tracing_changed_result

    try:
        if record("full"):
            return "sound" if iree_replay.open_bundle(bundle).dispatches else "BROKEN"
        return "BROKEN" if record("io") else "fails untraced"
    except CompileError:
        return "fails untraced"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="that of the first program")
    parser.add_argument("--device", default="local-task", metavar="URI")
    options = parser.parse_args()
    seeds = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(options.seed, options.seed + options.count):
            found = outcome(str(Program(seed)), options.device, Path(scratch, "a.ireebundle"))
            seeds[found].append(seed)
    for found, which in seeds.items():
        print(f"{found}: {len(which)}", *([] if found == "sound" else which))
    sys.exit("BROKEN" in seeds)


if __name__ == "__main__":
    main()
