"""What every later version must keep: the interface, and bundles of format 1 as written."""

import hashlib
import platform

import numpy as np
import pytest

import iree_replay
from iree_replay.bundle.verify import verify
from tests.bundle import test_specification as specification
from tests.support import DEVICES, GOLDEN, cli, cli_json, statuses
from tools.interface import interface

SHA256 = {
    "crashed": "d6de620621dea8ff",
    "full": "807e811ca3814b85",
    "iree-3.12": "8fe7a71b5b5cb666",
    "stats": "616b2219acfbc5aa",
    "vulkan": "c14322388115af21",
}
WEIGHT = np.arange(64).reshape(8, 8) % 5


def golden(name):
    return GOLDEN / f"{name}.ireebundle"


def test_all_of_the_released_interface_is_still_there():
    released, present = (GOLDEN.parent / "interface.txt").read_text().splitlines(), interface()
    assert set(released) - set(present) == set(), "this breaks programs that use a release"
    assert released == present, "if the additions are for good, see tools/interface.py"


def test_no_golden_bundle_has_changed():
    found = {p.stem: hashlib.sha256(p.read_bytes()) for p in GOLDEN.glob("*.ireebundle")}
    assert {name: hashed.hexdigest()[:16] for name, hashed in found.items()} == SHA256


@pytest.mark.parametrize(
    ("name", "status", "calls", "dispatches"),
    [
        ("full", "complete", 3, 7),
        ("vulkan", "complete", 3, 7),
        ("stats", "complete", 2, 6),
        ("crashed", "crashed", 1, 4),
        ("iree-3.12", "complete", 1, 2),
    ],
)
def test_each_is_read_whole_by_the_package_and_from_the_text(name, status, calls, dispatches):
    found = verify(golden(name))
    assert found.problems == ()
    assert (found.status, found.call_count, found.dispatch_count) == (status, calls, dispatches)
    second = specification.Bundle(golden(name))
    assert second.metadata["ending"]["status"] == status
    assert sum(len(scope["dispatches"]) for scope in second.scopes.values()) == dispatches


@pytest.mark.parametrize("name", ["full", "vulkan"])
def test_the_running_sums_are_the_true_ones(name):
    with iree_replay.open_bundle(golden(name)) as bundle:
        assert [call.label for call in bundle.calls] == ["", "later", "later"]
        total = np.asarray(bundle.dispatches[0].results[0]).reshape(4, 8)
        assert (total == 9).all()
        for call in bundle.calls:
            total = total + np.asarray(call.arguments[0]) @ WEIGHT
            assert np.array_equal(call.results[0], total)
        matmul = bundle.dispatches[1]
        assert matmul.name == "step_dispatch_0_matmul_4x8x8_f32"
        assert matmul.location == "running_sum.mlir:13:14"
        assert np.array_equal(matmul.operands[1], WEIGHT)


def test_each_tells_what_it_is_and_where_it_was_made():
    full, vulkan, crashed, old = (
        cli_json("show", golden(name)) for name in ("full", "vulkan", "crashed", "iree-3.12")
    )
    assert (full["title"], full["labels"]) == ("A running sum", ["golden", "format-1"])
    assert full["notes"] == "Each call adds x @ w.\nThe sums are exact."
    assert vulkan["environment"]["software"] and "llvmpipe" in vulkan["environment"]["device_name"]
    assert (crashed["failure"]["last_finished"], crashed["failure"]["maybe_lost"]) == (3, False)
    assert [each.get("value") for each in crashed["scopes"][1]["arguments"]] == [None, "3"]
    assert old["environment"]["compiler"] == old["environment"]["runtime"] == "3.12.0rc20260917"
    assert old["expected_match"] is True


@pytest.mark.parametrize("name", ["full", "vulkan"])
def test_the_running_sum_replays_exactly_on_the_cpu(name):
    assert statuses(cli_json("run", golden(name))) == ["identical"] * 7


def test_the_two_devices_agreed():
    assert statuses(cli_json("diff", golden("full"), golden("vulkan"))) == ["identical"] * 7


def test_statistics_still_mean_what_they_did():
    report = cli_json(
        "run", golden("stats"), "--capture=full", "--drop-flag=iree-llvmcpu-target-cpu"
    )
    assert len(statuses(report)) == 6 and set(statuses(report)) <= {"identical", "close"}


@pytest.mark.parametrize("device", DEVICES)
def test_a_bundle_of_iree_3_12_replays_by_recompiling_its_text(device):
    report = cli_json("run", golden("iree-3.12"), "--device", device)
    assert report["expected_match"] is True and statuses(report) == ["identical"] * 2


def test_the_crash_does_not_happen_with_a_sound_compiler():
    report = cli_json("run", golden("crashed"), expect=4)
    assert "did not happen again" in report["summary"] and statuses(report) == ["identical"] * 4


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the binaries are for x86-64")
def test_a_stored_traced_binary_is_still_understood():
    done = cli("run", golden("full"), "--stored-binary", expect=None)
    if done.returncode == 2 and "Compile it" in done.stderr:
        pytest.skip("this runtime no longer loads the binaries of IREE 3.14")
    assert done.returncode == 0 and "7 dispatches are identical" in done.stdout
