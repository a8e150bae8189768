"""`iree-replay capture`, on applications that end well and badly."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

from iree_replay.compiler import targets
from iree_replay.compiler.tool import Compiler
from iree_replay.workflows import jobs
from tests.support import COMMAND, ROOT, cli, cli_json
from tests.workflows.applications import FAIL
from tools.plant_fault import make_wrapper

SOURCE = """
func.func @good(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = arith.addf %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}
func.func @echo(%x: tensor<?xf32>) -> tensor<?xf32> {
  return %x : tensor<?xf32>
}
func.func @bad(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = arith.mulf %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}
"""
PRELUDE = """
import os, subprocess, sys, time
import iree.runtime as rt, numpy as np
model = rt.load_vm_flatbuffer_file("model.vmfb", driver="local-sync")
x = np.ones(4, np.float32)
print(model.good(x).to_host(), flush=True)
"""
BUNDLE = Path("app.ireebundle")
TRACED = "--source", "model.mlir", "--compile-flag=--iree-llvmcpu-target-cpu=host"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.mlir").write_text(SOURCE)
    build()


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """Builds `bad` with a fault, and returns the options that give its traced twin the same."""
    wrappers = tmp_path_factory.mktemp("compilers")

    def plant(kind):
        wrapper = wrappers / kind
        if not wrapper.exists():
            make_wrapper(wrapper, f"{kind}:bad")
        build(str(wrapper))
        return *TRACED, "--compiler", wrapper

    return plant


def build(compiler=None, *own):
    flags = targets.choose("local-sync", own).flags
    Path("model.vmfb").write_bytes(Compiler(compiler).compile(SOURCE.encode(), "model.mlir", flags))


def line(code, *options):
    Path("app.py").write_text(PRELUDE + code)
    return ["capture", "-o", BUNDLE, *options, "--", sys.executable, "app.py"]


def start(code, *options):
    """Returns once the application has made its first call."""
    command = subprocess.Popen(
        [*COMMAND, *line(code, *options)],
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background job, as this suite may be, ignores Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert command.stdout.readline() == "[2. 2. 2. 2.]\n"
    return command


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.vulkan
@pytest.mark.parametrize(("here", "there"), [("vulkan", "local-task"), ("local-task", "vulkan")])
def test_the_example_prints_the_same_and_replays_on_the_other_device(here, there):
    app = [sys.executable, ROOT / "examples" / "unchanged_app.py", here]
    alone = subprocess.run(app, capture_output=True, text=True, check=True)
    assert cli("capture", "-o", BUNDLE, "--", *app).stdout == alone.stdout != ""
    report = cli_json("run", BUNDLE, "--device", there)
    assert (report["verdict"], report["tracing_changed_result"]) == ("match", False)
    assert report["recorded"]["device"] == here
    assert {each["call"] for each in report["dispatches"]} == {0, 1, 2}


def test_streams_arguments_status_and_sitecustomize_stay_the_applications():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import sys; sys.greeting = 'hello'")
    code = "print(sys.greeting, input(), sys.argv[1:]); print('own', file=sys.stderr); os._exit(7)"
    command = [*line(code, *TRACED)[:-1], "-u", "-m", "app", "--force", "-o"]
    done = cli(*command, input="there\n", env=os.environ | {"PYTHONPATH": "site"}, expect=7)
    assert done.stdout == "[2. 2. 2. 2.]\nhello there ['--force', '-o']\n"
    assert done.stderr.startswith("own\n")
    contents = jobs.show(BUNDLE)
    assert (contents.status, contents.call_count, contents.dispatch_count) == ("complete", 1, 1)


def test_another_environment_borrows_this_package_through_a_shell():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    (packages,) = Path("other").glob("lib/*/site-packages")
    for pattern in ("iree", "iree_base*", "numpy*", "ml_dtypes*"):
        for each in Path(sysconfig.get_path("platlib")).glob(pattern):
            (packages / each.name).symlink_to(each)
    command = [*line("", *TRACED)[:-2], "sh", "-c", "other/bin/python app.py; echo after"]
    contents = json.loads(cli(command[0], "--json", "-", *command[1:]).stdout)
    assert (contents["status"], contents["dispatch_count"]) == ("complete", 1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([sys.executable, "-c", "pass"], "loaded no compiled module"),
        ([sys.executable, "-I", "-c", "pass"], "without -I"),
        (["no-such-program"], "cannot run no-such-program"),
    ],
)
def test_a_command_that_records_nothing_says_why_and_keeps_the_old_file(command, message):
    BUNDLE.write_text("old")
    assert message in cli("capture", "--force", "-o", BUNDLE, "--", *command, expect=2).stderr
    assert BUNDLE.read_text() == "old"


def test_an_application_that_fails_before_its_first_call_keeps_the_old_file():
    BUNDLE.write_text("old")
    command = line("", "--force")
    Path("app.py").write_text(PRELUDE.replace("x = ", "sys.exit(5); x = "))
    assert "nothing was recorded" in cli(*command, expect=5).stderr
    assert BUNDLE.read_text() == "old"


def test_a_missing_source_is_refused_before_the_application_runs():
    done = cli(*line("", "--source", "missing.mlir"), expect=2)
    assert "missing.mlir" in done.stderr and not done.stdout


@pytest.mark.parametrize(
    "code",
    [
        "sys.argv[1:] or subprocess.run([sys.executable, 'app.py', 'again'])",
        "os.wait() if os.fork() else None",
    ],
)
def test_a_second_process_that_uses_iree_is_reported_and_harms_nothing(code):
    done = cli(*line(f"{code}\nmodel.good(x)"), expect=4)
    assert "1 more used IREE" in done.stderr and "recover" not in done.stderr
    contents = jobs.show(BUNDLE)
    assert (contents.call_count, contents.damage) == (2, [])
    assert cli_json("run", BUNDLE, "--device", "local-sync", expect=4)["verdict"] == "incomplete"


def test_a_call_lost_to_its_wait_fence_makes_the_command_incomplete():
    build(None, "--iree-execution-model=async-external")
    command = line("")
    Path("app.py").write_text("""
import contextlib, iree.runtime as rt
config = rt.Config("local-sync")
module = rt.VmModule.mmap(config.vm_instance, "model.vmfb")
context = rt.VmContext(config.vm_instance, [*config.default_vm_modules, module])
wait, done = (rt.HalFence.create_at(config.device.create_semaphore(0), 1) for _ in range(2))
wait.fail("no input")
inputs = rt.VmVariantList(3)
for each in (rt.asdevicearray(config.device, [1] * 4, "float32")._buffer_view, wait, done):
    inputs.push_ref(each)
with contextlib.suppress(RuntimeError):
    context.invoke(module.lookup_function("good"), inputs, rt.VmVariantList(1))
    done.wait()
""")
    assert "wait fence failed" in cli(*command, expect=4).stderr


@pytest.mark.parametrize("live", [(), ("--live",)])
def test_a_failure_of_the_traced_build_alone_is_the_commands_status(live):
    Path("model.mlir").write_text(SOURCE.replace("return", FAIL + "return", 1))
    done = cli(*line("", *TRACED, *live), expect=3)
    assert done.stdout == "[2. 2. 2. 2.]\n" and "only the traced build failed" in done.stderr


@pytest.mark.parametrize("live", [(), ("--live",)])
def test_a_crash_keeps_the_call_in_flight_and_names_its_dispatch(faulty, live):
    options = *faulty("crash"), "--unbuffered", *live
    cli(*line("model.bad(3 * x)", *options), expect=128 + signal.SIGSEGV)
    contents = jobs.show(BUNDLE)
    assert (contents.status, contents.call_count) == ("crashed", 2)
    assert contents.scopes[-1].arguments[0].statistics.maximum == 3
    assert contents.failure.last_finished_name.startswith("good")
    assert contents.failure.in_flight_name.startswith("bad")


def test_a_timeout_limits_calls_and_not_the_application(faulty):
    code = "time.sleep(2.5); model.bad(x)"
    cli(*line(code, *faulty("hang"), "--timeout", "2"), expect=3)
    contents = jobs.show(BUNDLE)
    assert (contents.status, contents.call_count, contents.dispatch_count) == ("timeout", 2, 1)


def test_ctrl_c_ends_a_call_that_hangs(faulty):
    with start("model.bad(x)", *faulty("hang")) as command:
        eventually(lambda: jobs.show(BUNDLE).call_count == 2)
        os.killpg(command.pid, signal.SIGINT)
        assert command.wait() == 128 + signal.SIGINT
    contents = jobs.show(BUNDLE)
    assert (contents.status, contents.call_count, contents.damage) == ("interrupted", 2, [])


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_an_application_that_handles_ctrl_c_gets_it_once_and_is_traced(send):
    code = """
try:
    print(flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(0.5)
    model.good(x)
"""
    with start(code, *TRACED) as command:
        command.stdout.readline()
        send(command.pid, signal.SIGINT)
        assert command.wait() == 0
    contents = jobs.show(BUNDLE)
    assert (contents.status, contents.dispatch_count) == ("complete", 2)


@pytest.mark.parametrize("killed", [False, True])
def test_no_process_outlives_the_command(killed):
    code = f"""
helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(os.getpid(), helper.pid, flush=True)
time.sleep({600 * killed})
"""
    with start(code) as command:
        processes = command.stdout.readline().split()
        if killed:
            command.kill()
    eventually(lambda: not any(Path("/proc", each).exists() for each in processes))
    contents = jobs.show(BUNDLE)
    assert (contents.status, contents.call_count) == ("cut" if killed else "complete", 1)


def test_a_full_disk_stops_the_recording_but_not_the_application():
    code = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
for _ in range(3):
    y = model.echo(np.random.rand(100_000).astype(np.float32))
print("done", y.shape)
"""
    done = cli(*line(code, *TRACED), expect=2)
    assert done.stdout.endswith("done [100000]\n") and "cannot write" in done.stderr
    assert jobs.show(BUNDLE).call_count == 1
    assert cli_json("run", BUNDLE, "--device", "local-sync", expect=4)["verdict"] == "incomplete"


def test_a_traced_pass_that_cannot_run_leaves_the_calls_whole():
    code = "sys.executable = 'frozen-into-a-binary'\n"
    command = line("", *TRACED)
    Path("app.py").write_text(PRELUDE.replace("model = ", f"{code}model = "))
    cli(*command, expect=2)
    contents = jobs.show(BUNDLE)
    assert (contents.status, contents.call_count, contents.damage) == ("complete", 1, [])
    assert "the dispatches are not traced" in "".join(contents.limits)
