import numpy as np
import pytest

import iree_replay
from tests.support import DEVICES, cli, cli_json, layers_line, normal, record_layers, statuses
from tools.plant_fault import make_wrapper

pytestmark = pytest.mark.usefixtures("here")


@pytest.mark.parametrize("device", DEVICES)
def test_one_file_is_enough_to_replay(here, device):
    program, *line = layers_line(here)
    (here / "model.mlir").write_text(program.read_text())
    cli("record", "model.mlir", *line, "--device", device, "-o", "a.ireebundle")
    for name in ("model.mlir", "weights.safetensors", "x.npy"):
        (here / name).unlink()
    assert statuses(cli_json("run", "a.ireebundle", "--device", device)) == ["identical"] * 3
    vmvx = "--compile-flag=--iree-hal-local-target-device-backends=vmvx"
    report = cli_json("run", "a.ireebundle", "--device=local-sync", vmvx, "-o", "b.ireebundle")
    assert report["replayed"]["backend"] == "vmvx" and "close" in statuses(report)
    assert statuses(cli_json("diff", "a.ireebundle", "b.ireebundle")) == statuses(report)
    exact = cli_json("diff", "a.ireebundle", "b.ireebundle", "--tolerance=exact", expect=1)
    cli("diff", "a.ireebundle", "b.ireebundle", f"--atol={exact['passing_atol']}")


def test_show_lists_scopes_and_each_tensors_statistics():
    record_layers("a.ireebundle", calls=4, title="Layers", labels=["demo"])
    summary = cli("show", "a.ireebundle").stdout
    assert "4 calls, 12 dispatches" in summary and "and 4 more; --all" in summary
    contents = cli_json("show", "a.ireebundle")
    assert [each["scope"] for each in contents["scopes"]] == ["init", *["execute"] * 4, "deinit"]
    assert (contents["title"], contents["labels"]) == ("Layers", ["demo"])
    x = contents["dispatches"][3]["operands"][0]["statistics"]
    assert x["maximum"] == normal(8, 64, seed=1).max()
    assert x["mean"] == pytest.approx(normal(8, 64, seed=1).mean(), abs=1e-6)
    detail = cli("show", "a.ireebundle", "--dispatch=4").stdout
    assert "linalg.softmax" in detail and "call 1, site 1" in detail
    assert "holds 0 to 11" in cli("show", "a.ireebundle", "--dispatch=12", expect=2).stderr


def test_the_report_of_a_long_run_fits_one_screen():
    record_layers("a.ireebundle", calls=334)
    compiler = make_wrapper("compile", "nan:dispatch_0", "element:dispatch_2")
    lines = cli("run", "a.ireebundle", "--compiler", compiler, expect=1).stdout.splitlines()
    assert len(lines) <= 45 and lines[0].startswith("DRIFT  Dispatch 0")
    assert lines[-1].startswith("Next  iree-replay extract a.ireebundle --dispatch 0")


def test_a_bundle_with_no_call_is_not_a_match():
    record_layers("a.ireebundle", calls=0)
    assert cli_json("run", "a.ireebundle", expect=4)["verdict"] == "incomplete"


def test_calls_that_only_one_bundle_has_make_a_diff_incomplete():
    record_layers("a.ireebundle", calls=2)
    record_layers("b.ireebundle", calls=1)
    for pair in (("a.ireebundle", "b.ireebundle"), ("b.ireebundle", "a.ireebundle")):
        assert "call 1" in cli_json("diff", *pair, expect=4)["not_compared"][0]["what"]


def test_a_program_with_no_dispatch_can_match():
    with iree_replay.Recorder("a.ireebundle") as recorder:
        program = (
            "func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> { return %x : tensor<2xf32> }"
        )
        recorder.load(program).main(np.float32([1, 2]))
    assert cli_json("run", "a.ireebundle")["dispatches"] == []
