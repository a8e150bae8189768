import struct

import numpy as np
import pytest
from iree import runtime as rt

import iree_replay
from tests.support import LAYERS, cli, layer_weights, normal, save_safetensors

pytestmark = pytest.mark.usefixtures("here")
WEIGHTS = layer_weights()


def index_of(arrays):
    index = rt.ParameterIndex()
    for name, array in arrays.items():
        index.add_buffer(name, array)
    return index


def save_irpa(path, arrays):
    index_of(arrays).create_archive_file(path)
    return path


def save_gguf(path, arrays):
    head, offset = b"GGUF" + struct.pack("<IQQ", 3, len(arrays), 0), 0
    for name, array in arrays.items():
        head += struct.pack(
            f"<Q{len(name)}sIQQIQ", len(name), name.encode(), 2, *array.shape[::-1], 0, offset
        )
        offset += array.nbytes
    with open(path, "wb") as file:  # noqa: PTH123
        file.writelines([head, bytes(-len(head) % 32), *arrays.values()])
    return path


def record(weights, **options):
    with iree_replay.Recorder("a.ireebundle", force=True, **options) as recorder:
        return recorder.load(LAYERS, parameters={"model": weights}).main(normal(8, 64)).numpy()


@pytest.mark.parametrize(
    "make",
    [
        lambda: save_irpa("w.irpa", WEIGHTS),
        lambda: save_safetensors("my weights.SafeTensors", WEIGHTS),
        lambda: save_gguf("w.gguf", WEIGHTS),
        lambda: index_of(WEIGHTS),
    ],
    ids=["irpa", "safetensors", "gguf", "index"],
)
def test_every_source_of_weights_gives_the_same_run_and_is_embedded(here, make):
    expected = record(WEIGHTS)
    assert np.array_equal(record(make()), expected)
    for each in set(here.iterdir()) - {here / "a.ireebundle"}:
        each.unlink()
    assert iree_replay.replay("a.ireebundle").verdict == "match"


def test_a_splat_is_stored_as_its_pattern():
    index = index_of({"w1": WEIGHTS["w1"]})
    index.add_splat("w2", np.float32([0.5]), 32 * 16 * 4)
    assert record(index) == pytest.approx(0.5)
    assert iree_replay.replay("a.ireebundle").verdict == "match"


def test_weights_by_reference_stay_out_of_the_bundle_and_are_checked(here):
    path = save_safetensors(here / "w.safetensors", WEIGHTS)
    record(path)
    embedded = (here / "a.ireebundle").stat().st_size
    record(path, parameter_policy="reference")
    assert embedded - (here / "a.ireebundle").stat().st_size > 0.7 * WEIGHTS["w1"].nbytes
    operand = iree_replay.open_bundle("a.ireebundle").dispatches[0].operands[1]
    assert np.array_equal(operand.numpy(), WEIGHTS["w1"])
    cli("run", "a.ireebundle")

    save_safetensors(path, WEIGHTS | {"w2": WEIGHTS["w2"] + 1})
    assert "'w2' in" in cli("run", "a.ireebundle", expect=2).stderr
    path.unlink()
    assert "--parameters=model=FILE" in cli("run", "a.ireebundle", expect=2).stderr
    cli("run", "a.ireebundle", f"--parameters=model={save_irpa('moved.irpa', WEIGHTS)}")
    partial = save_irpa("partial.irpa", {"w1": WEIGHTS["w1"]})
    assert "'w2' in" in cli("run", "a.ireebundle", f"--parameters=model={partial}", expect=2).stderr
    assert (
        "scope 'other'"
        in cli("run", "a.ireebundle", "--parameters=other=moved.irpa", expect=2).stderr
    )


def test_other_weights_are_named_in_a_diff_and_make_no_culprit(here):
    record(WEIGHTS)
    (here / "a.ireebundle").rename("b.ireebundle")
    record(WEIGHTS | {"w2": WEIGHTS["w2"] + 1})
    report = iree_replay.diff("a.ireebundle", "b.ireebundle")
    assert (report.verdict, report.culprits) == ("drift", [])
    assert "the weight w2" in report.dispatches[2].explanation


def test_in_a_matrix_each_bundle_takes_only_its_own_weights(here):
    record(save_irpa("w.irpa", WEIGHTS), parameter_policy="reference")
    (here / "a.ireebundle").rename("referenced.ireebundle")
    (here / "w.irpa").rename("moved.irpa")
    record(layer_weights(seed=1))
    save_irpa("other.irpa", layer_weights(seed=2))
    done = cli("run", ".", "--parameters=model=moved.irpa", "--parameters=unused=other.irpa")
    assert "2 match" in done.stdout
    done = cli("run", ".", "--parameters=model=other.irpa", expect=2)
    assert "1 match" in done.stdout and "is not the recorded weight" in done.stdout
