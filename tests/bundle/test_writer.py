import errno
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from iree_replay.bundle import frames
from iree_replay.bundle import records as r
from iree_replay.bundle.frames import Kind, ScopeKey
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.recover import recover, seal
from iree_replay.bundle.trim import trim
from iree_replay.bundle.verify import verify
from iree_replay.bundle.writer import BundleWriter
from iree_replay.errors import UsageError, WriteError
from tests.bundle import builders as b

WRITEV = os.writev


def fail_write(monkeypatch, number):
    """Makes one write stop half way, and its continuation fail. Later ones would succeed."""
    counter = itertools.count()

    def writev(descriptor, buffers):
        now, data = next(counter), b"".join(buffers)
        if now == number + 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return WRITEV(descriptor, [data[: len(data) // 2] if now == number else data])

    monkeypatch.setattr(os, "writev", writev)


def started(path, **options):
    writer = BundleWriter(path, **options)
    writer.metadata(b.HEADER)
    writer.metadata(b.CONTEXT)
    writer.begin(b.CALL, r.Begin())
    return writer


@pytest.mark.parametrize("unbuffered", [False, True])
def test_any_failed_write_is_an_error_and_leaves_a_readable_prefix(
    tmp_path, monkeypatch, unbuffered
):
    path = b.sample(tmp_path / "a", calls=1, unbuffered=unbuffered)
    truth = b.contents(path)
    # A pause may have split the one batch in two; the next run may not.
    writes = 1 + len(b.heads(path)) - (0 if unbuffered else len(b.heads(path, Kind.DISPATCHES)) - 1)
    for number in range(writes):
        fail_write(monkeypatch, number)
        with pytest.raises(WriteError, match="No space left"):
            b.sample(path, calls=1, force=True, unbuffered=unbuffered)
        if number > 1:
            assert len(b.heads(path)) == number - 1
            assert b.contents(path).items() <= truth.items()
            seal(path, r.Ending("cut"))
            assert verify(path).ok


@pytest.mark.parametrize("rewrite", [recover, trim])
def test_a_failed_rewrite_in_place_changes_nothing(tmp_path, monkeypatch, rewrite):
    path = b.tiny(tmp_path / "a")
    whole = path.read_bytes()
    for number in range(1 + len(b.heads(path))):
        fail_write(monkeypatch, number)
        with pytest.raises(WriteError, match=r"/a: No space left on device\. No file was changed"):
            rewrite(path, path, force=True)
        assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], whole)


def test_an_existing_file_is_kept_without_force(tmp_path):
    whole = b.tiny(tmp_path / "a").read_bytes()
    with pytest.raises(UsageError, match="--force"):
        BundleWriter(tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == whole


def test_a_batch_too_large_for_one_frame_is_split(tmp_path):
    writer = started(tmp_path / "a")
    for site in range(3):
        writer.dispatch(b.CALL, r.Dispatch(site, name="x" * (frames.MAX_RECORD // 2)))
    writer.close(b.COMPLETE)
    with BundleReader(tmp_path / "a") as reader:
        assert [e.record.site for e in reader.executions(reader.live[0])] == [0, 1, 2]


@pytest.mark.parametrize("unbuffered", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        lambda writer: writer.dispatch(b.CALL, r.Dispatch(0, name="x" * frames.MAX_RECORD)),
        lambda writer: writer.dispatch(b.CALL, r.Dispatch(1 << 64)),
        lambda writer: writer.end(b.CALL, r.End(0.0, (None,) * (1 << 21))),
    ],
)
def test_a_record_that_cannot_be_stored_never_leaves_a_bundle_that_looks_whole(
    tmp_path, write, unbuffered
):
    writer = started(tmp_path / "a", unbuffered=unbuffered)
    with pytest.raises(WriteError):
        write(writer)
        writer.flush()
    with pytest.raises(WriteError):
        writer.close(b.COMPLETE)
    with BundleReader(tmp_path / "a") as reader:
        assert (reader.ending, len(reader.live)) == (None, 1)


def test_dispatches_reach_the_file_during_a_hang(tmp_path):
    writer = started(tmp_path / "a")
    writer.flush()
    writer.dispatch(b.CALL, r.Dispatch(0))
    deadline = time.monotonic() + 30
    while not BundleReader(tmp_path / "a").dispatch_count:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    writer.close(b.COMPLETE)


def test_a_dispatch_with_large_results_does_not_wait_for_its_batch(tmp_path):
    writer = BundleWriter(tmp_path / "a")
    writer.begin(b.CALL, r.Begin())
    for seed in range(3):
        result = writer.tensor(b.floats(seed, 1 << 18))
        writer.dispatch(b.CALL, r.Dispatch(0, results=(result,)))
    writer.close(b.COMPLETE)
    assert len(b.heads(tmp_path / "a", frames.Kind.DISPATCHES)) == 3


def test_nothing_can_be_added_after_the_end(tmp_path):
    writer = started(tmp_path / "a")
    writer.close(b.COMPLETE)
    writer.close(b.COMPLETE)
    with pytest.raises(UsageError, match="has ended"):
        writer.dispatch(b.CALL, r.Dispatch(0))
    assert verify(tmp_path / "a").ok


@pytest.mark.parametrize("unbuffered", [False, True])
def test_threads_share_a_writer_and_store_equal_bytes_once(tmp_path, unbuffered):
    writer, ordinals = started(tmp_path / "a", unbuffered=unbuffered), itertools.count(1)

    def record(context):
        writer.metadata(r.Context(context, b.CONTEXT.device))
        key = ScopeKey(next(ordinals), r.TRACED, "execute", context, 0)
        writer.begin(key, r.Begin())
        for site in range(300):
            writer.dispatch(key, r.Dispatch(site, results=(writer.tensor(b.floats(site)),)))
        writer.end(key, r.End(0.0))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(record, range(1, 5)))
    writer.close(b.COMPLETE)
    assert verify(tmp_path / "a").ok
    assert len(b.heads(tmp_path / "a", Kind.BLOB)) == 300
    with BundleReader(tmp_path / "a") as reader:
        for scope in reader.live[1:]:
            assert [e.record.site for e in reader.executions(scope)] == list(range(300))
