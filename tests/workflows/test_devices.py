import platform

import pytest

import iree_replay
from iree_replay.options import Build, Running
from iree_replay.workflows import device_check
from iree_replay.workflows.device_check import Keep, check_devices, list_devices
from tests.support import cli, cli_json
from tools.plant_fault import make_wrapper

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture
def check(monkeypatch):
    """Checks one group of types, since all of them take a while."""

    def run(types, device="local-sync", compiler=None, keep=None):
        monkeypatch.setattr(device_check, "GROUPS", (types,))
        monkeypatch.setattr(device_check, "TYPES", types)
        running = Running(build=Build(compiler=compiler and str(compiler)), timeout=300)
        return check_devices(list_devices([device], running), running, keep)

    return run


def statuses(found):
    return [each.status for each in found.checks]


def test_each_driver_is_usable_or_has_a_reason(monkeypatch, here):
    for variable in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"):
        monkeypatch.setenv(variable, str(here / "absent.json"))
    problems = {each["device"]: each["problem"] for each in cli_json("devices")["devices"]}
    assert problems["local-task"] is None and "install a Vulkan driver" in problems["vulkan"]


def test_a_device_that_does_not_exist_is_an_error():
    assert "unknown device" in cli("devices", "--check", "--device=abacus", expect=2).stderr


def test_a_bad_flag_is_an_error_and_does_not_make_every_type_unsupported():
    line = "devices", "--check", "--device=local-sync", "--compile-flag=--iree-no-such-flag"
    assert "no-such-flag" in cli(*line, expect=2).stderr


def test_a_target_that_the_device_cannot_load_is_an_error_too():
    other = "aarch64" if platform.machine() == "x86_64" else "x86_64"
    flags = f"--iree-llvmcpu-target-triple={other}-linux-gnu", "--iree-llvmcpu-target-cpu=generic"
    line = "devices", "--check", "--device=local-sync", *(f"--compile-flag={f}" for f in flags)
    assert "does not load on local-sync" in cli(*line, expect=2).stderr


def test_a_process_that_dies_before_any_type_fails_them_all(check, here):
    (compiler := here / "compile").write_text("#!/bin/sh\nkill -KILL $PPID\n")
    compiler.chmod(0o755)
    found = check(("i8", "f32"), compiler=compiler)
    assert statuses(found) == ["failed", "failed"] and found.exit_code == 3


def test_every_type_is_exact_on_the_cpu(check):
    found = check(device_check.TYPES)
    assert set(statuses(found)) == {"exact"} and found.exit_code == 0


def test_a_type_that_crashes_or_is_wrong_costs_only_itself(check):
    compiler = make_wrapper("compile", "crash:check_i8_dispatch_0", "element:check_f16_dispatch_0")
    found = check(("i8", "f16", "f32"), compiler=compiler)
    assert statuses(found) == ["failed", "wrong", "exact"] and found.exit_code == 3


@pytest.mark.vulkan
def test_a_fault_of_the_software_driver_is_kept_for_run_to_blame(check, here):
    found = check(("f16", "f32", "f64"), "vulkan", keep=Keep(here / "kept", force=False))
    if not found.devices[0].software:
        pytest.skip("only lavapipe is known to get f16 wrong")
    assert statuses(found) == ["wrong", "exact", "unsupported"] and found.exit_code == 1
    report = iree_replay.replay(found.checks[0].bundle)
    assert report.dispatches[report.culprits[0]].wrong_side == "recorded"
    with pytest.raises(iree_replay.Error, match="--force"):
        check(("f16",), "vulkan", keep=Keep(here / "kept", force=False))
