"""Fuzzes the bundle reader: `python tools/fuzz_bundle.py --seconds 600 --seed 1`.

A case mutates a bundle's frames, keys, records or index and signs it again, so that the checksums
pass; some cases then damage the bytes too. Each is read, summarized, compared with its original,
reported in every format, recovered and trimmed. A finding is an error that is not the package's
own, a slow case, a bundle that verifies and cannot be read, a match of one whose checksums fail, a
control character in the terminal, or an output of `recover` or `trim` that does not verify.
`--case N` runs one again. `--replay` instead replays mutants of the golden bundles, which is slow.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import copy
import io
import itertools
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import msgpack
import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))

from iree_replay.bundle import codec, frames, packing
from iree_replay.bundle import records as r
from iree_replay.bundle.blobs import MissingParameterError
from iree_replay.bundle.frames import Kind
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.recover import recover, seal
from iree_replay.bundle.trim import trim
from iree_replay.bundle.verify import verify
from iree_replay.bundle.writer import BundleWriter
from iree_replay.errors import Error, UsageError
from iree_replay.options import Judging, Running, Tolerance
from iree_replay.report import html, json, junit, listing, markdown, terminal
from iree_replay.values.tensor import Tensor
from iree_replay.workflows import jobs, replayer
from tests.bundle import builders
from tests.support import GOLDEN

SLOW_SECONDS = 10
MEMORY = 2 << 30
NUMBERS = [
    0,
    1,
    2,
    3,
    -1,
    8,
    64,
    255,
    1 << 20,
    1 << 31,
    1 << 32,
    1 << 55,
    (1 << 64) - 1,
    -(1 << 63),
]
ELEMENTS = [0x21000020, 0x21000010, 0x10000004, 0x13000008, 0x23000040, 0x10000018, 0x21000003, 1]
WORDS = ["", "\0", "../x", "/", "x" * 5000, "traced", "header", "program", "ending", "f32", "i64"]
WORDS += ["\x1b[2J\r\x9b", "a.mlir:999999999:1", "stats", "io", "crashed", "failed", "vm.buffer"]
ODDITIES = [None, True, False, [], {}, [[]], [{}], b"", bytes(16), frames.digest_of(b""), 0.5]
ODDITIES += [float("nan"), float("inf"), msgpack.ExtType(1, b"x"), msgpack.Timestamp(1), {1: 2}]


def seeds(folder: Path) -> list[Path]:
    paths = [
        *sorted(GOLDEN.glob("*.ireebundle")),
        builders.tiny(folder / "tiny"),
        builders.sample(folder / "one", weights=folder / "weights", unbuffered=True),
        builders.sample(folder / "two", contexts=2, passes=(r.UNTRACED, r.TRACED), unbuffered=True),
        *(folder / name for name in ("everything", "referenced", "floats")),
    ]
    builders.everything(folder / "everything")
    trim(folder / "one", folder / "referenced", reference_parameters=True)
    writer = BundleWriter(folder / "floats")
    writer.metadata(builders.HEADER)
    arrays = [builders.floats(0, 2100).array.astype(width) for width in ("f2", "f4", "f8")]
    arrays.append(np.zeros(frames.CHUNK + 5, np.int8))
    writer.metadata(r.Expectation(0, 0, tuple(writer.tensor(Tensor.from_array(a)) for a in arrays)))
    writer.close(builders.COMPLETE)
    return paths


def slots(tree: object) -> list[tuple]:
    """Each container in decoded msgpack, with each of its keys."""
    keys = tree if type(tree) is dict else range(len(tree)) if type(tree) is list else ()
    return [slot for key in keys for slot in [(tree, key), *slots(tree[key])]]


def mutate_bytes(rng: random.Random, data: bytes, *, resize: bool = True) -> bytes:
    edited = bytearray(data)
    at = rng.randrange(min(len(data), rng.choice([16, len(data)])) or 1)
    if resize and rng.random() < 0.3:
        edited[at : at + rng.choice([0, 1, 7, len(data)])] = rng.randbytes(rng.choice([0, 0, 1, 5]))
    elif data:
        edited[at] = rng.choice([0, 1, 2, 3, 255, edited[at] ^ 1 << rng.randrange(8)])
    return bytes(edited)


def mutate_record(rng: random.Random, body: bytes, donors: list[tuple], low: float = 0) -> bytes:
    """From a `low` of 0.4, the value keeps its type, so that the record is likely to decode."""
    try:
        root = [msgpack.unpackb(body)]
    except (ValueError, TypeError, msgpack.UnpackException):
        return mutate_bytes(rng, body)
    parent, key = rng.choice(slots(root))
    old, roll = parent[key], rng.uniform(low, 1)
    name, donated = rng.choice(donors)
    if roll < 0.1 and parent is not root:
        del parent[key]
    elif roll < 0.2 and type(parent) is dict:
        parent[name] = copy.deepcopy(donated)
    elif roll < 0.3:
        parent[key] = old * 2 if type(old) is list else [old]
    elif roll < 0.4:
        parent[key] = rng.choice(ODDITIES + NUMBERS + WORDS)
    elif roll < 0.7 and type(old) in (int, str):
        parent[key] = rng.choice(
            WORDS if type(old) is str else ELEMENTS if key == "element" else NUMBERS
        )
    else:
        parent[key] = rng.choice([v for _, v in donors if type(v) is type(old)] or ODDITIES)
    return msgpack.packb(root[0])


def mutate(rng: random.Random, parts: list[list], donors: list[tuple], gentle: bool) -> None:
    at, roll = rng.randrange(len(parts)), rng.choice([0, 1]) if gentle else rng.random()
    part, low = parts[at], 0.4 * gentle
    if roll < 0.5:
        part = rng.choice([p for p in parts if p[0] != Kind.BLOB] or parts)
        part[2] = mutate_record(rng, part[2], donors, low)
    elif roll < 0.6:
        part[1] = mutate_bytes(rng, part[1], resize=False)
    elif roll < 0.63:
        part[0] = rng.randrange(10)
    elif roll < 0.68 and len(parts) > 1:
        del parts[at]
    elif roll < 0.78:
        parts.insert(rng.randrange(len(parts)), list(part) if roll < 0.73 else parts.pop(at))
    elif roll < 0.88:
        chosen, pieces = codec.encode(np.frombuffer(part[2], np.uint8), rng.choice([1, 2, 4, 8]))
        length = rng.choice([len(part[2])] * 9 + [0, 8, frames.CHUNK, 1 << 24])
        chosen = rng.choice([chosen] * 20 + list(range(10)))
        part[2:] = mutate_bytes(rng, b"".join(pieces)), chosen, length
    else:
        # A blob changes along with its digest everywhere, which reaches the outline's decoder.
        blobs = [p for p in parts if p[0] == Kind.BLOB]
        outlines = [p for p in blobs if b"kernels" in p[2][:16] and (gentle or rng.random() < 0.5)]
        part = rng.choice(outlines or blobs or parts)
        old = part[1][:16]
        part[2] = mutate_record(rng, part[2], donors, low)
        part[1] = frames.BLOB_KEY.pack(frames.digest_of(part[2]), len(part[2]), 0)
        for other in parts:
            other[2] = other[2].replace(old, part[1][:16]) if any(old) else other[2]


def read_all(path: Path) -> None:
    builders.contents(path)
    with BundleReader(path) as reader:
        for program in reader.programs.values():
            reader.outline(program.id)
            reader.text(program.source or frames.digest_of(b""))
        for scope in reader.judged:
            for ref in r.tensors_in(scope.begin.arguments):
                if ref.kept:
                    assert reader.tensor(ref).array is not None
        for ordinal in range(min(reader.dispatch_count, 20)):
            assert reader.execution(ordinal).id == ordinal


def on_screen(write, result: object) -> None:
    write(result, screen := io.StringIO())
    assert screen.getvalue().replace("\n", "").isprintable(), "a control character was printed"
    json.write(result, io.StringIO())


def report_all(rng: random.Random, path: Path, original: Path, spoiled: bool) -> None:
    """What `show` and `diff` do."""
    for whole in (False, True):
        with contextlib.suppress(Error):
            on_screen(listing.write, jobs.show(path, whole=whole))
    with contextlib.suppress(Error):
        on_screen(listing.write_detail, jobs.show_dispatch(path, rng.randrange(4)))
    pair = rng.choice([(path, original), (original, path), (path, path)])
    judging = Judging(Tolerance(rng.choice(["default", "default", "iree"])), rng.random() < 0.1)
    with contextlib.suppress(Error):
        report = replayer.diff(*pair, judging)
        assert not (spoiled and report.verdict == "match"), "a spoiled bundle matched"
        on_screen(terminal.write, report)
        rng.choice([html, junit, markdown]).write(report, io.StringIO())


def run_case(rng: random.Random, folder: Path, corpus: list, donors: list[tuple]) -> str:
    path, out = folder / "case", folder / "out"
    original, parts = rng.choice(corpus)
    parts = [list(part) for part in parts]
    gentle = rng.random() < 0.5
    for _ in range(rng.choice([1, 1, 1, 2, 3, 6])):
        mutate(rng, parts, donors, gentle)

    def edit_rows(rows: bytearray) -> bytes:
        at = rng.randrange(len(rows) + 1)
        return bytes(rows[:at]) + mutate_bytes(rng, bytes(rows[at:]))

    builders.forge(path, parts, edit_rows if rng.random() < 0.1 else bytes)
    signed = path.read_bytes()
    if rng.random() < 0.2:
        data = signed[: rng.choice([None, -1])]
        at = rng.randrange(len(data))
        path.write_bytes(data[:at] + mutate_bytes(rng, data[at:]))
    try:
        sound = verify(path).ok
    except UsageError:
        return "no bundle"
    with contextlib.suppress(MissingParameterError if sound else Error):
        read_all(path)
    report_all(rng, path, original, path.read_bytes() != signed)
    try:
        lost = recover(path, out, force=True).lost
    except Error:
        assert not sound, "a sound bundle was not recovered"
        return "beyond recovery"
    assert not (sound and lost), f"a sound bundle lost {lost}"
    assert not (problems := verify(out).problems), f"recovered: {problems}"
    with contextlib.suppress(UsageError):
        trim(
            path if sound else out,
            out,
            calls=rng.choice([None, 0, 1, 3]),
            level=rng.choice([None, "stats", "io"]),
            reference_parameters=rng.random() < 0.3,
            force=True,
        )
        assert not (problems := verify(out).problems), f"trimmed: {problems}"
    with contextlib.suppress(Error):
        seal(path, r.Ending("crashed"))
    return "sound" if sound else "recovered"


def replay_case(rng: random.Random, folder: Path, corpus: list, donors: list[tuple]) -> str:
    parts = rng.choice([parts for path, parts in corpus if path.parent == GOLDEN])
    parts = [list(part) for part in parts]
    for _ in range(rng.choice([2, 4, 8])):
        mutate(rng, parts, donors, gentle=True)
    path = builders.forge(folder / "case", parts)
    try:
        return replayer.replay(path, Running("local-sync", timeout=30), Judging()).verdict
    except Error as error:
        assert "this is a bug" not in str(error), str(error).splitlines()[-3:]
        return "refused"


def too_slow(*_: object) -> None:
    raise RuntimeError(f"the case took more than {SLOW_SECONDS} s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--case", type=int)
    parser.add_argument("--replay", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("error")
    run, memory = (replay_case, 4 * MEMORY) if options.replay else (run_case, MEMORY)
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    signal.signal(signal.SIGPROF, too_slow)
    outcomes: collections.Counter[str] = collections.Counter()
    findings = set()
    with tempfile.TemporaryDirectory() as name, mock.patch("os.fsync"):
        corpus = [(path, builders.take_apart(path)) for path in seeds(Path(name))]
        bodies = [part[2] for _, parts in corpus for part in parts if part[0] != Kind.BLOB]
        trees = [msgpack.unpackb(body) for body in (*bodies, packing.pack(builders.OUTLINE))]
        donors = [(str(key), parent[key]) for parent, key in slots(trees)]
        deadline = time.monotonic() + options.seconds
        for case in itertools.count() if options.case is None else [options.case]:
            signal.setitimer(signal.ITIMER_PROF, SLOW_SECONDS)  # CPU time, whatever the load.
            try:
                rng = random.Random(f"{options.seed}/{case}")
                outcomes[run(rng, Path(name), corpus, donors)] += 1
            except Exception as error:
                outcomes["findings"] += 1
                last = traceback.extract_tb(error.__traceback__)[-1]
                if (place := (last.filename, last.lineno, str(error)[:60])) not in findings:
                    findings.add(place)
                    print(f"--seed {options.seed} --case {case}", flush=True)
                    traceback.print_exc(limit=-4)
            signal.setitimer(signal.ITIMER_PROF, 0)
            if time.monotonic() > deadline:
                break
    print(f"{outcomes.total()} cases in {time.process_time():.0f} s of CPU time: {dict(outcomes)}")
    return bool(findings)


if __name__ == "__main__":
    sys.exit(main())
