"""What a reader does with the additions of a later version."""

import msgpack
import pytest

from iree_replay.bundle.frames import Kind
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.recover import recover
from iree_replay.bundle.trim import trim
from iree_replay.bundle.verify import verify
from iree_replay.values.tensor import Opaque
from tests.bundle import builders as b


def extended(tmp_path, *added):
    parts = b.take_apart(b.tiny(tmp_path / "a"))
    path = b.forge(tmp_path / "b", [*parts[:-1], *added, parts[-1]])
    assert verify(path).problems == ()
    assert b.contents(path) == b.contents(tmp_path / "a")
    return path


@pytest.mark.parametrize("required", [False, True])
def test_an_unknown_record_becomes_a_note_that_survives_rewriting(tmp_path, required):
    path = extended(tmp_path, b.metadata(record="hologram", required=required))
    trim(path, tmp_path / "c")
    for bundle in (path, tmp_path / "c"):
        (note,) = BundleReader(bundle).notes
        assert ("'hologram'" in note.text, note.incomplete) == (True, required)


@pytest.mark.parametrize(
    "frame",
    [[99, bytes(32), b"anything", 77], [Kind.BEGIN, b"\x09\0\0\0\x07" + bytes(27), b"\x80"]],
    ids=["kind and codec", "pass"],
)
def test_an_unknown_frame_is_passed_over_and_a_rewrite_says_that_it_left_it_out(tmp_path, frame):
    recover(extended(tmp_path, frame), tmp_path / "c")
    assert "left out" in BundleReader(tmp_path / "c").notes[0].text


def test_unknown_fields_are_ignored_at_every_depth(tmp_path):
    parts = b.take_apart(b.tiny(tmp_path / "a"))
    for part in parts:
        if part[0] != Kind.BLOB:
            part[2] = msgpack.packb(
                msgpack.unpackb(part[2], object_hook=lambda m: m | {"new": [1]})
            )
    assert b.contents(b.forge(tmp_path / "b", parts)) == b.contents(tmp_path / "a")


def test_an_unknown_value_is_opaque(tmp_path):
    parts = b.take_apart(b.tiny(tmp_path / "a"))
    parts[6][2] = msgpack.packb({"seconds": 1, "results": [{"sparse": 1}]})
    (result,) = BundleReader(b.forge(tmp_path / "b", parts)).live[0].end.results
    assert isinstance(result, Opaque)
