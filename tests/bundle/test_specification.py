"""A second reader, written from `formats/bundle.md`, with none of the package's reading code."""

import dataclasses
import re
import struct
import typing
from pathlib import Path

import msgpack
import numpy as np
import pytest
import xxhash
import zstandard

from iree_replay.bundle import records as r
from iree_replay.bundle import traces
from iree_replay.bundle.statistics import summarize
from iree_replay.bundle.writer import BundleWriter
from iree_replay.options import Level
from iree_replay.values.elements import ElementType
from iree_replay.values.signature import SlotType
from iree_replay.values.tensor import Container, Tensor
from tests.bundle import builders as b

TEXT = (Path(__file__).parents[2] / "formats" / "bundle.md").read_text(encoding="utf-8")
LANES = {2: (1, 1), 4: (2, 1, 1), 8: (4, 2, 1, 1)}


def tables():
    """Each record's fields, as the text gives them: `{record: {field: (type, default)}}`."""
    row = re.compile(r"^\| `(\w+)` \| `(\S+)` \| (.+?) \|", re.MULTILINE)
    sections = (part.split("\n", 1) for part in re.split(r"^#+ ", TEXT, flags=re.MULTILINE)[1:])
    return {
        title: {name: rest for name, *rest in row.findall(body)}
        for title, body in sections
        if "| Field | Type | Default |" in body
    }


TABLES = tables()


def inflate(payload, length):
    assert zstandard.frame_content_size(payload) == length
    return zstandard.ZstdDecompressor().decompressobj().decompress(payload)


def decode(codec, payload, length):
    if codec < 2:
        return inflate(payload, length) if codec else payload
    words, columns = length // codec, []
    for width in LANES[codec]:
        (size,) = struct.unpack_from("<I", payload)
        lane, payload = payload[4 : 4 + size], payload[4 + size :]
        lane = lane if size == words * width else inflate(lane, words * width)
        columns.append(np.frombuffer(lane, np.uint8).reshape(words, width))
    return np.hstack(columns).tobytes()


def complete(kind, value):
    """A decoded value with every default filled in, checked against its type in the text."""
    if kind.endswith("?"):
        return None if value is None else complete(kind[:-1], value)
    if kind.startswith("["):
        return [complete(kind[1:-1], item) for item in value]
    if kind == "value":
        if isinstance(value, list):
            return complete("[value]", value)
        return complete("TensorRef", value) if value and "digest" in value else value
    if kind not in TABLES:
        names = {"digest": "bytes", "element": "int"}
        assert type(value).__name__ == names.get(kind, kind) or (kind, type(value)) == (
            "float",
            int,
        )
        return value
    return {
        name: complete(type_, value[name] if name in value else default_of(type_, default))
        for name, (type_, default) in TABLES[kind].items()
    }


def default_of(kind, text):
    assert text != "*required*"
    words = {"nil": None, "true": True, "false": False, "`{}`": {}}
    words["empty"] = {"str": "", "bytes": b""}.get(kind, [])
    if text in words:
        return words[text]
    return {"int": int, "float": float, "str": str}[kind](text.strip("`"))


class Bundle:
    def __init__(self, path):
        data = path.read_bytes()
        assert data[:16] == bytes.fromhex(re.search(r"\| 0 \| 16 \| `(.+?)`", TEXT)[1])
        assert struct.unpack_from("<II", data, 16) == (1, xxhash.xxh32_intdigest(data[:20]))
        self.blobs, self.metadata, self.scopes, self.codecs = {}, {}, {}, set()
        offset, rows, index, index_offsets = 24, b"", b"", []
        while offset < len(data):
            sync, kind, codec, stored, length, key, body_sum, head_sum = struct.unpack_from(
                "<4sBB2xII32sQQ", data, offset
            )
            payload = data[offset + 64 : offset + 64 + stored]
            assert sync == bytes.fromhex("F7495246")
            assert head_sum == xxhash.xxh3_64_intdigest(data[offset : offset + 56], seed=offset)
            assert body_sum == xxhash.xxh3_64_intdigest(payload)
            body = decode(codec, payload, length)
            assert stored <= len(body) == length <= 256 * stored
            self.codecs.add(codec)
            if kind == 6:
                index += body
                index_offsets.append(offset)
            elif kind == 7:
                assert struct.unpack("<QQ16x", key) == (index_offsets[0], len(rows) // 41)
            else:
                self.add(kind, key, body)
                if kind != 2 or key[24:] == bytes(8):
                    rows += struct.pack("<QB", offset, kind) + key
            offset += 64 + stored
        assert (kind, index) == (7, rows)
        assert all(xxhash.xxh3_128_digest(blob) == key for key, blob in self.blobs.items())

    def add(self, kind, key, body):
        if kind == 2:
            digest, total, start = struct.unpack("<16sQQ", key)
            assert (start, len(body)) == (
                len(self.blobs.get(digest, b"")),
                min(1 << 20, total - start),
            )
            self.blobs[digest] = self.blobs.get(digest, b"") + body
            return
        record = msgpack.unpackb(body)
        if kind == 1:
            self.metadata[record["record"]] = complete(record["record"].title(), record)
            return
        *name, count, _ = struct.unpack("<IBBHIIII8x", key)
        scope = self.scopes.setdefault(tuple(name), {"dispatches": []})
        if kind == 4:
            assert len(record) == count
            scope["dispatches"] += complete("[Dispatch]", record)
        else:
            part = {3: "begin", 5: "end"}[kind]
            scope[part] = complete(part.title(), record)


def plain(value):
    if isinstance(value, ElementType):
        return value.code
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return [plain(item) for item in value] if isinstance(value, tuple) else value


def test_the_text_is_enough_to_read_every_record(tmp_path):
    written = b.everything(tmp_path / "a")
    bundle = Bundle(tmp_path / "a")
    scope = bundle.scopes[0, 1, 1, 0, 0, 0]
    (scope["dispatch"],) = scope.pop("dispatches")
    assert bundle.metadata | scope == {name: plain(record) for name, record in written.items()}
    outline = msgpack.unpackb(bundle.blobs[bundle.metadata["program"]["outline"]])
    assert complete("Outline", outline) == plain(b.OUTLINE)


def test_the_text_is_enough_to_number_dispatches(tmp_path):
    bundle = Bundle(b.sample(tmp_path / "a", contexts=2))
    found = [d for _, scope in sorted(bundle.scopes.items()) for d in scope["dispatches"]]
    assert [bundle.blobs[d["results"][0]["digest"]] for d in found] == [
        bytes(b.floats(seed).data) for seed in (1, 2, 101, 102, 11, 12, 111, 112)
    ]


def test_the_text_is_enough_to_decode_every_codec(tmp_path):
    arrays = [b.floats(0, 300_000).array.astype(width) for width in ("f2", "f4", "f8")]
    arrays.append(np.zeros(1 << 20, np.int8))
    writer = BundleWriter(tmp_path / "a")
    refs = [writer.tensor(Tensor.from_array(array)) for array in arrays]
    writer.close(b.COMPLETE)
    bundle = Bundle(tmp_path / "a")
    assert bundle.codecs == {0, 1, 2, 4, 8}
    assert [bundle.blobs[ref.digest] for ref in refs] == [array.tobytes() for array in arrays]


def test_the_text_is_enough_to_compute_a_sketch():
    def weight(row):
        z = (row + 1) * 0x9E3779B97F4A7C15 % 2**64
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB % 2**64
        return (0.5 + (z >> 44) / 2**20) * (-1 if z >> 43 & 1 else 1)

    array = b.floats(0, 130_001).array.astype(np.float64)
    array[5] = np.nan
    expected = [0.0] * 31
    for i, x in enumerate(np.nan_to_num(array).tolist()):
        expected[i % 31] += x * weight(i // 31)
    found = summarize(Tensor.from_array(array), detailed=True).sketch
    assert struct.unpack("<31d", found) == pytest.approx(expected)


def test_the_text_gives_every_field_of_every_record_with_its_default():
    """A default is never stored, so changing one would change what old bundles say."""

    def coded(field):
        if field.default_factory is not dataclasses.MISSING:
            return plain(field.default_factory())
        return "*required*" if field.default is dataclasses.MISSING else plain(field.default)

    def told(kind, text):
        return text if text == "*required*" else complete(kind, default_of(kind, text))

    found, pending = {}, [kind for kind in vars(r).values() if dataclasses.is_dataclass(kind)]
    while pending:
        kind = pending.pop()
        pending += typing.get_args(kind)
        if dataclasses.is_dataclass(kind) and kind not in (ElementType, r.Scalar, r.Opaque):
            hints = typing.get_type_hints(kind, localns={"Stored": object})
            found[kind.__name__] = {field.name: coded(field) for field in dataclasses.fields(kind)}
            pending += hints.values()
    assert found == {
        record: {name: told(*rest) for name, rest in fields.items()}
        for record, fields in TABLES.items()
    }


def test_the_text_gives_every_trace_key_and_every_fixed_choice():
    section = TEXT.partition("## Trace keys")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `([a-z]+)` \|", section, re.M)) == set(
        typing.get_args(traces.TraceKind)
    )
    assert f"`{traces.PREFIX}TOKEN/KIND/NUMBERS`" in section
    for choices in (r.Variant, r.Stage, r.Status, Level, Container, SlotType):
        assert all(f"`{word}`" in TEXT for word in typing.get_args(choices))
