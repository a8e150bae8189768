"""Faults that checksums cannot show, in bundles that are signed correctly."""

import re

import numpy as np
import pytest

from iree_replay.bundle import frames
from iree_replay.bundle import records as r
from iree_replay.bundle.frames import Kind
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.recover import recover
from iree_replay.bundle.trim import trim
from iree_replay.bundle.verify import MAX_PROBLEMS, Verification, verify
from iree_replay.bundle.writer import BundleWriter
from iree_replay.errors import DamagedBundleError
from tests.bundle import builders as b


def test_a_sound_bundle_is_counted(tmp_path):
    path = b.sample(tmp_path / "a")
    counts = path.stat().st_size, len(b.heads(path)), len(b.heads(path, Kind.BLOB))
    assert verify(path) == Verification(True, (), *counts, 2, 4, "complete")


def test_a_failed_run_is_not_damage(tmp_path):
    b.everything(tmp_path / "a")
    assert (verify(tmp_path / "a").ok, verify(tmp_path / "a").status) == (True, "failed")


def test_a_missing_referenced_file_is_not_damage(tmp_path):
    path = b.sample(tmp_path / "a", weights=tmp_path / "w")
    trim(path, path, reference_parameters=True, force=True)
    (tmp_path / "w").unlink()
    assert verify(path).ok


@pytest.mark.parametrize(
    ("part", "replacement", "message"),
    [
        (0, None, "header"),
        (1, None, "context 0 is missing"),
        (2, None, "argument of call 0 .* missing"),
        (2, b"1234", "do not match their hash"),
        (3, None, "missing or out of order"),
        (3, b"\xc1", "malformed"),
        (4, None, "dispatch 0 are missing"),
        (5, b"\x90", "miscounts"),
        (6, b"\x80", "malformed"),
        (7, None, "how the run ended"),
    ],
)
def test_a_missing_or_senseless_record_is_reported(tmp_path, part, replacement, message):
    parts = b.take_apart(b.tiny(tmp_path / "a"))
    parts[part : part + 1] = [[*parts[part][:2], replacement]] if replacement else []
    path = b.forge(tmp_path / "a", parts)
    assert re.search(message, "\n".join(verify(path).problems))
    assert recover(path, tmp_path / "b").lost
    assert verify(tmp_path / "b").ok


def test_an_index_that_hides_a_frame_is_reported(tmp_path):
    parts = b.take_apart(b.tiny(tmp_path / "a"))
    path = b.forge(tmp_path / "a", parts, lambda rows: bytes(rows[: -frames.ROW.itemsize]))
    assert verify(path).problems == ("the index disagrees with the frames",)


def test_a_batch_that_misstates_its_health_is_reported(tmp_path):
    parts = b.take_apart(b.tiny(tmp_path / "a"))
    parts[5][1] = b.CALL.pack(1, 0)
    assert "misstates" in verify(b.forge(tmp_path / "a", parts)).problems[0]


def test_a_tensor_of_another_length_than_its_bytes_is_refused(tmp_path):
    writer = BundleWriter(tmp_path / "a")
    writer.metadata(b.HEADER)
    ref = r.TensorRef(b.F32, (5,), writer.blob(b.floats(0).data), r.Statistics())
    writer.metadata(r.Expectation(0, 0, (ref,)))
    writer.close(b.COMPLETE)
    assert "wrong length" in verify(tmp_path / "a").problems[0]
    with BundleReader(tmp_path / "a") as reader, pytest.raises(DamagedBundleError):
        reader.tensor(ref)


@pytest.mark.parametrize("chunk", [0, 1, 2])
def test_a_blob_that_lacks_a_chunk_is_reported(tmp_path, chunk):
    writer = BundleWriter(tmp_path / "a")
    writer.metadata(b.HEADER)
    writer.blob(np.zeros(2 * frames.CHUNK + 1, np.uint8))
    writer.close(b.COMPLETE)
    assert verify(tmp_path / "a").ok
    parts = b.take_apart(tmp_path / "a")
    del parts[1 + chunk]
    assert not verify(b.forge(tmp_path / "a", parts)).ok


def test_the_list_of_problems_is_capped(tmp_path):
    path = b.sample(tmp_path / "a", calls=20)
    b.flip(path, *(head.end - 1 for head in b.heads(path, Kind.BLOB)))
    assert len(verify(path).problems) == MAX_PROBLEMS + 1
