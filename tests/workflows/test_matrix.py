"""Real bundles on real devices: here, on a Dask cluster, and as pytest's tests."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from xml.etree import ElementTree

import pytest

from iree_replay.errors import UsageError
from iree_replay.workflows.matrix.cells import find_bundles
from tests.report.samples import validate
from tests.support import COMMAND, ROOT, cli, cli_json

PROGRAM = """
func.func @main(%a: tensor<8xf32>, %b: tensor<8xf32>) -> tensor<8xf32> {
  %0 = arith.OPERATOR %a, %b : tensor<8xf32>
  return %0 : tensor<8xf32>
}
"""


def faulty_compiler(path, *faults):
    command = [sys.executable, ROOT / "tools/plant_fault.py", "-o", path, *faults]
    subprocess.run(command, check=True, capture_output=True)
    return path


def record(bundle, function, *options):
    source = bundle.with_suffix(".mlir")
    source.write_text(PROGRAM.replace("OPERATOR", "mulf").replace("main", function))
    cli("record", source, "--input=8xf32=3", "--input=8xf32=5", "-o", bundle, *options)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """`good`, and in a folder `wrong`, which a faulty compiler recorded."""
    root = tmp_path_factory.mktemp("matrix")
    folder = root / "an archive"
    (folder / "known").mkdir(parents=True)
    (folder / "._good.ireebundle").write_text("What macOS puts beside a file.")
    record(folder / "good.ireebundle", "good")
    compiler = faulty_compiler(root / "wrong-compile", "operator:dispatch_0")
    record(folder / "known/wrong.ireebundle", "wrong", "--compiler", compiler)
    return folder


def verdicts(matrix):
    return {(cell["name"], cell["device"]): cell["verdict"] for cell in matrix["cells"]}


def test_a_bad_file_or_a_missing_device_costs_only_its_cells(archive, tmp_path):
    (tmp_path / "junk.ireebundle").write_text("no bundle")
    formats = [f"--{name}={tmp_path / name}" for name in ("json", "html", "junit", "markdown")]
    devices = "--device=local-sync", "--device=abacus"
    done = cli(
        "run", archive, tmp_path / "junk.ireebundle", *devices, "--jobs=2", *formats, expect=2
    )
    matrix = json.loads((tmp_path / "json").read_text())
    validate(matrix)
    assert verdicts(matrix) == {
        ("good.ireebundle", "local-sync"): "match",
        ("good.ireebundle", "abacus"): "error",
        ("known/wrong.ireebundle", "local-sync"): "drift",
        ("known/wrong.ireebundle", "abacus"): "error",
        ("junk.ireebundle", "local-sync"): "error",
        ("junk.ireebundle", "abacus"): "error",
    }
    kinds = [cell["error_kind"] for cell in matrix["cells"]]
    assert kinds == [None, "device", None, "device", "input", "input"]
    assert "Cell 6 of 6" in done.stderr
    for text in (done.stdout, *((tmp_path / n).read_text() for n in ("html", "junit", "markdown"))):
        assert "wrong_dispatch_0" in text


@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_a_kernel_that_never_finishes_costs_one_cell(archive, tmp_path, fault):
    compiler = faulty_compiler(tmp_path / "compile", f"{fault}:wrong_dispatch")
    matrix = cli_json("run", archive, "--compiler", compiler, "--timeout=2", "--jobs=2", expect=3)
    validate(matrix)
    assert list(verdicts(matrix).values()) == ["match", "failed"]


def test_a_compiler_that_never_finishes_costs_its_cells_given_a_time_limit(archive, tmp_path):
    compiler = tmp_path / "compile"
    compiler.write_text("#!/bin/sh\nexec sleep 1000\n")
    compiler.chmod(0o755)
    options = "--compiler", compiler, "--time-limit=4", "--jobs=2"
    matrix = cli_json("run", archive, *options, expect=3)
    validate(matrix)
    assert list(verdicts(matrix).values()) == ["failed", "failed"]
    assert all("the time limit of 4 s ran out" in cell["summary"] for cell in matrix["cells"])


def test_a_baseline_lets_known_drift_pass_wherever_the_archive_is(archive, tmp_path):
    earlier, moved = tmp_path / "earlier.json", shutil.copytree(archive, tmp_path / "moved")
    cli("run", archive, "--json", earlier, expect=1)
    assert "1 known" in cli("run", moved, "--baseline", earlier).stdout

    good, wrong = moved / "good.ireebundle", moved / "known/wrong.ireebundle"
    good.rename(tmp_path / "swap"), wrong.rename(good), (tmp_path / "swap").rename(wrong)
    text = cli("run", moved, "--baseline", earlier, expect=1).stdout
    assert "Worse: good.ireebundle on local-task is now drift" in text
    assert "Fixed: known/wrong.ireebundle on local-task" in text


def test_a_baseline_notices_a_known_error_grow(archive, tmp_path):
    bundle, earlier = archive / "good.ireebundle", tmp_path / "earlier.json"
    slight = faulty_compiler(tmp_path / "slight", "constant:dispatch_0")
    gross = faulty_compiler(tmp_path / "gross", "operator:dispatch_0")
    cli("run", bundle, "--compiler", slight, "--json", earlier, expect=1)
    options = "--baseline", earlier, "--force", "--json", os.path.relpath(earlier)
    assert "grew from 0.0005" in cli("run", bundle, "--compiler", gross, *options, expect=1).stdout
    refused = cli("run", bundle, *options[:3], "--html", earlier, expect=2)
    assert "also used for something else" in refused.stderr


def test_one_bundle_gives_a_single_report_with_a_baseline_too(archive, tmp_path):
    bundle, earlier = archive / "known/wrong.ireebundle", tmp_path / "earlier.json"
    cli("run", bundle, "--json", earlier, expect=1)
    report = cli_json("run", bundle, "--baseline", earlier, "--junit", tmp_path / "junit.xml")
    validate(report)
    assert (report["verdict"], report["culprits"]) == ("drift", [0])
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("skipped") == "1"


def test_a_replay_that_cannot_start_still_leaves_a_test_case(archive, tmp_path):
    junit = tmp_path / "junit.xml"
    cli("run", archive / "good.ireebundle", "--device=abacus", "--junit", junit, expect=2)
    assert "abacus" in ElementTree.parse(junit).find(".//error").get("message")


def test_diff_writes_each_format(archive, tmp_path):
    bundle = archive / "good.ireebundle"
    formats = [f"--{name}={tmp_path / name}" for name in ("html", "junit", "markdown")]
    validate(cli_json("diff", bundle, bundle, *formats))
    assert all("are identical" in path.read_text() for path in tmp_path.iterdir())
    assert len(list(tmp_path.iterdir())) == 3


def test_a_format_that_cannot_be_written_costs_no_other(archive, tmp_path):
    bundle = archive / "good.ireebundle"
    done = cli("diff", bundle, bundle, "--json=/dev/full", "--html", tmp_path / "page", expect=2)
    assert "cannot write /dev/full" in done.stderr
    assert "are identical" in done.stdout and "are identical" in (tmp_path / "page").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "kept.ireebundle"], "-o keeps one replay"),
        (["--baseline", "none.json"], "cannot read the baseline"),
        (["--scheduler", "nonsense://"], "no Dask scheduler answers"),
        (["--jobs", "0"], "--jobs"),
        ([""], "the path is empty"),
        (["--force", "--json", "other.ireebundle"], "names a bundle"),
    ],
)
def test_a_mistake_is_refused_before_any_cell_runs(archive, tmp_path, options, message):
    done = cli("run", archive, *options, cwd=tmp_path, expect=2)
    assert message in done.stderr and "Cell 1" not in done.stderr


def test_each_bundle_is_found_once_under_a_name_of_its_own(tmp_path):
    for name in (
        "a/x.ireebundle",
        "a/Y.IREEBUNDLE",
        "a/._x.ireebundle",
        "a/z.txt",
        "b/x.ireebundle",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path / "a")
    found = find_bundles([tmp_path / "a", tmp_path / "a/x.ireebundle", tmp_path / "b"])
    names = ["Y.IREEBUNDLE", "a/x.ireebundle", "b/x.ireebundle"]
    assert [each.name for each in found] == names


def test_an_empty_folder_does_not_pass(tmp_path):
    with pytest.raises(UsageError, match=r"no \*\.ireebundle"):
        find_bundles([tmp_path])


def run_pytest(folder, *options):
    # Only this plugin, and whether or not the package's entry point is installed.
    command = [sys.executable, "-m", "pytest", "-p", "iree_replay.pytest_plugin", "-v", *options]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_pytest_collects_bundles_only_when_given_a_device(archive):
    assert run_pytest(archive).returncode == pytest.ExitCode.NO_TESTS_COLLECTED
    done = run_pytest(archive, "--replay-device", "local-sync", "--replay-device=abacus")
    assert "good.ireebundle::local-sync PASSED" in done.stdout
    assert "Culprit: wrong_dispatch_0" in done.stdout
    assert "3 failed, 1 passed" in done.stdout


def test_pytest_fails_a_bundle_that_is_out_of_time(archive):
    done = run_pytest(archive, "-kgood", "--replay-device=local-sync", "--replay-time-limit=0.001")
    assert "1 failed" in done.stdout and "0.001 s" in done.stdout


def test_the_plugin_and_the_matrix_load_neither_numpy_nor_iree():
    names = "pytest_plugin", "workflows.matrix.cells", "report.html"
    modules = ", ".join(f"iree_replay.{name}" for name in names)
    code = f"import sys, {modules}; print({{'numpy', 'iree', 'distributed'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


class Cluster:
    """A real scheduler and its workers, each a process on loopback."""

    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        file = folder / "scheduler.json"
        options = "--port=0", "--no-dashboard", "--dashboard-address=127.0.0.1:0"
        self.scheduler = self._start("scheduler", *options, f"--scheduler-file={file}")
        wait_for(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def add_workers(self, *environments):
        """Returns their processes by address."""
        import distributed

        options = "--no-nanny", "--nthreads=1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"
        started = [self._start("worker", self.address, *options, **each) for each in environments]
        with distributed.Client(self.address) as client:
            client.wait_for_workers(len(started), timeout=120)
            addresses = {pid: address for address, pid in client.run(os.getpid).items()}
        return {addresses[process.pid]: process for process in started}

    def _start(self, role, *options, **environment):
        command = [sys.executable, "-m", "dask", role, "--host=127.0.0.1", *options]
        process = subprocess.Popen(command, cwd=self._folder, env=os.environ | environment)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def start_run(self, *arguments, **options):
        command = [*COMMAND, "run", *arguments, "--scheduler", self.address, "--json", "-"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, **options)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process


@pytest.fixture
def cluster(tmp_path):
    pytest.importorskip("distributed")
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path, stack)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def stalling_compiler(tmp_path):
    """On a worker that has STALL set, it creates that file and never returns."""
    path = tmp_path / "stalling-compile"
    real = shutil.which("iree-compile", path=sysconfig.get_path("scripts"))
    path.write_text(
        f'#!/bin/sh\n[ -z "$STALL" ] || {{ touch "$STALL"; sleep 600; }}\nexec "{real}" "$@"\n'
    )
    path.chmod(0o755)
    return path


def test_a_worker_killed_in_a_cell_costs_no_cell(archive, cluster, stalling_compiler, tmp_path):
    stalled = tmp_path / "stalled"
    (_, victim), (survivor, _) = cluster.add_workers({"STALL": str(stalled)}, {}).items()
    options = "--device=local-sync", "--device=local-task", "--device=abacus"
    # A relative path, which means nothing in the workers' directory.
    run = cluster.start_run(
        archive.name, *options, "--compiler", stalling_compiler, cwd=archive.parent
    )
    wait_for(stalled.exists)
    victim.kill()
    matrix = json.loads(run.communicate(timeout=120)[0])
    validate(matrix)
    assert list(verdicts(matrix).values()) == ["match", "match", "error", "drift", "drift", "error"]
    assert {cell["worker"] for cell in matrix["cells"] if cell["report"]} == {survivor}
    assert "unknown device 'abacus'" in matrix["cells"][2]["summary"]

    report = cli_json("run", archive / "good.ireebundle", "--scheduler", cluster.address)
    assert (report["verdict"], "cells" in report) == ("match", False)
    assert survivor in report["notes"][0]


@pytest.mark.vulkan
def test_cells_go_only_to_a_worker_that_has_the_device(archive, cluster):
    driverless = {"VK_ICD_FILENAMES": os.devnull, "VK_DRIVER_FILES": os.devnull}
    _, able = cluster.add_workers(driverless, {})
    matrix = cli_json("run", archive, "--device=vulkan", "--scheduler", cluster.address, expect=1)
    assert [(c["verdict"], c["worker"]) for c in matrix["cells"]] == [
        ("match", able),
        ("drift", able),
    ]


@pytest.mark.parametrize("lost", ["worker", "scheduler"])
def test_losing_the_cluster_ends_the_run(archive, cluster, stalling_compiler, tmp_path, lost):
    stalled = tmp_path / "stalled"
    (worker,) = cluster.add_workers({"STALL": str(stalled)}).values()
    run = cluster.start_run(archive, "--compiler", stalling_compiler, stderr=subprocess.PIPE)
    wait_for(stalled.exists)
    (worker if lost == "worker" else cluster.scheduler).kill()
    output, errors = run.communicate(timeout=120)
    matrix = json.loads(output)
    assert run.returncode == 2 and b"Traceback" not in errors, errors.decode()
    assert [lost in cell["summary"] for cell in matrix["cells"]] == [True, True], matrix["cells"]


def test_an_interrupt_does_not_wait_for_the_cells(archive, stalling_compiler, tmp_path):
    stalled = tmp_path / "stalled"
    command = [*COMMAND, "run", archive, "--compiler", stalling_compiler]
    with subprocess.Popen(command, env=os.environ | {"STALL": str(stalled)}) as run:
        wait_for(stalled.exists)
        run.terminate()
        assert run.wait(timeout=60) == 128 + signal.SIGINT
