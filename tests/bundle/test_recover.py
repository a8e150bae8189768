import os

import pytest

from iree_replay.bundle import records as r
from iree_replay.bundle.frames import Kind
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.recover import Recovery, recover, seal
from iree_replay.bundle.verify import verify
from iree_replay.errors import DamagedBundleError, UsageError
from tests.bundle import builders as b


@pytest.fixture
def path(tmp_path):
    return b.sample(tmp_path / "a", calls=3, contexts=2, unbuffered=True)


def dispatch_ids(facts):
    return {key for key in facts if key[0] == "dispatch"}


def recovered(path):
    """Recovers a bundle that lost something, and checks what holds of every such result."""
    out = path.with_name("recovered")
    recovery = recover(path, out, force=True)
    assert verify(out).problems == ()
    reader = BundleReader(out)
    assert recovery.lost
    assert [note.incomplete for note in reader.notes] == [True] * len(recovery.lost)
    assert recovery.dispatch_count == reader.dispatch_count
    return reader


def calls(reader, run=r.TRACED):
    return [(s.key.context, s.call) for s in reader.passes[run] if s.call is not None]


def test_a_sound_bundle_recovered_onto_itself_loses_nothing(path):
    truth = b.contents(path)
    path.chmod(0o600)
    with pytest.raises(UsageError, match="--force"):
        recover(path, path)
    assert recover(path, path, force=True) == Recovery(6, 12, ())
    assert b.contents(path) == truth
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(path.parent.iterdir()) == [path]


def test_a_cut_bundle_keeps_the_call_in_flight(path):
    os.truncate(path, b.scope_head(path, Kind.END, r.TRACED, 0, 1).offset + 5)
    reader = recovered(path)
    assert reader.ending == r.Ending("cut")
    (unfinished,) = (scope for scope in reader.live if not scope.finished)
    assert unfinished.identity == (0, "execute", 1)
    assert reader.tensor(unfinished.begin.arguments[0]).data.tobytes() == bytes(b.floats(10).data)


@pytest.mark.parametrize("what", ["record", "argument"])
def test_a_lost_call_takes_its_contexts_later_calls_from_every_pass(path, what):
    begin = b.scope_head(path, Kind.BEGIN, r.TRACED, 0, 1)
    b.flip(path, (begin if what == "record" else b.blob_head(path, b.floats(10))).end - 1)
    reader = recovered(path)
    assert calls(reader) == calls(reader, r.UNTRACED) == [(0, 0), (1, 0), (1, 1), (1, 2)]
    assert reader.dispatch_count == 4
    assert list(reader.expectations) == [(0, 0)]


def test_a_call_lost_from_a_later_pass_leaves_the_live_one_whole(path):
    b.flip(path, b.scope_head(path, Kind.BEGIN, r.UNTRACED, 0, 1).offset)
    reader = recovered(path)
    assert (len(calls(reader)), len(calls(reader, r.UNTRACED)), reader.dispatch_count) == (6, 4, 12)


def test_a_call_whose_results_are_lost_is_the_last_of_its_context(path):
    b.flip(path, b.scope_head(path, Kind.END, r.TRACED, 0, 1).end - 1)
    reader = recovered(path)
    assert (0, 2) not in calls(reader)
    assert [s.identity for s in reader.live if not s.finished] == [(0, "execute", 1)]


def test_a_dispatch_tensor_whose_bytes_are_lost_keeps_its_statistics(path):
    before = BundleReader(path).execution(4).record.results[0]
    b.flip(path, b.blob_head(path, b.floats(11)).end - 1)
    reader = recovered(path)
    after = reader.execution(4).record.results[0]
    assert (after.kept, after.digest, after.statistics) == (False, before.digest, before.statistics)
    assert reader.dispatch_count == 12


def test_a_lost_weight_makes_its_contexts_unreplayable(path):
    b.flip(path, b.blob_head(path, b.WEIGHT).end - 1)
    reader = recovered(path)
    assert reader.weights(0).entries == ()
    assert all(context.unreplayable for context in reader.contexts.values())


@pytest.mark.parametrize("span", [1, 2, 7, 16])
@pytest.mark.parametrize("indexed", [True, False])
def test_no_dispatch_id_shifts_and_no_call_is_skipped_whichever_frames_are_lost(
    tmp_path, monkeypatch, span, indexed
):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    path = b.sample(tmp_path / "a", calls=3, contexts=2, passes=(r.TRACED,), unbuffered=True)
    whole, truth, heads = path.read_bytes(), b.contents(path), b.heads(path)
    for first in range(1, len(heads) - 2 - span):
        path.write_bytes(whole if indexed else whole[:-1])
        b.flip(path, *(head.offset for head in heads[first : first + span]))
        reader = recovered(path)
        assert dispatch_ids(b.contents(reader.path)) <= dispatch_ids(truth)
        for context in (0, 1):
            kept = [s.call for s in reader.live if s.key.context == context]
            assert kept == [None, 0, 1, 2][: len(kept)]


def test_a_reader_gives_no_dispatch_from_beyond_a_hole(path):
    b.flip(
        path, b.scope_head(path, Kind.DISPATCHES, r.TRACED, 1, 1).offset, path.stat().st_size - 1
    )
    with BundleReader(path) as reader:
        assert (reader.dispatch_count, len(reader.damage)) == (4, 3)


def test_sealing_leaves_a_sealed_bundle_alone(path):
    whole = path.read_bytes()
    seal(path, r.Ending("crashed"))
    assert path.read_bytes() == whole


def test_sealing_refuses_to_hide_a_hole(path):
    b.flip(path, b.scope_head(path, Kind.DISPATCHES, r.TRACED, 0, 0).offset)
    os.truncate(path, path.stat().st_size - 1)
    damaged = path.read_bytes()
    with pytest.raises(DamagedBundleError, match="recover"):
        seal(path, r.Ending("crashed"))
    assert path.read_bytes() == damaged


def test_a_sealed_crash_loses_nothing_to_recovery(path):
    os.truncate(path, b.scope_head(path, Kind.END, r.TRACED, 0, 1).offset)
    seal(path, r.Ending("crashed", "SIGSEGV"))
    assert recover(path, path.with_name("b")) == Recovery(4, 8, ())
    assert verify(path.with_name("b")).status == "crashed"
