"""Fuzzes the value parser: `python tools/fuzz_literals.py --seconds 600 --seed 1`.

A case is a list of mutated literals, a signature and a mutated `.npy` file. Anything but values
or a short `UsageError` is a finding, and so is a slow case. `--case N` runs one again.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import random
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np

from iree_replay.errors import UsageError
from iree_replay.values import numerals
from iree_replay.values.elements import ElementType
from iree_replay.values.literals import parse_expected, parse_inputs
from iree_replay.values.outputs import write_outputs
from iree_replay.values.signature import Signature, Slot, TensorType

SLOW_SECONDS = 0.5
MAX_MESSAGE_LENGTH = 700
# The real limit lets a splat fill gigabytes, which is slow and correct.
LITERAL_BYTES = 1 << 20

TYPES = [
    *("i1", "i2", "i4", "ui4", "i8", "si16", "i24", "i32", "ui32", "i64", "ui64", "*4", "*8"),
    *("f16", "bf16", "f32", "f64", "cf64", "f8E5M2", "f8E4M3FN", "f8E8M0FNU", "f4E2M1FN"),
]
NUMBERS = [
    *("0", "1", "-1", "7", "10", "010", "08", "ff", "0x10", "255", "1.5", "-0.0", "+3", "true"),
    *("nan", "-inf", "1e999", "0x1p-1", "0x1p99999", "1+2j", "7.038531e-26", "9" * 20, "9" * 400),
]
PIECES = [
    *TYPES,
    *NUMBERS,
    *'x=[], \t\n@+*&?-."_\0\u00b2\u0663\u0131\udc80',
    *("(null)", "(ignored)", "99999999999x", "0x", "complex<f32>", "a.npy", "a.bin"),
]
HEADER_PIECES = [
    *(b"(", b")", b"[", b"{", b"'", b",", b"-", b"L", b"O", b"V", b"f1", b"True", b"None"),
    *(b"0", b"9" * 30, b"\xff", b"\0", b"\\", b"M8", b"U", b"(2,)", b">"),
]
DTYPES = ["?", "i1", "u1", ">i4", "u8", "f2", "<f4", ">f8", "c8", "V3", "U2", "i4,f4", "g"]
DTYPES_BEYOND_NUMPY = [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4]


def random_shape(rng: random.Random) -> tuple[int, ...]:
    return tuple(rng.choice([0, 1, 1, 2, 2, 3]) for _ in range(rng.randrange(4)))


def random_literal(rng: random.Random) -> str:
    shape = random_shape(rng)
    head = "x".join([*map(str, shape), rng.choice(TYPES)])
    pool = rng.sample(NUMBERS, 2)
    numbers = " ".join(rng.choices(pool, k=rng.choice([1, int(np.prod(shape))])))
    file = rng.choice("@+*") + rng.choice(["a.npy", "a.bin"])
    text = rng.choice([head, f"{head}={numbers}", f"{head}={file}", file, pool[0], f"&{head}=1"])
    for _ in range(rng.choice([0, 0, 1, 1, 2, 5])):
        start = rng.randint(0, len(text))
        piece = rng.choice(["", *PIECES]) * rng.choices([1, 70, 5000], [200, 4, 1])[0]
        text = text[:start] + piece + text[start + rng.randrange(3) :]
    return text


def random_npy(rng: random.Random) -> bytes:
    stream = io.BytesIO()
    for _ in range(rng.randint(1, 2)):
        dtype = rng.choice([*DTYPES, *DTYPES_BEYOND_NUMPY])
        array = np.zeros(random_shape(rng), dtype, order=rng.choice("CF"))
        np.lib.format.write_array(stream, array, version=(rng.randint(1, 2), 0))
    data = stream.getvalue()
    for _ in range(rng.choice([0, 0, 1, 3])):
        start, piece = rng.randrange(80), rng.choice(HEADER_PIECES)
        data = data[:start] + piece + data[start + len(piece) :]
    return data[: rng.randrange(len(data))] if rng.random() < 0.1 else data


def random_slot(rng: random.Random) -> Slot:
    typed = Slot("ref", TensorType(ElementType.parse(rng.choice(TYPES)), random_shape(rng)))
    return rng.choice([Slot("ref"), Slot("ref"), typed, Slot("i32"), Slot("i64"), Slot("f32")])


def run_case(seed: int, case: int) -> str | None:
    """Runs one case in the working directory, and describes what is wrong, if anything."""
    rng = random.Random(f"{seed}:{case}")
    texts = [random_literal(rng) for _ in range(rng.choice([1, 1, 1, 2]))]
    slots = tuple(random_slot(rng) for _ in texts)
    if any("a." in text for text in texts):
        Path("a.npy").write_bytes(random_npy(rng))
        Path("a.bin").write_bytes(rng.randbytes(rng.randrange(64)))
    parse = rng.choice([parse_inputs, parse_expected])
    problem = None
    started = time.process_time()
    try:
        values = parse(texts, Signature("main", slots, slots))
        write_outputs([], values, max_elements=rng.randrange(8))
        write_outputs(["@out.npy"] * len(values), values)
    except UsageError as error:
        if len(str(error)) > MAX_MESSAGE_LENGTH:
            problem = f"a message of {len(str(error))} characters"
    except Exception:
        problem = traceback.format_exc(limit=-3)
    if (seconds := time.process_time() - started) > SLOW_SECONDS:
        problem = f"took {seconds:.1f} s"
    return problem and f"case {case}: {[text[:100] for text in texts]!a}\n{problem}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int, help="run only this case")
    options = parser.parse_args()

    warnings.simplefilter("error", RuntimeWarning)
    deadline = time.monotonic() + options.seconds
    count = findings = 0
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        mock.patch.object(numerals, "MAX_LITERAL_BYTES", LITERAL_BYTES),
    ):
        for case in itertools.count() if options.case is None else [options.case]:
            count += 1
            if finding := run_case(options.seed, case):
                findings += 1
                print(finding, flush=True)
            if time.monotonic() > deadline:
                break
    print(f"{count} cases, {findings} findings")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
