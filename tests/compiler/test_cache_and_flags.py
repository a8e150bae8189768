import concurrent.futures

import pytest

from iree_replay.compiler import cache, flags, targets, tool
from iree_replay.compiler.tool import Compiler
from iree_replay.errors import UsageError
from iree_replay.options import Build
from tests.support import LAYERS


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("IREE_REPLAY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_racing_writers_leave_one_whole_entry(folder):
    data = bytes(range(256)) * 4096
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: cache.cached(["key"], lambda: data), range(32))) == {data}
    assert len(list(folder.iterdir())) == 1 and cache.cached(["key"], pytest.fail) == data


def test_a_damaged_entry_is_made_again(folder):
    cache.cached(["key"], lambda: b"first")
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.cached(["key"], lambda: b"second") == b"second"


def test_the_cache_tells_text_flags_and_compilers_apart(folder, tmp_path):
    log, wrapper = tmp_path / "log", tmp_path / "compile"

    def install(comment):
        run = f'echo "$1" >> {log}\nexec {Compiler().path} "$@"'
        wrapper.write_text(f"#!/bin/sh\n# {comment}\n{run}\n")
        wrapper.chmod(0o755)

    def compiles(text, *more):
        log.write_text("")
        Compiler(str(wrapper)).compile(text, "m.mlir", ["--compile-to=input", *more])
        return "m.mlir" in log.read_text()

    text = LAYERS.read_bytes()
    install("one build")
    assert compiles(text) and not compiles(text)
    assert compiles(text + b"\n") and compiles(text, "--iree-opt-level=O3")
    install("another build")
    assert compiles(text)


def test_a_flag_overrides_and_drops_stored_ones_by_name():
    stored = ["--iree-opt-level=O1", "--iree-opt-data-tiling", "--iree-opt-const-eval=false"]
    build = Build(("--iree-opt-level=O3",), ("--iree-opt-data-tiling",))
    assert flags.merge(stored, build) == ("--iree-opt-const-eval=false", "--iree-opt-level=O3")
    with pytest.raises(UsageError, match="--compile-to=flow"):
        flags.merge([], Build(("--compile-to=flow",)))


def test_target_flags_apply_to_their_own_target_and_program_flags_to_all():
    given = [
        "--iree-vulkan-target=rdna3",
        "--iree-llvmcpu-target-cpu=generic",
        "--iree-opt-level=O2",
    ]
    assert targets.choose("vulkan://0", given).own == (given[0], given[2])
    assert targets.choose("local-sync", given).own == (given[1], given[2])
    assert "--iree-llvmcpu-target-cpu=host" in targets.choose("local-task", given[2:]).flags


def test_a_space_in_the_path_of_the_compiler_or_of_the_scratch_folder_is_harmless(
    tmp_path, monkeypatch
):
    (folder := tmp_path / "new user").mkdir()
    (folder / "compiler").symlink_to(tool.installed_package())
    monkeypatch.setattr(tool, "installed_package", lambda: folder / "compiler")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("IREE_REPLAY_CACHE", str(folder))
    flags = targets.choose("local-task", []).flags
    assert tool.Compiler().compile(LAYERS.read_bytes(), "layers.mlir", flags)
