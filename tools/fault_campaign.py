"""Plants faults across a model's kernels, and counts how often `iree-replay run` names them.

Each fault is planted once in the recording and once in the replay. A trial passes if every
planted kernel has a culprit, no other kernel has one, each culprit's `wrong_side` is right, and
tracing is not suspected.

For MiniLM, take `onnx/model.onnx` of `Xenova/all-MiniLM-L6-v2` on huggingface.co, and the ids of
128 tokens as a 1x128 array of int64:

    iree-import-onnx model.onnx --opset-version 17 --externalize-params -o minilm.mlir
    python -m tools.fault_campaign minilm.mlir --parameters=model=minilm_params.irpa \\
        --function=torch_jit --input=@ids.npy --input=1x128xi64=1 --input=1x128xi64=0

Arguments that are not listed below go to `iree-replay record`.
"""

from __future__ import annotations

import argparse
import collections
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from iree_replay.compiler import targets
from iree_replay.compiler.tool import Compiler
from tools import kernel_faults
from tools.plant_fault import Fault, make_wrapper

_ROTATION = ("f16-accumulate", "operator", "element", "nan")
# The hardest to see: one is small, and softmax cancels the other in the key projection.
_EVERYWHERE = ("constant", "bias-sign")
_PAIRS = (("constant", "element"), ("operator", "constant"), ("element", "f16-accumulate"))
_SIDES = ("recorded", "replayed")
_ROW = "{:<7}{:<10}{:<10}{:<9}{}"


class CommandFailed(Exception):
    pass


@dataclass(frozen=True)
class Campaign:
    model: Path
    record_flags: tuple[str, ...]
    record_device: str
    replay_device: str
    folder: Path

    def record(self, name: str, *flags: str) -> Path:
        bundle = self.folder / f"{name}.ireebundle"
        place = ["-o", str(bundle), "--force", "--device", self.record_device]
        _iree_replay("record", str(self.model), *place, *self.record_flags, *flags)
        return bundle

    def run(self, bundle: Path, name: str, *flags: str) -> Any:
        text = _iree_replay("run", str(bundle), "--device", self.replay_device, "--json=-", *flags)
        (self.folder / f"{name}.json").write_text(text)
        return json.loads(text)

    def trial(self, healthy: Path, name: str, faults: Sequence[str], side: str) -> Any:
        compiler = f"--compiler={make_wrapper(self.folder / f'compiler-{name}', *faults)}"
        if side == "replayed":
            return self.run(healthy, f"{name}-{side}", compiler)
        return self.run(self.record("faulty", compiler), f"{name}-{side}")


def _iree_replay(*arguments: str) -> str:
    command = Path(sys.executable).with_name("iree-replay")
    done = subprocess.run([command, *arguments], capture_output=True, text=True)
    if done.returncode not in (0, 1):
        last = " ".join(done.stderr.splitlines()[-3:])
        raise CommandFailed(f"{arguments[0]} exited with {done.returncode}: {last}")
    return done.stdout


def plan(model: Path, kernels: Sequence[str]) -> list[tuple[str, ...]]:
    """The kinds in turn across the kernels, two more wherever they apply, then pairs.

    Integer kernels are left out: a wrong index makes the next kernel read out of bounds.
    """
    flags = [*targets.choose("local-task", []).flags, "--compile-to=executable-sources"]
    sources = Compiler().compile(model.read_bytes(), model.name, flags)
    kinds = kernel_faults.applicable(sources, [*_ROTATION, *_EVERYWHERE])
    floats = [kernel for kernel in kernels if "nan" in kinds[kernel]]
    trials: list[tuple[str, ...]] = []
    used: collections.Counter[str] = collections.Counter()
    for kernel in floats:
        kind = min((kind for kind in _ROTATION if kind in kinds[kernel]), key=used.__getitem__)
        used[kind] += 1
        trials.append((f"{kind}:{kernel}",))
    trials += [(f"{kind}:{k}",) for kind in _EVERYWHERE for k in floats if kind in kinds[k]]
    unused = floats[::-1]
    for pair in _PAIRS:
        faults = []
        for kind in pair:
            for kernel in itertools.islice((k for k in unused if kind in kinds[k]), 1):
                unused.remove(kernel)
                faults.append(f"{kind}:{kernel}")
        trials += [tuple(faults)] if len(faults) == 2 else []
    return trials


def misses(report: Any, faults: Sequence[str], side: str) -> list[str]:
    """What is wrong with the report of a trial; nothing, if it passes."""
    planted = [Fault.parse(fault).kernel for fault in faults]
    culprits = [each for each in report["dispatches"] if each["id"] in report["culprits"]]
    names = sorted({each["name"] for each in culprits})
    sides = {each["wrong_side"] for each in culprits} - {side}
    return [
        *(f"not named: {kernel}" for kernel in planted if not any(kernel in n for n in names)),
        *(f"innocent: {name}" for name in names if not any(kernel in name for kernel in planted)),
        *(f"wrong_side is {json.dumps(other)}" for other in sides),
        # Both builds have the fault, so tracing must not be suspected.
        *(["tracing_changed_result is true"] if report["tracing_changed_result"] else []),
    ]


def conduct(campaign: Campaign, chosen: Sequence[tuple[str, ...]]) -> bool:
    healthy = campaign.record("healthy")
    control = campaign.run(healthy, "healthy")
    if control["verdict"] != "match":
        raise CommandFailed(f"with no fault planted, the verdict is already {control['verdict']}")
    kernels = list(dict.fromkeys(each["name"] for each in control["dispatches"]))
    trials = chosen or plan(campaign.model, kernels)
    print(_ROW.format("", "side", "culprits", "outputs", "fault"))
    passed: collections.Counter[str] = collections.Counter()
    for (number, faults), side in itertools.product(enumerate(trials), _SIDES):
        try:
            report = campaign.trial(healthy, str(number), faults, side)
        except CommandFailed as error:
            problems, count, outputs = [str(error)], "", ""
        else:
            planted = [Fault.parse(fault).kernel for fault in faults]
            runs = sum(any(k in each["name"] for k in planted) for each in report["dispatches"])
            problems, count = misses(report, faults, side), f"{len(report['culprits'])} of {runs}"
            outputs = "match" if report["outputs_match"] else "differ"
        passed[side] += not problems
        row = _ROW.format("MISS" if problems else "ok", side, count, outputs, " ".join(faults))
        print(row, *problems, sep="\n       ", flush=True)
    tally = ", ".join(f"{passed[side]} on the {side} side" for side in _SIDES)
    print(f"\n{passed.total()} of {2 * len(trials)} trials passed ({len(trials)} faults): {tally}")
    return passed.total() == 2 * len(trials) > 0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("model", type=Path, help="the program, as MLIR")
    parser.add_argument("--record-device", default="local-task", metavar="URI")
    parser.add_argument("--replay-device", default="local-task", metavar="URI")
    parser.add_argument(
        "--fault",
        action="append",
        default=[],
        metavar="KIND:KERNEL[,...]",
        help="try this instead of the whole plan; repeatable",
    )
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for the reports")
    parser.add_argument("--force", action="store_true", help="reuse DIR, and so the compile cache")
    options, rest = parser.parse_known_args()
    try:
        chosen = [tuple(each.split(",")) for each in options.fault]
        for fault in itertools.chain(*chosen):
            Fault.parse(fault)
        if options.keep:
            options.keep.mkdir(parents=True, exist_ok=options.force)
        with tempfile.TemporaryDirectory(prefix="fault-campaign-") as scratch:
            devices = options.record_device, options.replay_device
            campaign = Campaign(options.model, tuple(rest), *devices, options.keep or Path(scratch))
            sys.exit(0 if conduct(campaign, chosen) else 1)
    except (CommandFailed, OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
