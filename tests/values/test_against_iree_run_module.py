"""The same flags go to us and to the real tool, through a function that returns its arguments."""

import dataclasses
import math
import random
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from iree_replay.values.elements import ElementType
from iree_replay.values.flagfile import read_flagfile
from iree_replay.values.literals import parse_inputs
from iree_replay.values.outputs import write_outputs
from iree_replay.values.signature import Signature, Slot

TOOLS = Path(sysconfig.get_path("scripts"))
TENSORS = 200
SCALARS = ("i32", "i64", "f32") * 5
SLOTS = (*[Slot("ref")] * TENSORS, *map(Slot, SCALARS))
IDENTITY = Signature("identity", SLOTS, SLOTS)

FLOATS = ["f16", "bf16", "f32", "f64", "f8E5M2", "f8E4M3FN", "f8E5M2FNUZ", "f8E4M3FNUZ"]
INTEGERS = [f"{sign}{bits}" for sign in ("i", "si", "ui") for bits in (8, 16, 32, 64)]
PRINTABLE = [*FLOATS, *INTEGERS, "i1", "cf64", "cf128", "*8", "i24"]
PACKED = ["i2", "i4", "ui4"]
# The last is the rare decimal that a double rounds to the wrong f32.
SPECIAL = ["inf", "-INF", "nan", "-0", "0x1p-1", "010", ".5", "1e6", "1e-7", "7.038531e-26"]


@pytest.fixture(scope="module")
def run_module(tmp_path_factory):
    types = ["!hal.buffer_view"] * TENSORS + list(SCALARS)
    names = [f"%a{index}" for index in range(len(types))]
    arguments = ", ".join(f"{name}: {kind}" for name, kind in zip(names, types, strict=True))
    source = f"""func.func @identity({arguments}) -> ({", ".join(types)}) {{
      return {", ".join(names)} : {", ".join(types)}
    }}"""
    module = tmp_path_factory.mktemp("identity") / "identity.vmfb"
    target = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=vmvx"]
    command = [TOOLS / "iree-compile", "-", *target, "-o", module]
    subprocess.run(command, input=source, text=True, check=True)

    def run(*flags):
        command = [TOOLS / "iree-run-module", f"--module={module}", "--function=identity", *flags]
        done = subprocess.run([*command, "--device=local-sync"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[:500]
        return done.stdout.removeprefix("EXEC @identity\n")

    return run


def random_word(rng, name):
    element = ElementType.parse(name)
    if name in FLOATS:
        number = rng.gauss(0, 1) * 10 ** rng.randint(-3, 2)
        if abs(number) < element.smallest_normal * element.epsilon:
            number = 0.0  # The real tool flushes these, even where the nearest value is not zero.
        return rng.choice([repr(number), f"{number:.2e}", number.hex(), rng.choice(SPECIAL)])
    if name in INTEGERS:
        limits = np.iinfo(element.dtype)
        number = rng.choice([limits.min, limits.max, rng.randint(limits.min, limits.max)])
        return rng.choice([f"{number}", f"{number:#x}", f"{number:#o}".replace("o", "")])
    return rng.choice(["00", "01"]) if name == "i1" else rng.randbytes(element.byte_length(1)).hex()


def random_literal(rng, name):
    shape = [rng.choice([0, 1, 2, 2, 3, 3]) for _ in range(rng.randrange(4))]
    count = math.prod(shape)
    if name == "*8":
        shape.append(1)  # The real tool takes a leading * for a file.
    if name in PACKED:
        shape.append(4)
        count = ElementType.parse(name).byte_length(count * 4)
    head = "x".join([*map(str, shape), name])
    count = rng.choice([0, min(1, count), count, count, count])
    contents = rng.choice([" ", ",", ", ", "]["]).join(random_word(rng, name) for _ in range(count))
    return f"{head}=[{contents}]" if count else head + rng.choice(["=", "" if shape else "="])


def random_inputs(seed, names):
    rng = random.Random(seed)
    tensors = [random_literal(rng, rng.choice(names)) for _ in range(TENSORS)]
    return tensors + [random_word(rng, name) for name in SCALARS]


def bits(tensor):
    if tensor.element.name not in FLOATS:
        return tensor.data.tobytes().hex()
    # The two give a NaN of fewer than 32 bits different payloads.
    return ["nan" if np.isnan(value) else value.tobytes().hex() for value in tensor.array.flat]


@pytest.mark.parametrize("seed", range(4))
def test_literals_give_the_same_bytes(run_module, tmp_path, seed):
    texts = random_inputs(seed, PRINTABLE + PACKED)
    texts[0] = f"{len(SPECIAL)}xf32={' '.join(SPECIAL)}"
    files = [tmp_path / f"{index}.bin" for index in range(TENSORS)]
    outputs = [f"--output=@{file}" for file in files] + ["--output="] * len(SCALARS)
    run_module(*(f"--input={text}" for text in texts), *outputs)
    for text, file, ours in zip(texts, files, parse_inputs(texts, IDENTITY), strict=False):
        theirs = dataclasses.replace(ours, data=np.fromfile(file, np.uint8))
        assert bits(ours) == bits(theirs), text


@pytest.mark.parametrize("limit", [0, 1, 5, 1024])
def test_flagfile_prints_the_same_text(run_module, tmp_path, limit):
    flagfile = tmp_path / "inputs.flags"
    inputs = random_inputs(limit, PRINTABLE)
    lines = [f'  --input="{text}"' if " " in text else f"--input={text}" for text in inputs]
    flagfile.write_text("\n".join(["# comment", "// comment", "", *lines]))
    theirs = run_module(f"--flagfile={flagfile}", f"--output_max_element_count={limit}")
    texts = [flag.removeprefix("--input=") for flag in read_flagfile(flagfile)]
    ours = write_outputs([], parse_inputs(texts, IDENTITY), max_elements=limit)
    assert ours.splitlines() == theirs.splitlines()


def test_each_reads_the_others_npy(run_module, tmp_path):
    texts = random_inputs(0, ["f16", "f32", "f64", "i1", "i8", "i32", "ui16", "i64", "cf64"])
    values = parse_inputs(texts, IDENTITY)
    ours, theirs = tmp_path / "ours.npy", tmp_path / "theirs.npy"
    write_outputs([f"+{ours}"] * TENSORS, values[:TENSORS])
    inputs = [f"--input={text}" for text in [f"*{ours}", *texts[TENSORS:]]]
    run_module(*inputs, *[f"--output=+{theirs}"] * TENSORS, *["--output="] * len(SCALARS))
    again = parse_inputs([f"*{theirs}", *texts[TENSORS:]], IDENTITY)
    for before, after in zip(values[:TENSORS], again, strict=False):
        assert (before.type, before.data.tobytes()) == (after.type, after.data.tobytes())
