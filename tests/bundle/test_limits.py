"""Small files that ask for much memory are refused before it is allocated."""

import os
import struct
import subprocess
import sys

import msgpack
import pytest
import zstandard

from iree_replay.bundle import frames, packing
from iree_replay.bundle import records as r
from iree_replay.bundle.codec import Codec
from iree_replay.bundle.frames import Kind
from iree_replay.bundle.index import TRAILER_KEY
from iree_replay.errors import DamagedBundleError
from iree_replay.values.elements import BYTES
from tests.bundle import builders as b

CHILD = """
import resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
from pathlib import Path
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.records import tensors_in
from iree_replay.bundle.verify import verify
from iree_replay.errors import DamagedBundleError

for path in sorted(Path(sys.argv[1]).glob("*.bomb")):
    start = time.perf_counter()
    try:
        with BundleReader(path) as reader:
            for program in reader.programs:
                reader.outline(program)
            for scope in reader.live:
                reader.value(scope.begin.arguments)
            refused = bool(reader.damage)
    except DamagedBundleError:
        refused = True
    print(path.stem, refused and not verify(path).ok, f"{time.perf_counter() - start:.2f} s")
"""


def squeezed(kind, key, body):
    return [kind, key, zstandard.compress(body, 1), Codec.ZSTD, len(body)]


def zeros(size, declared):
    stream = zstandard.ZstdCompressor(1).compressobj(size if declared else -1)
    return b"".join(stream.compress(bytes(1 << 24)) for _ in range(size >> 24)) + stream.flush()


def array_of(item, count):
    return b"\xdd" + struct.pack(">I", count) + item * count


def bombs():
    """Each is a list of frames to follow the header and the context."""
    digest, huge = bytes(16), zeros(1 << 31, True)

    def call(size):
        ref = r.TensorRef(BYTES, (size,), digest, r.Statistics())
        return [Kind.BEGIN, b.CALL.pack(), packing.pack(r.Begin(arguments=(ref,)))]

    def blob(total, payload, codec, length=frames.CHUNK):
        return [
            [Kind.BLOB, frames.BLOB_KEY.pack(digest, total, 0), payload, codec, length],
            call(total),
        ]

    def record(body):
        return [squeezed(Kind.BEGIN, b.CALL.pack(), body)]

    yield "zstd", blob(frames.CHUNK, huge, Codec.ZSTD)
    yield "zstd_unsized", blob(frames.CHUNK, zeros(1 << 28, False), Codec.ZSTD)
    yield "lane", blob(frames.CHUNK, struct.pack("<I", len(huge)) + huge, Codec.LANES_4)
    yield "frame_length", blob(1 << 31, huge, Codec.ZSTD, 1 << 31)
    yield "blob_length", blob(1 << 39, zstandard.compress(bytes(frames.CHUNK)), Codec.ZSTD)
    yield "shape", [[Kind.BLOB, frames.BLOB_KEY.pack(digest, 4, 0), b"1234"], call(1 << 50)]
    yield "wide_record", record(array_of(b"\x80", 16_000_000))
    yield "record_of_rows", record(array_of(array_of(b"\x80", 4000), 4000))
    yield "record_of_small_rows", record(array_of(b"\x9f" + b"\x80" * 15, 1_000_000))
    yield "lying_arrays", record(b"\xdd\x00\x0f\x00\x00" * 1000 + bytes(1 << 20))
    yield "deep_record", record(b"\x91" * 100_000 + b"\xc0")
    note = msgpack.packb({"record": "note", "text": "x" * 15_000_000})
    yield "many_records", [squeezed(Kind.METADATA, bytes(32), note)] * 80
    outline = b"\x81\xa5sites" + array_of(b"\x80", 60_000_000)
    program = r.Program(0, "", "", outline=frames.digest_of(outline))
    chunks = [
        squeezed(
            Kind.BLOB,
            frames.BLOB_KEY.pack(program.outline, len(outline), at),
            outline[at : at + frames.CHUNK],
        )
        for at in range(0, len(outline), frames.CHUNK)
    ]
    yield "outline", [*chunks, [Kind.METADATA, bytes(32), packing.pack_metadata(program)]]


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_bombs_and_lying_lengths_are_refused_within_a_gibibyte(tmp_path):
    parts = b.take_apart(b.tiny(tmp_path / "a"))
    for name, added in bombs():
        b.forge(tmp_path / f"{name}.bomb", [*parts[:2], *added, parts[-1]])
    data = (tmp_path / "a").read_bytes()[: -frames.HEAD_SIZE]
    trailer = frames.frame(len(data), Kind.TRAILER, TRAILER_KEY.pack(24, 1 << 60), 0, [], 0)
    (tmp_path / "index.bomb").write_bytes(data + b"".join(trailer))
    child = subprocess.run(
        [sys.executable, "-c", CHILD, tmp_path],
        capture_output=True,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Each thread reserves address space.
    )
    print(child.stdout)  # The times, for `pytest -s`.
    assert child.stderr == ""
    verdicts = dict(line.split()[:2] for line in child.stdout.splitlines())
    assert verdicts == {path.stem: "True" for path in tmp_path.glob("*.bomb")}


def tensor(**fields):
    return {"element": b.F32.code, "shape": [1], "digest": bytes(16), "statistics": {}} | fields


def nested(depth):
    return [nested(depth - 1)] if depth else None


@pytest.mark.parametrize(
    ("within", "past"),
    [
        (tensor(shape=[1] * 64), tensor(shape=[1] * 65)),
        (tensor(shape=[0]), tensor(shape=[-1])),
        (tensor(shape=[1 << 55, 0]), tensor(shape=[1 << 56, 0])),
        (tensor(statistics={"sketch": bytes(248)}), tensor(statistics={"sketch": bytes(9)})),
        (nested(16), nested(17)),
        ({"type": "i32", "value": -(1 << 31)}, {"type": "i32", "value": 1 << 31}),
    ],
)
def test_a_value_is_read_up_to_its_limit_and_no_further(within, past):
    packing.unpack(r.Begin, msgpack.packb({"arguments": [within]}))
    with pytest.raises(DamagedBundleError):
        packing.unpack(r.Begin, msgpack.packb({"arguments": [past]}))
