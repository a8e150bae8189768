"""Every cut and every flipped byte: the true data or a typed error, and verify notices."""

import os

import pytest

from iree_replay.bundle import frames
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.records import Ending
from iree_replay.bundle.recover import recover, seal
from iree_replay.bundle.verify import verify
from iree_replay.errors import DamagedBundleError, UsageError
from tests.bundle import builders as b


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def check_damaged(path, truth):
    """Returns whether the bundle could be recovered."""
    assert not verify(path).ok
    try:
        facts = b.contents(path)
    except DamagedBundleError:
        pass
    else:
        assert facts.items() <= truth.items()
        with BundleReader(path) as reader:
            assert facts == truth or reader.damage
    out = path.with_name("recovered")
    try:
        recovery = recover(path, out, force=True)
    except DamagedBundleError:
        return False
    assert verify(out).problems == ()
    facts = b.contents(out)
    with BundleReader(out) as reader:
        assert bool(recovery.lost) == any(note.incomplete for note in reader.notes)
        assert recovery.lost or (facts, reader.ending) == (truth, b.COMPLETE)
    for key, fact in facts.items():
        # A record may differ only by a tensor that is no longer kept.
        if key != "header":
            assert repr(fact).replace("kept=False", "kept=True") == repr(truth[key])
    return True


def test_a_bundle_cut_at_any_byte_never_gives_wrong_data(tmp_path):
    path = b.tiny(tmp_path / "a")
    truth, header_end = b.contents(path), b.heads(path)[0].end
    for size in range(path.stat().st_size - 1, 0, -1):
        os.truncate(path, size)
        assert check_damaged(path, truth) == (size >= header_end)


def test_a_bundle_with_any_byte_flipped_never_gives_wrong_data(tmp_path):
    path = b.tiny(tmp_path / "a")
    truth = b.contents(path)
    for offset in range(path.stat().st_size):
        b.flip(path, offset)
        assert check_damaged(path, truth)
        b.flip(path, offset)


def test_a_bundle_cut_anywhere_after_its_header_can_be_sealed(tmp_path):
    path = b.sample(tmp_path / "a", calls=1)
    whole, truth, heads = path.read_bytes(), b.contents(path), b.heads(path)
    for size in (head.offset + into for head in heads[1:] for into in (0, 9, frames.HEAD_SIZE - 1)):
        path.write_bytes(whole[:size])
        seal(path, Ending("crashed"))
        assert (verify(path).problems, verify(path).status) == ((), "crashed")
        assert b.contents(path).items() <= truth.items()


def test_bytes_added_to_a_bundle_are_noticed(tmp_path):
    path = b.tiny(tmp_path / "a")
    truth = b.contents(path)
    path.write_bytes(path.read_bytes() + b"\n")
    assert check_damaged(path, truth)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.ireebundle", b"", "empty file"),
        ("a.ireebundle", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.ireebundle", b"PK\x03\x04" + bytes(26) + b"module.fb", r"compiled IREE module"),
        ("a.vmfb", b"anything", r"compiled IREE module"),
        ("a.ireereplay", b"anything", "iree-run-replay"),
        ("a.mlir", b"module {}", "an MLIR program"),
        ("a", b"\x93NUMPY", "NumPy array"),
        ("a", b"hello", "is not a bundle$"),
        ("a", frames.preamble(2), "format 2.*upgrade"),
    ],
)
@pytest.mark.parametrize("use", [BundleReader, verify, lambda p: recover(p, p.with_name("out"))])
def test_another_file_is_named_for_what_it_is(tmp_path, name, content, message, use):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        use(tmp_path / name)


def test_a_folder_a_pipe_and_a_missing_file_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe", tmp_path / "missing"):
        with pytest.raises(UsageError):
            verify(path)


def test_a_copy_in_text_mode_is_called_damaged(tmp_path):
    path = b.tiny(tmp_path / "a")
    path.write_bytes(path.read_bytes().replace(b"\r\n", b"\n"))
    with pytest.raises(DamagedBundleError, match="binary mode"):
        BundleReader(path)
