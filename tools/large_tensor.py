"""One real round trip of a tensor over 4 GiB: `python tools/large_tensor.py [FOLDER]`."""

from __future__ import annotations

import argparse
import hashlib
import os
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from iree_replay.bundle import records as r
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.verify import verify
from iree_replay.bundle.writer import BundleWriter
from iree_replay.values.tensor import Tensor

ELEMENTS = (1 << 30) + (1 << 26) + 3
NEEDED = 4 * ELEMENTS + (1 << 30)


def write(path: Path) -> str:
    """Returns a hash of the tensor that owes nothing to the bundle's own."""
    array = np.random.default_rng(0).random(ELEMENTS, np.float32)
    array[-2] = np.nan
    start = time.perf_counter()
    writer = BundleWriter(path)
    writer.metadata(r.Header("", r.Environment()))
    writer.metadata(r.Expectation(0, 0, (writer.tensor(Tensor.from_array(array)),)))
    writer.close(r.Ending("complete"))
    seconds = time.perf_counter() - start
    print(f"wrote {array.nbytes:,} bytes as {path.stat().st_size:,} in {seconds:.1f} s")
    return hashlib.sha256(array.data).hexdigest()


def read(path: Path) -> str:
    start = time.perf_counter()
    with BundleReader(path) as reader:
        (ref,) = r.tensors_in(reader.expectations[0, 0].values)
        tensor = reader.tensor(ref)
    print(f"read {tensor.type} in {time.perf_counter() - start:.1f} s")
    assert ref.statistics.first_nan == ELEMENTS - 2
    return hashlib.sha256(tensor.data.data).hexdigest()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default=tempfile.gettempdir())
    folder = parser.parse_args().folder
    memory = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if min(memory, shutil.disk_usage(folder).free) < NEEDED:
        sys.exit(f"this needs {NEEDED / (1 << 30):.1f} GiB of free memory, and as much in {folder}")
    with tempfile.TemporaryDirectory(dir=folder) as name:
        path = Path(name) / "large.ireebundle"
        same = write(path) == read(path)
        start = time.perf_counter()
        problems = verify(path).problems
        print(f"verified in {time.perf_counter() - start:.1f} s: {problems or 'sound'}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << 20)
    print(f"the bytes {'match' if same else 'DIFFER'}; peak memory {peak:.2f} GiB")
    return not same or bool(problems)


if __name__ == "__main__":
    sys.exit(main())
