import shlex
from pathlib import Path

import numpy as np
import pytest

import iree_replay
from iree_replay.bundle.reader import BundleReader
from tests.support import (
    DEVICES,
    LAYERS,
    PROGRAMS,
    cli,
    cli_json,
    layer_weights,
    layers_line,
    normal,
    record_layers,
    statuses,
)
from tools.plant_fault import make_wrapper

pytestmark = pytest.mark.usefixtures("here")


def kept(path):
    return [
        each.id for each in iree_replay.open_bundle(path).dispatches if each.operands is not None
    ]


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ({"kernels": "softmax"}, [1, 4, 7]),
        ({"dispatches": ["2,3", "8-"]}, [2, 3, 8]),
        ({"calls": "1"}, [3, 4, 5]),
        ({"calls": "1-", "kernels": "matmul", "capture": "stats"}, [3, 5, 6, 8]),
        ({"capture": "stats"}, []),
    ],
)
def test_filters_keep_a_part_and_leave_the_ids_alone(options, ids):
    whole = iree_replay.open_bundle(record_layers("whole.ireebundle", calls=3))
    with iree_replay.Recorder("a.ireebundle", **options) as recorder:
        model = recorder.load(LAYERS, parameters={"model": layer_weights()})
        for call in range(3):
            model.main(normal(8, 64, seed=call))
    part = iree_replay.open_bundle("a.ireebundle")
    assert kept("a.ireebundle") == ids
    assert [each.name for each in part.dispatches] == [each.name for each in whole.dispatches]
    for at in ids:
        for ours, theirs in zip(
            part.dispatches[at].operands, whole.dispatches[at].operands, strict=True
        ):
            assert (ours.numpy() == theirs.numpy()).all()
    report = iree_replay.replay("a.ireebundle")
    untraced = 0 if "capture" in options else 9 - len(ids)
    assert report.verdict == "match" and statuses(report).count("unpaired") == untraced
    assert not untraced or "filters" in report.not_compared[0].reason


def test_io_keeps_calls_only_and_still_sees_a_fault():
    bundle = record_layers("a.ireebundle", capture="io")
    assert len(iree_replay.open_bundle(bundle).dispatches) == 0
    report = iree_replay.replay(bundle, compiler=make_wrapper("compile", "element:softmax"))
    assert report.verdict == "drift" and "--capture full" in report.next_commands[0]


def test_stats_finds_where_drift_starts_and_prints_the_flags_that_capture_it(here):
    line, compiler = layers_line(here), make_wrapper("compile", "element:softmax")
    cli("record", *line, "--capture=stats", "-o", "stats.ireebundle")
    report = cli_json("run", "stats.ireebundle", "--compiler", compiler, expect=1)
    assert statuses(report)[:2] == ["identical", "introduced"]
    assert report["dispatches"][1]["difference"]["estimated"]
    flags = shlex.split(report["next_commands"][0].partition("...")[2])
    cli("record", *line, *flags, "-o", "part.ireebundle")
    report = cli_json("run", "part.ireebundle", "--compiler", compiler, expect=1)
    assert report["culprits"] == [1] and report["dispatches"][1]["wrong_side"] == "replayed"


def test_tracing_each_use_raises_no_alarm_on_a_healthy_run():
    report = iree_replay.replay(record_layers("a.ireebundle", trace_operands=True))
    assert statuses(report) == ["identical"] * 3


@pytest.mark.parametrize("device", DEVICES)
def test_stats_from_python_share_traces_and_hold_the_same_dispatches(device):
    loop = PROGRAMS / "loop_integer_scalar_arg.mlir"
    for level in ("full", "stats"):
        with iree_replay.Recorder(level, device, capture=level) as recorder:
            recorder.load(LAYERS, parameters={"model": layer_weights()}).main(normal(8, 64))
            recorder.load(loop).main([1, 2, 3, 4], 3)
    with BundleReader(Path("stats")) as bundle:
        traced = next(b for b in bundle.program(0).binaries if b.variant == "traced")
        assert b"/results/0,1,2" in bundle.blobs.read(traced.digest).tobytes()
    for report in (iree_replay.diff("full", "stats"), iree_replay.replay("stats", device)):
        assert len(report.dispatches) > 3
        assert {each.status for each in report.dispatches} == {"identical"}


def test_a_failure_under_shared_traces_is_placed_only_by_its_replay():
    with iree_replay.Recorder("a.ireebundle", capture="stats") as recorder:
        model = recorder.load(PROGRAMS / "asserts_positive.mlir")
        with pytest.raises(iree_replay.ProgramError):
            model.main(-np.ones(4, np.float32))
    recorded, replayed = iree_replay.replay("a.ireebundle").failures
    assert recorded.maybe_lost and recorded.in_flight is None and not replayed.maybe_lost
