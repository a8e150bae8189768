"""The runs most worth keeping end badly. Their bundles open, and nothing else is left behind."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import iree_replay
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.verify import verify
from tests.support import (
    COMMAND,
    LAYERS,
    PROGRAMS,
    cli,
    cli_json,
    layers_line,
    normal,
    record_layers,
)
from tools import kill_recordings
from tools.plant_fault import make_wrapper

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")
INPUT = "--input=8x64xf32=0.5"
OLD = b"an older bundle"


def processes(scratch):
    """Those that this test started, known by the TMPDIR that they inherited."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.fsencode(f"TMPDIR={scratch}\0") in (folder / "environ").read_bytes():
                found[int(folder.name)] = (folder / "cmdline").read_bytes()
    return found


def eventually(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(autouse=True)
def scratch(here, tmp_path_factory, monkeypatch):
    """Fails any test that leaves a process, a scratch file or a hidden file."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    try:
        eventually(lambda: not processes(folder))
    finally:
        for pid in processes(folder):
            os.kill(pid, signal.SIGKILL)
    assert [*folder.iterdir(), *here.glob(".*")] == []


def prepared(factory, fault, *line):
    folder = factory.mktemp("prepared")
    line = line or layers_line(folder)[:2]
    compiler = make_wrapper(folder / "compiler", fault)
    cli(
        "prepare",
        *line,
        "--device=local-task",
        "--compiler",
        compiler,
        "-o",
        folder / "a.ireebundle",
    )
    return folder / "a.ireebundle"


@pytest.fixture(scope="module")
def crashing(tmp_path_factory):
    return prepared(tmp_path_factory, "crash:dispatch_1_")


@pytest.fixture(scope="module")
def hanging(tmp_path_factory):
    return prepared(tmp_path_factory, "hang:dispatch_1_")


@pytest.fixture(scope="module")
def hanging_early(tmp_path_factory):
    program = PROGRAMS / "mutable_global_initializer.mlir"
    return prepared(tmp_path_factory, "hang:_initializer", program)


def start(*arguments, until):
    """Starts a command that writes a.ireebundle, and waits until that satisfies `until`."""

    def reached():
        assert command.poll() is None, command.communicate()
        with contextlib.suppress(iree_replay.Error), BundleReader(Path("a.ireebundle")) as bundle:
            return until(bundle)

    command = subprocess.Popen(
        [*COMMAND, *arguments, "-o", "a.ireebundle"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A shell leaves Ctrl-C ignored in what it starts in the background.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    eventually(reached)
    return command


def stop(command, scratch, target, number):
    workers = [pid for pid, line in processes(scratch).items() if b"workflows.worker" in line]
    os.kill(command.pid if target == "command" else workers[0], number)
    assert "Traceback" not in command.communicate()[0]
    eventually(lambda: not processes(scratch))
    return command.returncode


def assert_holds_the_call_in_flight(path):
    with iree_replay.open_bundle(path) as bundle:
        (call,) = bundle.calls
        assert np.array_equal(call.arguments[0], np.full((8, 64), 0.5)) and not call.results
    assert cli_json("show", path, expect=None)["programs"][0]["has_source"]


def test_a_device_error_is_recorded_and_happens_again_in_a_replay():
    program = PROGRAMS / "asserts_positive.mlir"
    cli("record", program, "--input=4xf32=-1", "-o", "a.ireebundle", expect=3)
    failure = cli_json("show", "a.ireebundle")["failure"]
    assert "the cube is not positive" in failure["message"]
    assert (failure["last_finished"], failure["maybe_lost"]) == (0, False)
    report = cli_json("run", "a.ireebundle", expect=3)
    assert report["verdict"] == "failed" and "The recording failed too" in report["summary"]


def test_a_recorder_goes_on_after_a_device_error():
    with iree_replay.Recorder("a.ireebundle") as recorder:
        model = recorder.load(PROGRAMS / "asserts_positive.mlir")
        with pytest.raises(iree_replay.Error, match="the cube is not positive"):
            model.main(np.full(4, -1, np.float32))
        model.main(np.full(4, 2, np.float32))
    report = iree_replay.replay("a.ireebundle")
    assert report.verdict == "failed"
    assert [(each.call, each.difference.identical) for each in report.outputs] == [(1, True)]


def test_a_segfault_names_no_dispatch_in_flight_if_some_may_be_lost(crashing):
    cli("record", crashing, INPUT, "-o", "a.ireebundle", expect=3)
    assert verify(Path("a.ireebundle")).ok
    assert_holds_the_call_in_flight("a.ireebundle")
    assert "lost in a buffer; --unbuffered loses none" in cli("show", "a.ireebundle").stdout
    again = cli_json("run", "a.ireebundle", "--stored-binary", expect=3)
    recorded, replayed = again["failures"]
    assert (recorded["status"], recorded["maybe_lost"]) == ("crashed", True)
    assert (replayed["status"], replayed["in_flight"]) == ("crashed", 1)
    assert recorded["in_flight"] is None or recorded["last_finished"] == 0


def test_unbuffered_loses_no_dispatch_and_a_cured_crash_is_no_match(crashing):
    cli("record", crashing, INPUT, "--unbuffered", "-o", "a.ireebundle", expect=3)
    shown = cli("show", "a.ireebundle").stdout
    assert "Dispatch 0, main_dispatch_0_matmul_8x32x64_f32, finished last" in shown
    assert "Next came dispatch 1, main_dispatch_1_softmax" in shown and "lost" not in shown
    assert "did not happen again" in cli("run", "a.ireebundle", expect=4).stdout


def test_a_replay_that_crashes_after_a_loop_names_what_the_recording_did_next(here):
    line = PROGRAMS / "loop_integer_scalar_arg.mlir", "--input=4xi32=1", "--input=3"
    cli("record", *line, "-o", "a.ireebundle")
    compiler = make_wrapper(here / "compiler", "crash:dispatch_2_")
    report = cli_json("run", "a.ireebundle", "--compiler", compiler, "-o", "b.ireebundle", expect=3)
    (failure,) = report["failures"]
    assert (failure["in_flight"], failure["in_flight_name"]) == (4, report["dispatches"][4]["name"])
    # By itself, the replay cannot tell whether the loop was to go round again.
    alone = cli_json("show", "b.ireebundle")["failure"]
    assert (alone["last_finished"], alone["in_flight"]) == (3, None)


def test_a_hang_ends_at_the_timeout_under_record_and_under_run(hanging):
    done = cli_json("record", hanging, INPUT, "--timeout=3", "-o", "a.ireebundle", expect=3)
    assert (done["status"], done["failure"]["in_flight"]) == ("timeout", 1)
    assert_holds_the_call_in_flight("a.ireebundle")
    report = cli_json("run", "a.ireebundle", "--stored-binary", "--timeout=3", expect=3)
    assert report["verdict"] == "failed"
    assert [(f["status"], f["in_flight"]) for f in report["failures"]] == [("timeout", 1)] * 2


@pytest.mark.parametrize(
    ("target", "number", "code", "status"),
    [
        ("command", signal.SIGINT, 130, "interrupted"),
        ("command", signal.SIGTERM, 130, "interrupted"),
        ("command", signal.SIGKILL, -9, "cut"),
        ("child", signal.SIGKILL, 3, "crashed"),
    ],
)
def test_a_signal_leaves_a_bundle_that_opens(hanging, scratch, target, number, code, status):
    def signalled(*arguments):
        command = start(*arguments, until=lambda bundle: bundle.dispatch_count)
        assert stop(command, scratch, target, number) == code
        with iree_replay.open_bundle("a.ireebundle") as bundle:
            assert (bundle.status, len(bundle.dispatches)) == (status, 1)
            assert np.array_equal(bundle.calls[0].arguments[0], np.full((8, 64), 0.5))
        assert verify(Path("a.ireebundle")).ok == (status != "cut")

    signalled("record", hanging, INPUT)
    if number != signal.SIGTERM:  # Which the command takes as Ctrl-C.
        signalled("run", Path("a.ireebundle").rename("hung.ireebundle"), "--stored-binary")


def test_a_hang_in_an_initializer_is_named_and_is_worth_an_old_file(hanging_early):
    Path("a.ireebundle").write_bytes(OLD)
    line = hanging_early, "--input=4xf32=1", "--timeout=1", "-o", "a.ireebundle", "--force"
    failure = cli_json("record", *line, expect=3)["failure"]
    assert failure["in_flight"] == 0 and failure["in_flight_name"].startswith("_initializer")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_force_keeps_the_old_file_if_stopped_before_a_call(hanging_early, scratch, number):
    Path("a.ireebundle").write_bytes(OLD)
    command = start("record", hanging_early, "--input=4xf32=1", "--force", until=lambda b: b.live)
    stop(command, scratch, "command", number)
    assert Path("a.ireebundle").read_bytes() == OLD


@pytest.mark.parametrize("mistake", [["--input=8xf32=1"], [INPUT], [INPUT, "--device=abacus"]])
def test_force_keeps_the_old_file_if_the_command_cannot_start(mistake):
    Path("a.ireebundle").write_bytes(OLD)
    cli("record", LAYERS, *mistake, "-o", "a.ireebundle", "--force", expect=2)
    assert Path("a.ireebundle").read_bytes() == OLD


def test_the_old_file_outlasts_two_recorders_that_die_before_a_call():
    Path("a.ireebundle").write_bytes(OLD)
    script = (
        "import os, sys, iree_replay; recorder = iree_replay.Recorder('a.ireebundle', force=True);"
        "recorder.load(sys.argv[1]); os._exit(0)"
    )
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script, PROGRAMS / "asserts_positive.mlir"])
    assert [each.read_bytes() for each in Path().glob(".a.ireebundle.*.old")] == [OLD]
    record_layers("a.ireebundle", force=True)


def test_force_replaces_a_link_and_not_its_target_and_keeps_a_file_private():
    Path("target").write_bytes(OLD)
    Path("target").chmod(0o600)
    link = Path("x" * 244 + ".ireebundle")
    link.symlink_to("target")
    with pytest.raises(iree_replay.Error, match="already exists"):
        record_layers(link)
    record_layers(link, force=True)
    assert Path("target").read_bytes() == OLD
    assert verify(link).ok and link.lstat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("path", "message"),
    [("nowhere/a", "there is no folder"), (".", "is a folder"), ("pipe", "name a regular file")],
)
def test_a_place_that_can_take_no_bundle_is_refused_even_with_force(path, message):
    os.mkfifo("pipe")
    assert message in cli("record", LAYERS, "-o", path, "--force", expect=2).stderr
    assert Path("pipe").is_fifo()


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write anywhere")
def test_a_read_only_folder_is_refused():
    Path("locked").mkdir(0o555)
    assert "read-only" in cli("record", LAYERS, "-o", "locked/a", expect=2).stderr


def test_a_full_disk_is_an_error_and_leaves_the_old_file_or_a_readable_prefix(here):
    def limited(size):
        return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}

    line = ["record", *layers_line(here), "-o", "a.ireebundle", "--force"]
    cli(*line)
    whole = Path("a.ireebundle").read_bytes()
    assert "No file was changed" in cli(*line, expect=2, **limited(2000)).stderr
    assert Path("a.ireebundle").read_bytes() == whole
    with BundleReader(Path("a.ireebundle")) as bundle:
        size = bundle.index.end - 100
    error = cli(*line, expect=2, **limited(size)).stderr
    assert "cannot write" in error and "File too large" in error
    with iree_replay.open_bundle("a.ireebundle") as bundle:
        assert np.array_equal(bundle.calls[0].arguments[0], normal(8, 64))


def test_ctrl_c_ends_a_recorder_with_the_calls_so_far():
    def interrupt(dispatch):
        if dispatch.id == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        record_layers("a.ireebundle", calls=3, on_dispatch=interrupt)
    with iree_replay.open_bundle("a.ireebundle") as bundle:
        assert bundle.status == "interrupted"
        assert [len(call.results) for call in bundle.calls] == [1, 0]
    assert iree_replay.replay("a.ireebundle").verdict == "incomplete"


def test_recordings_killed_at_random_moments_are_recovered_and_replayed(here):
    outcomes = kill_recordings.campaign(here, 3, seed=7)
    assert outcomes.total() == 3 and outcomes["in the live pass"]
