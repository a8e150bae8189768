import os

import pytest

from iree_replay.bundle import records as r
from iree_replay.bundle.blobs import MissingParameterError
from iree_replay.bundle.frames import Kind
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.recover import seal
from iree_replay.bundle.statistics import summarize
from iree_replay.bundle.trim import trim
from iree_replay.bundle.verify import verify
from iree_replay.errors import DamagedBundleError, UsageError
from iree_replay.options import Capture, Description
from tests.bundle import builders as b


@pytest.fixture
def path(tmp_path):
    return b.sample(tmp_path / "a", calls=3, weights=tmp_path / "w")


def trimmed(path, **options):
    out = path.with_name(path.name + "-trimmed")
    trim(path, out, **options)
    assert verify(out).problems == ()
    return BundleReader(out)


def holds(reader, tensor):
    return b.frames.digest_of(tensor.data) in set(reader.blobs.embedded())


def crash(path, run, call):
    os.truncate(path, b.scope_head(path, Kind.END, run, 0, call).offset)
    seal(path, r.Ending("crashed"))


def test_with_no_options_nothing_changes(tmp_path):
    written = b.everything(tmp_path / "a")
    reader = trimmed(tmp_path / "a")
    assert b.contents(reader.path) == b.contents(tmp_path / "a")
    assert (reader.notes, reader.ending) == ([written["note"]], written["ending"])


@pytest.mark.parametrize("count", [0, 1, 3, 9])
def test_the_first_calls_stay_in_every_pass_with_their_init_and_expectations(path, count):
    reader, kept = trimmed(path, calls=count), list(range(min(count, 3)))
    assert [[s.call for s in scopes] for scopes in reader.passes.values()] == [[None, *kept]] * 2
    assert [call for _, call in reader.expectations] == kept
    assert b.contents(reader.path).items() <= b.contents(path).items()
    assert holds(reader, b.floats(20)) == (count > 2)


def test_calls_count_across_contexts_in_the_order_they_started(tmp_path):
    reader = trimmed(b.sample(tmp_path / "a", contexts=2), calls=3)
    assert [(s.key.context, s.call) for s in reader.live[2:]] == [(0, 0), (1, 0), (0, 1)]


@pytest.mark.parametrize(("count", "status"), [(1, "complete"), (2, "crashed")])
def test_a_crash_stays_only_with_the_call_that_crashed(path, count, status):
    crash(path, r.UNTRACED, 1)
    assert trimmed(path, calls=count).ending.status == status


def test_stats_keeps_a_sketch_of_each_result_and_the_calls_in_full(path):
    reader = trimmed(path, level="stats")
    record = reader.execution(2).record
    assert (reader.header.capture, record.operands) == (Capture("stats"), None)
    assert not record.results[0].kept
    assert record.results[0].statistics == summarize(b.floats(11), detailed=True)
    assert (holds(reader, b.floats(11)), holds(reader, b.floats(12))) == (False, True)


@pytest.mark.parametrize(
    ("passes", "left"),
    [
        ((r.TRACED, r.UNTRACED), [r.UNTRACED]),
        ((r.UNTRACED, r.TRACED, r.POISONED, r.Pass("traced", 1)), [r.UNTRACED, r.POISONED]),
        ((r.TRACED,), [r.TRACED]),
    ],
)
def test_io_keeps_no_dispatches_and_a_traced_pass_only_if_it_must(tmp_path, passes, left):
    reader = trimmed(b.sample(tmp_path / "a", passes=passes), level="io")
    assert (list(reader.passes), reader.dispatch_count) == (left, 0)
    assert reader.header.capture == Capture("io")


def test_io_loses_no_call_that_only_the_traced_pass_reached(path):
    crash(path, r.UNTRACED, 1)
    assert [scope.call for scope in trimmed(path, level="io").live] == [None, 0, 1, 2]


def test_the_level_cannot_be_raised(path):
    with pytest.raises(UsageError, match="cannot raise"):
        trimmed(trimmed(path, level="io").path, level="stats")


def test_referenced_weights_leave_the_bundle_and_still_resolve(path):
    reader = trimmed(path, reference_parameters=True)
    operand = reader.execution(0).record.operands[0]
    assert not reader.weights(0).embedded
    assert not holds(reader, b.WEIGHT)
    assert bytes(reader.tensor(operand).data) == bytes(b.WEIGHT.data)
    b.flip(path.with_name("w"), 20)
    with pytest.raises(MissingParameterError, match="not the recorded weight"):
        reader.tensor(operand)


@pytest.mark.parametrize(
    "spoil", [os.unlink, lambda w: b.flip(w, 20), lambda w: os.truncate(w, 20)]
)
def test_weights_are_dropped_only_if_their_file_holds_them(path, spoil):
    spoil(path.with_name("w"))
    with pytest.raises(UsageError, match="--parameters=model=FILE"):
        trimmed(path, reference_parameters=True)
    assert not list(path.parent.glob("*trimmed"))


def test_weights_that_moved_can_be_pointed_to(path):
    first = path.with_name("w").rename(path.with_name("first"))
    reader = trimmed(path, reference_parameters=True, parameter_paths={"model": first})
    second = first.rename(path.with_name("second"))
    assert trimmed(reader.path, parameter_paths={"model": second}).weights(0).path == str(second)
    with pytest.raises(UsageError, match="no parameter scope 'other'"):
        trim(path, first, parameter_paths={"other": second})


def test_the_weights_file_is_never_overwritten_by_the_bundle_that_refers_to_it(path):
    with pytest.raises(UsageError, match="holds the weights"):
        trim(path, path.with_name("w"), reference_parameters=True, force=True)


def test_a_description_can_be_set_in_place(path):
    description = Description("title", "notes", ("label",))
    trim(path, path, description=description, force=True)
    assert BundleReader(path).header.description == description


def test_a_damaged_bundle_is_sent_to_recover(path):
    b.flip(path, b.blob_head(path, b.floats(21)).end - 1)
    with pytest.raises(DamagedBundleError, match="iree-replay recover"):
        trimmed(path, calls=1)
