"""Measures each figure of `docs/performance.md` beside its baseline, and prints them as tables.

    python -m tools.benchmark [--polygraphy PATH] [PART...]

It needs about 12 GB of free disk. For Polygraphy's rows, install `polygraphy` and `onnxruntime`
anywhere and name the command.
"""

from __future__ import annotations

import argparse
import json
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from iree_replay.bundle.reader import BundleReader
from iree_replay.compiler import targets
from iree_replay.compiler.tool import Compiler
from tools import models
from tools.models import Model
from tools.plant_fault import make_wrapper

Row = tuple[str, str, str, str]
OURS = Path(sys.executable).with_name("iree-replay")
MIB = 1 << 20
# A process's peak memory starts at its parent's, so the parent must be a small one.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(f"\\n{[os.waitstatus_to_exitcode(status), time.perf_counter() - start, usage.ru_maxrss]}")
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    # The peak resident memory of the largest process.
    memory: int
    output: str


def once(*command: object, expect: int = 0, stderr: Path = Path("stderr.txt")) -> Cost:
    with stderr.open("w+b") as errors:
        line = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
        printed = subprocess.run(line, stdout=subprocess.PIPE, stderr=errors, text=True).stdout
        output, _, figures = printed.rstrip().rpartition("\n")
        code, seconds, kibibytes = json.loads(figures)
        errors.seek(0)
        if code != expect:
            sys.exit(f"{command} exited with {code}:\n{errors.read(4000).decode()}")
        return Cost(seconds, kibibytes << 10, output)


def median(*command: object, runs: int = 5, **options) -> Cost:
    """After one run that warms the caches."""
    costs = [once(*command, **options) for _ in range(runs + 1)][1:]
    return sorted(costs, key=lambda cost: cost.seconds)[runs // 2]


def probe(name: str, *arguments: object) -> list[object]:
    return [sys.executable, "-m", "tools.benchmark_probes", pickle.dumps((name, arguments)).hex()]


def megabytes(*paths: Path) -> float:
    return sum(path.stat().st_size for path in paths) / 1e6


def versus(what: str, ours: float, theirs: float, unit: str, *, less: bool = True) -> Row:
    ratio = f"{theirs / ours:.3g}x less" if less else f"{ours / theirs:.3g}x"
    return what, f"{ours:.3g} {unit}", f"{theirs:.3g} {unit}", ratio


def compiled(model: Model, name: str, *flags: str) -> Path:
    used = targets.choose("local-task", flags).flags
    Path(name).write_bytes(Compiler().compile(model.program.read_bytes(), "model.mlir", used))
    return Path(name)


def commands(model: Model, polygraphy: str | None) -> Iterator[Row]:
    bundle, line = (
        Path("full.ireebundle"),
        [model.program, *model.arguments, "--output=", "--force"],
    )
    record, run = median(OURS, "record", *line, "-o", bundle), median(OURS, "run", bundle)
    traced = compiled(model, "stock.vmfb", "--iree-flow-trace-dispatch-tensors")
    stock_line = [OURS.with_name("iree-run-module"), f"--module={traced}", *model.arguments]
    stock = once(*stock_line, "--device=local-task", stderr=Path("trace.txt"))
    yield versus("`record`, against the stock text trace", record.seconds, stock.seconds, "s")
    yield versus("Its size", megabytes(bundle), megabytes(Path("trace.txt")), "MB")
    for how in ("save", "savez_compressed"):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            cost = once(*probe("hand_written", model, str(traced), how, folder))
            size = megabytes(*Path(folder).iterdir())
        yield versus(
            f"`record`, against a sink and `numpy.{how}`", record.seconds, cost.seconds, "s"
        )
        yield versus("Its size", megabytes(bundle), size, "MB")
    if polygraphy and model.onnx:
        save, compare = _polygraphy(model, polygraphy)
        yield versus("`record`, against Polygraphy's save", record.seconds, save.seconds, "s")
        yield versus("`run`, against Polygraphy's compare", run.seconds, compare.seconds, "s")
    else:
        yield "`run`", f"{run.seconds:.3g} s", "", ""
    with BundleReader(bundle) as reader:
        raw = sum(map(reader.blobs.check, reader.blobs.embedded())) / 1e6
        records = [each.record for scope in reader.traced for each in reader.executions(scope)]
    yield versus(
        "The bundle, against its distinct raw bytes", megabytes(bundle), raw, "MB", less=False
    )
    once(
        OURS,
        "record",
        *line,
        "--capture=stats",
        "--parameter-policy=reference",
        "-o",
        "stats.ireebundle",
    )
    yield (
        "A `stats` bundle, weights by reference",
        f"{megabytes(Path('stats.ireebundle')):.2f} MB",
        "",
        "",
    )
    plain = once(*probe("untraced_once", model, str(compiled(model, "plain.vmfb"))))
    largest = max(
        sum(r.element.byte_length(r.size) for r in each.operands + each.results) for each in records
    )
    repeated = once(OURS, "record", *line, "--repeat=3", "-o", "repeated.ireebundle")
    for name, cost in (("record", record), ("record --repeat 3", repeated), ("run", run)):
        over = f"{(cost.memory - plain.memory) / MIB:+.0f} MiB; "
        over += f"the largest dispatch is {largest / MIB:.0f}"
        yield (
            f"Peak memory of `{name}`, against untraced",
            f"{cost.memory // MIB} MiB",
            f"{plain.memory // MIB} MiB",
            over,
        )


def _polygraphy(model: Model, command: str) -> tuple[Cost, Cost]:
    import onnx

    names = [each.name for each in onnx.load(model.onnx).graph.input]
    feed = ", ".join(
        f"{name!r}: np.load({str(path)!r})" for name, path in zip(names, model.inputs, strict=True)
    )
    Path("feed.py").write_text(f"import numpy as np\ndef load_data():\n    yield {{{feed}}}\n")
    line = [command, "run", model.onnx, "--onnxrt", "--onnx-outputs", "mark", "all"]
    line += ["--data-loader-script", "feed.py"]
    return median(*line, "--save-outputs", "all.json", runs=1), median(
        *line, "--load-outputs", "all.json", runs=1
    )


def calls(model: Model) -> Iterator[Row]:
    binary, levels = str(compiled(model, "plain.vmfb")), ("full", "stats", "io")
    probes = [probe("untraced_call", model, binary)]
    probes += [probe("recorded_call", model, level, "calls.ireebundle") for level in levels]
    # In turns, so that a slow minute of the machine falls on all of them.
    rounds = [[1e3 * float(once(*each).output) for each in probes] for _ in range(3)]
    plain, *recorded = map(statistics.median, zip(*rounds, strict=True))
    for level, time_ in zip(levels, recorded, strict=True):
        yield versus(
            f"A call through `Recorder` at `{level}`, against untraced",
            time_,
            plain,
            "ms",
            less=False,
        )
    yield (
        "`diff`, where all tensors differ",
        f"{float(once(*probe('diff_rate', model, '.')).output) / 1e9:.2f} GB/s",
        "",
        "",
    )


def blame(model: Model) -> Iterator[Row]:
    once(OURS, "record", model.program, *model.arguments, "-o", "healthy.ireebundle", "--force")
    with BundleReader(Path("healthy.ireebundle")) as reader:
        names = [each.name for each in reader.executions(reader.traced[1])]
        traced = sum(scope.end.seconds for scope in reader.traced)
    kernel = next(name for name in names if "matmul" in name or "conv" in name)
    compiler = make_wrapper("faulty-compile", f"operator:{kernel}")
    line = [OURS, "run", "healthy.ireebundle", "--json=-"]
    healthy, faulty = median(*line, runs=3), median(*line, "--compiler", compiler, runs=3, expect=1)
    assert json.loads(faulty.output)["culprits"]
    added = f"{faulty.seconds - healthy.seconds:+.2f} s; a traced run takes {traced:.2f}"
    yield (
        "`run` with a fault to blame, against a match",
        f"{faulty.seconds:.3g} s",
        f"{healthy.seconds:.3g} s",
        added,
    )


def scale(model: Model, gigabytes: float) -> Iterator[Row]:
    for what, small, large in (
        ("10,000 calls against 1,000", (1000, 1), (10_000, 1)),
        ("100,000 dispatches against 10,000", (1, 10_000), (1, 100_000)),
    ):
        recording = [
            median(*probe("loop", f"{at}.ireebundle", *size), runs=1)
            for at, size in enumerate((small, large))
        ]
        running = [once(OURS, "run", f"{at}.ireebundle", "--device=local-sync") for at in range(2)]
        for name, (few, many) in (("Recording", recording), ("Replaying", running)):
            row = versus(f"{name} {what}", many.seconds, few.seconds, "s", less=False)
            yield *row[:3], f"{row[3]}; memory {(many.memory - few.memory) / MIB:+.0f} MiB"
    rate = float(once(*probe("large_diff_rate", ".", 1 << 23)).output)
    yield "`diff`, where all tensors differ and each takes 32 MiB", f"{rate / 1e9:.2f} GB/s", "", ""
    once(*probe("grow", model, "large.ireebundle", gigabytes * 1e9))
    once(*probe("loop", "tiny.ireebundle", 1, 1))
    read = "import iree_replay, sys; bundle = iree_replay.open_bundle(sys.argv[1])"
    read += "; bundle.dispatches[-1].results[0].numpy()"
    for what, command in (
        ("`show`", [OURS, "show"]),
        ("Reading one tensor", [sys.executable, "-c", read]),
    ):
        large, tiny = (median(*command, f"{name}.ireebundle").seconds for name in ("large", "tiny"))
        yield versus(
            f"{what}, in {gigabytes:g} GB against a tiny bundle", large, tiny, "s", less=False
        )
    Path("large.ireebundle").unlink()


def main() -> None:
    parts = ["commands", "calls", "blame", "scale"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; all by default"
    )
    parser.add_argument("--polygraphy", default=shutil.which("polygraphy"))
    parser.add_argument("--models", nargs="+", default=["minilm", "resnet18"])
    parser.add_argument(
        "--own",
        nargs="+",
        metavar="FILE",
        help="MLIR with a `main`, its weights of scope `model`, its inputs",
    )
    parser.add_argument("--gigabytes", type=float, default=10)
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    own = [Path(each).absolute() for each in options.own or ()]
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch:
        os.chdir(scratch)
        chosen = {own[0].name: Model(None, own[0], own[1], "main", tuple(own[2:]))} if own else {}
        chosen = chosen or {
            name: getattr(models, name)(Path(scratch, name)) for name in options.models
        }
        for number, (name, model) in enumerate(chosen.items()):
            rows = {
                "commands": commands(model, options.polygraphy),
                "calls": calls(model),
                "blame": blame(model),
                "scale": () if number else scale(model, options.gigabytes),
            }
            print(f"\n| {name} | Ours | Baseline | |\n| --- | --- | --- | --- |")
            for row in (row for part in options.parts or parts for row in rows[part]):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
