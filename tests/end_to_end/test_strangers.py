"""A bundle from anyone: reading it executes nothing, and replaying it takes no liberties."""

import contextlib
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import iree_replay
from iree_replay.bundle import frames
from iree_replay.bundle.frames import Kind
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.recover import recover
from tests.bundle import builders as b
from tests.support import GOLDEN, PROGRAMS, cli, cli_json, save_safetensors

pytestmark = pytest.mark.usefixtures("here")
FULL = GOLDEN / "full.ireebundle"
WEIGHT = np.arange(64, dtype=np.float32).reshape(8, 8) % 5
# Several commands in one process, which has no IREE and may start no other.
INERT = """
import json, sys
sys.modules["iree"] = None
def refuse(event, _):
    if event.startswith(("subprocess.", "os.exec", "os.fork", "os.posix_spawn", "os.system")):
        raise SystemExit(event)
sys.addaudithook(refuse)
from iree_replay.cli.main import main
for sys.argv[1:] in json.loads(sys.argv[1]):
    try:
        main()
    except SystemExit as done:
        print("exit", done.code or 0)
"""


def inertly(*commands):
    """The exit codes, and all that was printed."""
    lines = json.dumps([list(map(str, each)) for each in commands])
    done = subprocess.run([sys.executable, "-c", INERT, lines], capture_output=True)
    output = (done.stdout + done.stderr).decode()
    assert "Traceback" not in output, output
    return re.findall(r"^exit (.*)", output, re.M), output


def with_fields(record, **fields):
    return b.edited(
        FULL, Path("a.ireebundle"), lambda m: m.update(fields) if m.get("record") == record else 0
    )


def test_reading_commands_need_no_iree_and_start_no_process():
    path = with_fields("program", flags=["--iree-llvmcpu-embedded-linker-path=./linker"])
    codes, _ = inertly(
        ["show", path, "--all"],
        ["show", path, "--dispatch", 1],
        ["diff", path, GOLDEN / "vulkan.ireebundle", "--html", "a.html"],
        ["verify", path],
        ["recover", path, "-o", "recovered"],
        ["trim", path, "--first-calls", 1, "--capture", "stats", "-o", "trimmed"],
    )
    assert codes == ["0"] * 6


def test_a_compiler_flag_that_writes_files_needs_consent():
    flag = "--iree-hal-dump-executable-sources-to=dumped"
    path = with_fields("program", flags=["--iree-opt-level=O0", flag])
    refusal = cli("run", path, expect=2).stderr
    assert flag in refusal and "--trust-flags" in refusal and "opt-level" not in refusal
    cli("run", path, "--drop-flag=iree-hal-dump-executable-sources-to")
    assert not Path("dumped").exists()
    cli("run", path, "--trust-flags", "--capture=io")
    assert Path("dumped").exists()


@pytest.mark.parametrize(
    "flag",
    [
        "@flags.txt",
        "other.mlir",
        "-o=elsewhere",
        "--iree-opt-level=O0 --iree-hal-dump-executable-sources-to=dumped",
        "--iree-llvmcpu-target-cpu=../generic",
        "--iree-llvmcpu-embedded-linker-path=linker",
        "--iree-preprocessing-pass-pipeline=builtin.module(canonicalize)",
    ],
)
def test_a_compiler_flag_in_disguise_is_listed_too(flag):
    with pytest.raises(iree_replay.Error, match="not known to be harmless") as refusal:
        iree_replay.replay(with_fields("program", flags=[flag]))
    assert flag in str(refusal.value)


def test_stored_target_flags_are_never_applied():
    cli("run", with_fields("program", target_flags=["--iree-hal-dump-executable-sources-to=x"]))
    assert not Path("x").exists()


def test_a_runtime_flag_that_is_not_known_needs_consent():
    Path("flags.txt").write_text("--task_topology_group_count=1\n")
    path = with_fields("header", runtime_flags=["--task_worker_spin_us=1", "--flagfile=flags.txt"])
    refusal = cli("run", path, expect=2).stderr
    assert "--flagfile=flags.txt" in refusal and "spin" not in refusal
    dropped = cli_json("run", path, "--drop-flag=flagfile")
    assert dropped["replayed"]["runtime_flags"] == ["--task_worker_spin_us=1"]
    assert len(cli_json("run", path, "--trust-flags")["replayed"]["runtime_flags"]) == 2


def test_referenced_weights_are_used_only_if_they_are_the_recorded_ones():
    weights = save_safetensors(Path("w.safetensors"), {"w": WEIGHT})
    with iree_replay.Recorder("whole.ireebundle") as recorder:
        model = recorder.load(PROGRAMS / "running_sum.mlir", parameters={"model": weights})
        model.step(WEIGHT[:4])
    Path("sent").mkdir()
    cli("trim", "whole.ireebundle", "--parameter-policy=reference", "-o", "sent/a.ireebundle")
    weights.rename("sent/w.safetensors")
    cli("run", "sent/a.ireebundle")
    # Another model's file, where the sender had theirs, does not hide the one beside the bundle.
    save_safetensors(weights, {"w": WEIGHT + 1})
    cli("run", "sent/a.ireebundle")
    Path("sent/w.safetensors").rename("right.safetensors")
    assert "is not the recorded weight" in cli("run", "sent/a.ireebundle", expect=2).stderr
    cli("run", "sent/a.ireebundle", "--parameters=model=right.safetensors")
    weights.unlink()
    os.mkfifo(weights)
    assert "are missing" in cli("run", "sent/a.ireebundle", expect=2).stderr
    codes, _ = inertly(["show", "sent/a.ireebundle", "--all"], ["verify", "sent/a.ireebundle"])
    assert codes == ["0", "0"]


def test_a_trimmed_bundle_replays_and_takes_a_description():
    line = (
        "--first-calls=2",
        "--capture=stats",
        "--title=Two",
        "--label=short",
        "-o",
        "a.ireebundle",
    )
    trimmed = cli_json("trim", FULL, *line)
    assert (trimmed["title"], trimmed["call_count"]) == ("Two", 2) and "short" in trimmed["labels"]
    assert len(cli_json("run", "a.ireebundle")["outputs"]) == 2


TRICK = "../../escaped\x1b]0;x\x07\x9b2J\r\u202e<script>'\"`$(x)\0"
NAMES = (
    *("title", "notes", "created", "cpu", "system", "iree_runtime", "file_name", "compiler"),
    *("location", "ir", "label", "driver_version", "uri", "path", "backend", "message"),
)


def assert_is_text(output):
    assert "escaped" in output
    assert all(each.isprintable() or each == "\n" for each in output), output


def test_names_stay_text_in_the_terminal_on_the_page_and_in_paths(here, monkeypatch):
    def edit(fields):
        fields.update({name: TRICK for name in NAMES if name in fields})
        if "ir" in fields or "uri" in fields:
            fields["name"] = TRICK
        if fields.get("record") == "header":
            fields["description"] = {"title": TRICK, "notes": TRICK, "labels": [TRICK]}
        if fields.get("record") == "ending":
            fields.update(status="crashed", message=TRICK)

    path = b.edited(FULL, here / "a.ireebundle", edit)
    codes, output = inertly(
        ["show", path, "--all"],
        ["show", path, "--dispatch", 1],
        ["diff", path, FULL, "--html", "a.html", "--junit", "a.xml", "--markdown", "a.md"],
        ["trim", path, "-o", "trimmed", "--first-calls", 1],
    )
    assert codes == ["0", "0", "4", "0"]
    assert_is_text(output)
    assert "\u202e<script>" not in Path("a.html").read_text()
    scratch = here / "deep" / "er" / "scratch"
    scratch.mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(scratch))
    done = cli("run", path, expect=4, text=False)
    assert_is_text((done.stdout + done.stderr).decode())
    assert [each for each in (here / "deep").rglob("*") if each.is_file()] == []


@pytest.mark.parametrize("name", ["function", "module", "key", "scope", "flags", "runtime_flags"])
def test_names_stay_text_in_errors(name):
    def edit(fields):
        if name in fields or (name, fields.get("record")) == ("runtime_flags", "header"):
            fields[name] = [TRICK] if "flags" in name else TRICK

    done = cli("run", b.edited(FULL, Path("a.ireebundle"), edit), expect=2, text=False)
    assert all(each.isprintable() or each == "\n" for each in done.stderr.decode())


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"cpu_features": ["avx1024"]}, "avx1024"), ({"machine": "vax"}, "built for vax")],
)
def test_a_binary_for_another_processor_is_not_run_and_its_source_is(fields, message):
    path = with_fields("program", **fields)
    assert message in cli("run", path, "--stored-binary", expect=2).stderr
    cli("run", path)


def test_a_binary_for_another_runtime_is_not_run():
    """Between IREE 3.11 and 3.12, the signature of an import changed in this way."""
    with iree_replay.Recorder("a.ireebundle", capture="io") as recorder:
        recorder.load(PROGRAMS / "asserts_positive.mlir").main(np.ones(4, np.float32))
    with BundleReader(Path("a.ireebundle")) as bundle:
        (binary,) = bundle.program(0).binaries
        data = bundle.blobs.read(binary.digest).tobytes()
    older = re.sub(rb"0rr[Ii](i+ICi)", lambda m: b"0rrf" + m[1], data)
    assert older != data
    parts = b.take_apart(Path("a.ireebundle"))
    for part in parts:
        part[2] = part[2].replace(data, older)
        part[1:] = (each.replace(binary.digest, frames.digest_of(older)) for each in part[1:])
    refusal = cli("run", b.forge(Path("b.ireebundle"), parts), "--stored-binary", expect=2).stderr
    assert "Compile it for this device and runtime" in refusal


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "an empty file"), (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull")],
)
def test_every_command_says_what_another_file_is(content, message):
    Path("a").write_bytes(content)
    written = [[name, "a", "-o", "b"] for name in ("recover", "trim")]
    codes, output = inertly(["show", "a"], ["verify", "a"], ["diff", FULL, "a"], *written)
    assert codes == ["2"] * 5 and output.count(message) == 5
    assert message in cli("run", "a", expect=2).stderr


def spoiled(path):
    """Yields once for a cut, a flipped head and a flipped payload at every frame."""
    data = FULL.read_bytes()
    for head in b.heads(FULL):
        path.write_bytes(data[: head.offset])
        yield
        for offset in (head.offset + 9, head.end - 1):
            path.write_bytes(data)
            b.flip(path, offset)
            yield


def test_no_damage_gets_through_diff_as_a_match_or_as_drift():
    path, outcomes = Path("a.ireebundle"), set()
    for _ in spoiled(path):
        for pair in ((path, FULL), (FULL, path)):
            try:
                outcomes.add(iree_replay.diff(*pair).verdict)
            except iree_replay.errors.DamagedBundleError:
                outcomes.add("refused")
    assert outcomes == {"incomplete", "refused"}


def test_a_recovered_bundle_matches_only_if_it_lost_nothing_and_never_drifts():
    path, recovered, seen = Path("a.ireebundle"), Path("b.ireebundle"), set()
    for _ in itertools.islice(spoiled(path), None, None, 4):
        with contextlib.suppress(iree_replay.errors.DamagedBundleError):
            lost = bool(recover(path, recovered, force=True).lost)
            seen.add((lost, iree_replay.diff(recovered, FULL).verdict))
    assert seen == {(True, "incomplete"), (False, "match")}


def test_a_tensor_that_recovery_lost_is_still_compared_by_its_range():
    with iree_replay.Recorder("other.ireebundle") as recorder:
        model = recorder.load(PROGRAMS / "running_sum.mlir", parameters={"model": {"w": -WEIGHT}})
        with iree_replay.open_bundle(FULL) as bundle:
            model.step(np.asarray(bundle.calls[0].arguments[0]))
            product = np.asarray(bundle.dispatches[1].results[0])
    path = Path(shutil.copy(FULL, "a.ireebundle"))
    b.flip(path, b.blob_head(path, product.tobytes()).end - 1)
    recover(path, path, force=True)
    difference = iree_replay.diff(path, "other.ireebundle").dispatches[1].difference
    assert difference.estimated and not difference.within_tolerance


@pytest.mark.parametrize("where", ["source", "argument", "intermediate", "dispatches", "cut"])
def test_a_damaged_bundle_replays_as_incomplete_before_and_after_recovery(where):
    path = Path(shutil.copy(FULL, "a.ireebundle"))
    with BundleReader(path) as bundle:
        digests = {
            "source": bundle.program(0).source,
            "argument": bundle.live[2].begin.arguments[0].digest,
            "intermediate": bundle.execution(1).record.results[0].digest,
        }
    head = b.heads(path, Kind.DISPATCHES)[2]
    if where in digests:
        head = next(h for h in b.heads(path, Kind.BLOB) if h.key.startswith(digests[where]))
    os.truncate(path, head.end - 1) if where == "cut" else b.flip(path, head.end - 1)
    done = cli("run", path, expect=4)
    assert "its bundle is damaged" in done.stdout or "iree-replay recover" in done.stderr
    assert cli_json("recover", path, "-o", "b.ireebundle")["lost"]
    assert cli_json("run", "b.ireebundle", expect=4)["outputs"][0]["difference"]["identical"]
