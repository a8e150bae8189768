"""Small bundles to test with, and ways to take them apart and forge them."""

import os

import msgpack
import numpy as np

from iree_replay.bundle import frames, packing
from iree_replay.bundle import records as r
from iree_replay.bundle.frames import Kind, ScopeKey
from iree_replay.bundle.index import TRAILER_KEY, Index, open_frames
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.writer import BundleWriter
from iree_replay.options import Capture, Description, Span
from iree_replay.values.elements import F32
from iree_replay.values.signature import Signature, Slot, TensorType
from iree_replay.values.tensor import Opaque, Scalar, Tensor

HEADER = r.Header("2026-01-01T00:00:00Z", r.Environment())
COMPLETE = r.Ending("complete")
CONTEXT = r.Context(0, r.DeviceInfo("local-task"))
CALL = ScopeKey(0, r.TRACED, "execute", 0, 0)
_TYPE = TensorType(F32, (None,))
OUTLINE = r.Outline(
    (r.Kernel("add", "func.func @add", ("arith.addf",), F32, F32, 4, True),),
    (r.Site(0, "a.mlir:1:1", (r.Operand(_TYPE, 0, True),), (r.Operand(_TYPE, 1),), 1),),
    (r.Function(Signature("main", (Slot("ref", _TYPE), Slot("i32")), (), True), (0,)),),
    (("model", "w"),),
)


def floats(seed, size=4):
    return Tensor.from_array(np.random.default_rng(seed).standard_normal(size, np.float32))


WEIGHT = floats(1000, 8)


def sample(path, *, calls=2, contexts=1, passes=(r.TRACED, r.UNTRACED), weights=None, **options):
    """Each call runs two dispatches, and the contexts' calls overlap in time."""
    writer = BundleWriter(path, **options)
    try:
        _fill(writer, calls, contexts, passes, weights)
    finally:
        writer.close(COMPLETE)
    return path


def _fill(writer, calls, contexts, passes, weights):
    writer.metadata(HEADER)
    binaries = (r.Binary("untraced", writer.blob(b"binary")),)
    source, outline = writer.blob(b"module {}"), writer.blob(packing.pack(OUTLINE))
    writer.metadata(r.Program(0, "module", "llvm-cpu", binaries, source=source, outline=outline))
    if weights:
        weights.write_bytes(bytes(16) + WEIGHT.data.tobytes())
    entry = r.Parameter("w", WEIGHT.data.size, writer.blob(WEIGHT.data), offset=16)
    writer.metadata(r.Parameters(0, "model", (entry,), weights and str(weights)))
    for context in range(contexts):
        writer.metadata(r.Context(context, CONTEXT.device))
    ordinals = iter(range(1 << 20))
    for run in passes:
        for context in range(contexts):
            key = ScopeKey(next(ordinals), run, "init", context, 0)
            writer.begin(key, r.Begin((0,), (0,)))
            writer.end(key, r.End(0.5))
        for call in range(calls):
            keys = [ScopeKey(next(ordinals), run, "execute", c, call) for c in range(contexts)]
            for key in keys:
                arguments = (writer.tensor(floats(seed_of(key))),)
                writer.begin(key, r.Begin(module="module", function="main", arguments=arguments))
            for key in reversed(keys):
                _finish_call(writer, key)
    for call in range(calls):
        writer.metadata(r.Expectation(0, call, (writer.tensor(floats(10 * call + 2)),)))


def seed_of(key):
    """A call's argument is `floats` of this; its dispatches give the next two."""
    return 100 * key.context + 10 * key.number


def _finish_call(writer, key):
    for step in (1, 2) if key.run.variant == "traced" else ():
        result = writer.tensor(floats(seed_of(key) + step))
        writer.dispatch(key, r.Dispatch(0, 0, operands=(writer.tensor(WEIGHT),), results=(result,)))
    writer.end(key, r.End(0.25, (writer.tensor(floats(seed_of(key) + 2)),)))


def tiny(path):
    """About the least that has a frame of each kind, for tests that try every byte."""
    writer = BundleWriter(path, unbuffered=True)
    writer.metadata(HEADER)
    writer.metadata(CONTEXT)
    writer.begin(CALL, r.Begin(arguments=(writer.tensor(floats(0, 1)),)))
    result = writer.tensor(Tensor.from_array(np.zeros(64, np.int8)))
    writer.dispatch(CALL, r.Dispatch(0, results=(result,)))
    writer.end(CALL, r.End(0.25, (Scalar("i32", 7),)))
    writer.close(COMPLETE)
    return path


def everything(path):
    """Every record with its optional fields set. Returns the records, by name."""
    writer = BundleWriter(path)
    plain, brief = writer.tensor(floats(0)), writer.tensor(floats(1), keep=False)
    odd = writer.tensor(Tensor.from_array(np.float32([0, np.inf, np.nan])), sketch=True)
    bare = writer.tensor(Tensor.from_bytes(np.arange(3, dtype=np.uint8), "vm.buffer"))
    values = (plain, Scalar("i64", -5), Scalar("f32", 0.5), None, Opaque("fence"), ((bare,), ()))
    text = writer.blob(b"module {}")
    written = {
        "header": r.Header(
            "now",
            r.Environment("1", "3.12", "3.11", "Linux", "x86_64", "cpu"),
            Capture("stats", ("add",), (Span(1, 2),), (Span(3),), True),
            Description("títle", "notes", ("a",)),
            ("--task_topology_group_count=1",),
            True,
            "vulkan",
        ),
        "program": r.Program(
            *(0, "module", "llvm-cpu", (r.Binary("traced", text),), "a.mlir", text, text),
            outline=writer.blob(packing.pack(OUTLINE)),
            flags=("--x",),
            compiler="3.12",
            custom_compiler=True,
            machine="x86_64",
            cpu_features=("avx",),
        ),
        "parameters": r.Parameters(
            0, "m", (r.Parameter("w", 9, text, offset=4), r.Parameter("z", 8, splat=b"\0")), "w"
        ),
        "context": r.Context(0, r.DeviceInfo("vulkan", "gpu", "1.0", True), "why"),
        "expectation": r.Expectation(0, 0, values, (r.Threshold(F32, 0.1),), 0.5),
        "note": r.Note("text", True),
        "begin": r.Begin((0,), (0,), "module", "main", values, (0, 1, 2, 3, 4, 5), "decode"),
        "dispatch": r.Dispatch(3, 0, 0, "name", (plain,), (brief, odd), (7,), (0,)),
        "end": r.End(0.25, values, (r.Change(0, odd),), "error"),
        "ending": r.Ending("failed", "message"),
    }
    for name in ("header", "program", "parameters", "context", "expectation", "note"):
        writer.metadata(written[name])
    for name in ("begin", "dispatch", "end"):
        getattr(writer, name)(CALL, written[name])
    writer.close(written["ending"])
    return written


def contents(path):
    """All that a reader gives, as a flat dictionary of facts."""
    with BundleReader(path) as reader:
        facts = {"header": reader.header}
        for name in ("programs", "parameters", "contexts", "expectations"):
            facts |= {(name, key): value for key, value in getattr(reader, name).items()}
        values = [expectation.values for expectation in reader.expectations.values()]
        for scope in (scope for scopes in reader.passes.values() for scope in scopes):
            facts["begin", scope.key] = scope.begin
            values.append(scope.begin.arguments)
            if scope.end:
                facts["end", scope.key] = scope.end
                values.append(scope.end.results)
            for execution in reader.executions(scope):
                facts["dispatch", scope.key, execution.id] = execution.record
                values += [execution.record.operands or (), execution.record.results or ()]
        for ref in r.tensors_in(tuple(values)):
            if ref.kept:
                facts["bytes", ref.digest] = reader.tensor(ref).data.tobytes()
        return facts


def heads(path, kind=None):
    file = open_frames(path)
    try:
        return [h for h in file.scan() if isinstance(h, frames.Head) and kind in (None, h.kind)]
    finally:
        os.close(file.descriptor)


def blob_head(path, data):
    digest = frames.digest_of(getattr(data, "data", data))
    return next(head for head in heads(path, Kind.BLOB) if head.key.startswith(digest))


def scope_head(path, kind, run, context, call):
    wanted = (run, "execute", context, call)
    return next(head for head in heads(path, kind) if ScopeKey.unpack(head.key)[1:] == wanted)


def flip(path, *offsets):
    data = bytearray(path.read_bytes())
    assert offsets
    for offset in offsets:
        data[offset] ^= 1 << offset % 8
    path.write_bytes(data)


def take_apart(path):
    """The frames before the index, each as `[kind, key, decoded bytes]`."""
    with BundleReader(path) as reader:
        return [
            [head.kind, head.key, reader.file.payload(head).tobytes()]
            for head in reader.file.scan()
            if head.kind not in (Kind.INDEX, Kind.TRAILER)
        ]


def metadata(**fields):
    return [Kind.METADATA, bytes(32), msgpack.packb(fields)]


def forge(path, parts, edit_rows=bytes):
    """Signs frames and an index. A part is `[kind, key, payload]`, then maybe codec and length."""
    data, index = bytearray(frames.preamble()), Index()

    def append(kind, key, payload, codec=0, length=None):
        length = len(payload) if length is None else length
        data.extend(b"".join(frames.frame(len(data), kind, key, codec, [payload], length)))

    for part in parts:
        if part[0] != Kind.BLOB or not any(part[1][24:]):
            index.add(len(data), *part[:2])
        append(*part)
    start, rows = len(data), edit_rows(index.rows)
    append(Kind.INDEX, bytes(32), rows)
    append(Kind.TRAILER, TRAILER_KEY.pack(start, len(rows) // frames.ROW.itemsize), b"")
    path.write_bytes(data)
    return path


def edited(source, path, edit):
    """A sound copy in which `edit` has changed maps in place, at any depth, in outlines too."""

    def walk(tree):
        if isinstance(tree, dict):
            edit(tree)
        for each in tree.values() if isinstance(tree, dict) else tree:
            if isinstance(each, dict | list):
                walk(each)
        return tree

    with BundleReader(source) as reader:
        outlines = {program.outline: None for program in reader.programs.values()}
    parts = take_apart(source)
    for part in parts:
        if part[0] != Kind.BLOB or part[1][:16] in outlines:
            tree = walk(msgpack.unpackb(part[2]))
            if part[0] == Kind.METADATA and tree.get("outline"):
                tree["outline"] = outlines[tree["outline"]]
            part[2] = msgpack.packb(tree)
            if part[0] == Kind.BLOB:
                digest = outlines[part[1][:16]] = frames.digest_of(part[2])
                part[1] = frames.BLOB_KEY.pack(digest, len(part[2]), 0)
    assert parts != take_apart(source), "the edit changed nothing"
    return forge(path, parts)
