"""Reports made by hand, so that the tests of the formats need no compiler."""

import dataclasses
import json
import math
from io import StringIO
from pathlib import Path

import jsonschema

from iree_replay.drift import findings as f
from iree_replay.drift.matrix import Cell, NotRun, cell_of, matrix_of

SCHEMA = json.loads((Path(__file__).parents[2] / "formats/report.schema.json").read_text())
MARKUP = (
    '</script><img src=x onerror="window.ran=1">\'&amp; | `` [a](b) *c* {{7*7}} \x1b[2J\x00\udcff'
)


def validate(data):
    jsonschema.Draft202012Validator(SCHEMA).validate(data)


def render(module, result):
    stream = StringIO()
    module.write(result, stream)
    return stream.getvalue()


def side(device, bundle=None):
    return f.Side(
        bundle, "", "2025-01-01T00:00:00Z", device, "CPU", "", False, "llvm-cpu", "3.14.0",
        "3.14.0", ["--iree-opt-level=O2"], [], "full", "A processor", "Linux x86_64",
    )  # fmt: skip


def difference(error):
    wrong = error > 1e-4
    return f.Difference(
        "4x8xf32", error == 0, not wrong, 2 * error, [1, 2], error / 2,
        mismatched=8 * wrong, mismatched_share=0.25 * wrong, scaled_error=error, tolerance=1e-4,
    )  # fmt: skip


def dispatch(at, culprit, error):
    rounding = 1e-7 * (at % 7)
    status, total, own = "close" if rounding else "identical", rounding, rounding
    if culprit is not None and at >= culprit:
        status, total = "inherited", error / (1 + at - culprit)
    if at == culprit:
        status, own = "introduced", error
    return f.DispatchReport(
        at, f"main_dispatch_{at}_matmul", f"model.mlir:{at + 1}:3", "execute", 0, 0, at, 0, status,
        2 * total if math.isfinite(total) else None, "replayed" if at == culprit else None,
        difference=difference(total), own_error=difference(own), explanation="Because.",
    )  # fmt: skip


def report(count=12, culprit=5, error=0.5, device="vulkan", **changes):
    """Drift, or a match if `culprit` is None."""
    dispatches = [dispatch(at, culprit, error) for at in range(count)]
    guilty = [] if culprit is None else [dispatches[culprit]]
    kernels = [
        f.KernelReport(
            entry.name, [entry.id], entry.id, entry.location, "%7 = linalg.matmul ins(%5, %6)",
            "func.func @kernel() {\n  return\n}", "f32",
            f.RefereeReport("f64", difference(1e-7), difference(error)),
            [f.Element([1, 2], "1.5", "2.25", "1.50000001")],
            f.ErrorMap(2, 3, [[0, 1e-7, 0], [0, 0, 0.5]], [4, 0, 0, 1, 0, 0, 0, 0, 0, 1, 0]),
        )
        for entry in guilty
    ]  # fmt: skip
    output = f.OutputReport(0, 0, "main", "result 0", difference(0.01 if guilty else 0))
    made = f.Report(
        f.SCHEMA, "drift" if guilty else "match", "It drifts." if guilty else "It matches.",
        not guilty, None, False, [entry.id for entry in guilty], [], [], [],
        side("local-task", "model.ireebundle"), side(device), "default", 1.1, [output], [],
        kernels, [], [], [], ["iree-replay extract model.ireebundle -o repro"] * len(guilty),
        dispatches, [],
    )  # fmt: skip
    return dataclasses.replace(made, **changes)


def full_report():
    """One with something in each of its lists."""
    return report(
        error=math.inf,
        health=[f.HealthReport("replayed", "nan", 5, "kernel", 0, "model.mlir:6:3", "%7", [0], 1)],
        flaky=[f.FlakyReport("replayed", 5, "kernel", 0, "model.mlir:6:3", 1, False)],
        failures=[f.Failure("recorded", "crashed", "signal 11", "call 1", 3, "third", 4, "fourth")],
        not_compared=[f.Skipped("call 1", "it did not finish", True)],
        expected=[f.OutputReport(0, 0, "main", "result 0", difference(1.0))],
        notes=["A note."],
        amplifiers=[6],
        replayed_only=[f.DispatchReport(0, "extra", None, "init", 0, None, 0, 0, "unpaired")],
    )


def cell(name, device, verdict, **changes):
    if verdict == "error":
        return Cell(f"archive/{name}", name, device, verdict, f"cannot open the device {device}")
    changes = {"culprit": 5 if verdict == "drift" else None, **changes}
    if verdict in ("incomplete", "failed"):
        changes.setdefault("not_compared", [f.Skipped("call 1", "it did not finish", True)])
    if verdict == "failed":
        changes.setdefault("failures", [f.Failure("replayed", "crashed", "signal 11")])
    found = report(device=device, verdict=verdict, **changes)
    return cell_of(found, f"archive/{name}", name, device)


def matrix():
    verdicts = {"a": ("match", "match"), "b": ("match", "drift"), "c": ("failed", "error")}
    return matrix_of(
        [
            cell(f"{name}.ireebundle", device, verdict)
            for name, row in verdicts.items()
            for device, verdict in zip(("local-task", "vulkan"), row, strict=True)
        ]
    )


def judged_matrix():
    """One that its baseline excuses."""
    cells = [dataclasses.replace(c, change="same", change_reason="as ever") for c in matrix().cells]
    return matrix_of(cells, "known.json", [NotRun("archive/gone", "gone", "vulkan")])


def marked_up(value, name=""):
    """The same with `MARKUP` after every text that comes from a user or a bundle."""
    if isinstance(value, str):
        ours = ("verdict", "status", "side", "kind", "wrong_side", "scope", "capture", "change")
        return value if name in ours or not value else value + MARKUP
    if isinstance(value, list):
        return [marked_up(item, name) for item in value]
    if dataclasses.is_dataclass(value):
        fields = (each.name for each in dataclasses.fields(value))
        return type(value)(*(marked_up(getattr(value, each), each) for each in fields))
    return value


def marked_up_matrix():
    return matrix_of([marked_up(each) for each in matrix().cells])
