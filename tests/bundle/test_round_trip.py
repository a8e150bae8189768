import numpy as np
import pytest

from iree_replay.bundle import frames
from iree_replay.bundle import records as r
from iree_replay.bundle.frames import Health
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.writer import BundleWriter
from iree_replay.errors import UsageError
from iree_replay.values.tensor import Tensor
from tests.bundle import builders as b


def test_every_record_reads_back_as_written(tmp_path):
    written = b.everything(tmp_path / "a")
    with BundleReader(tmp_path / "a") as reader:
        (scope,) = reader.live
        assert written == {
            "header": reader.header,
            "program": reader.program(0),
            "parameters": reader.weights(0),
            "context": reader.context(0),
            "expectation": reader.expectations[0, 0],
            "note": reader.notes[0],
            "begin": scope.begin,
            "dispatch": reader.execution(0).record,
            "end": scope.end,
            "ending": reader.ending,
        }
        assert reader.outline(0) == b.OUTLINE
        assert reader.damage == []
        assert scope.batches[0].health == Health.NAN | Health.INFINITY


@pytest.mark.parametrize("options", [{}, {"unbuffered": True}, {"compress": False}])
def test_dispatches_are_numbered_by_scope_even_when_scopes_overlap(tmp_path, options):
    with BundleReader(b.sample(tmp_path / "a", contexts=2, **options)) as reader:
        assert list(reader.passes) == [r.TRACED, r.UNTRACED]
        assert {scope.key.run for scope in reader.judged} == {r.UNTRACED}
        seeds = [1, 2, 101, 102, 11, 12, 111, 112]
        assert reader.dispatch_count == len(seeds)
        for ordinal, seed in enumerate(seeds):
            execution = reader.execution(ordinal)
            assert (execution.id, execution.name) == (ordinal, "add")
            found = reader.tensor(execution.record.results[0])
            assert np.array_equal(found.array, b.floats(seed).array)


@pytest.mark.parametrize(
    "array",
    [
        np.zeros(frames.CHUNK + 3, np.uint8),
        np.zeros(0, np.float32),
        np.tile(b.floats(0, 2048).array, 256),
        b.floats(0, frames.CHUNK // 2 + 1).array,
        b.floats(0, 5001).array.astype(np.float16),
        np.maximum(b.floats(0, 5001).array.astype(np.float64), 0),
    ],
    ids=["padded", "empty", "repeating", "chunks", "f16", "sparse"],
)
def test_tensors_read_back_bit_for_bit(tmp_path, array):
    writer = BundleWriter(tmp_path / "a")
    writer.metadata(b.HEADER)
    ref = writer.tensor(Tensor.from_array(array))
    writer.close(b.COMPLETE)
    with BundleReader(tmp_path / "a") as reader:
        for _ in range(10):  # The first lookups search the index; later ones use a table.
            assert reader.tensor(ref).array.tobytes() == array.tobytes()


def test_a_growing_bundle_can_be_read_through_a_snapshot(tmp_path):
    writer = BundleWriter(tmp_path / "a")
    writer.metadata(b.HEADER)
    writer.begin(b.CALL, r.Begin(arguments=(writer.tensor(b.floats(0)),)))
    writer.dispatch(b.CALL, r.Dispatch(np.int64(3)))
    with BundleReader(tmp_path / "a", writer.snapshot()) as reader:
        assert (reader.damage, reader.live[0].finished) == ([], False)
        assert reader.execution(0).record.site == 3
    writer.close(b.COMPLETE)


def test_a_closed_reader_says_so(tmp_path):
    with BundleReader(b.tiny(tmp_path / "a")) as reader:
        pass
    with pytest.raises(UsageError, match="closed"):
        reader.execution(0)
