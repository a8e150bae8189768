"""Kills recordings at random moments: `python tools/kill_recordings.py --count 100 --seed 1`.

Each is a `Recorder` making calls that depend on all before them. After `kill -9`, the bundle must
be recovered with every call that had returned, hold the true values, and replay to the same bits.
"""

from __future__ import annotations

import argparse
import collections
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import iree_replay
from iree_replay.bundle.recover import recover
from iree_replay.bundle.verify import verify
from iree_replay.errors import DamagedBundleError

PROGRAM = Path(__file__).parents[1] / "tests" / "programs" / "running_sum.mlir"
CALLS = 30
# Small integers, so that every sum is exact in any order.
WEIGHT = np.arange(64, dtype=np.float32).reshape(8, 8) % 5


def argument(call: int) -> np.ndarray:
    return np.random.default_rng(call).integers(-9, 9, (4, 8)).astype(np.float32)


def record(path: Path, unbuffered: bool) -> None:
    """The victim. It prints a dot for each call that has returned."""
    with iree_replay.Recorder(path, unbuffered=unbuffered) as recorder:
        model = recorder.load(PROGRAM, parameters={"model": {"w": WEIGHT}})
        for call in range(CALLS):
            model.step(argument(call))
            print(end=".", flush=True)


def kill(path: Path, unbuffered: bool, size: float) -> int:
    """Kills a recording as its file passes `size` bytes, and gives how many calls had returned."""
    command = [sys.executable, __file__, "--victim", path, *["--unbuffered"] * unbuffered]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as victim:
        while victim.poll() is None and not (path.exists() and path.stat().st_size >= size):
            time.sleep(0.0005)
        victim.kill()
        returned = len(victim.communicate()[0])
    assert victim.returncode in (0, -9), "the recording failed by itself"
    return returned


def check(path: Path, returned: int) -> str:
    """Raises if anything is amiss, and otherwise says where the recording was stopped."""
    recovered, whole = path.with_suffix(".recovered"), verify(path).ok
    try:
        lost = recover(path, recovered).lost
    except DamagedBundleError:
        assert not returned, "calls had returned, and nothing was recovered"
        return "before the header"
    assert verify(recovered).ok
    with iree_replay.open_bundle(recovered) as bundle:
        calls, started = bundle.calls, bool(bundle.scopes)
        assert bool(lost) == (bundle.status != "complete"), lost
        assert bundle.status == "complete" or not whole
        total = np.full((4, 8), 9, np.float32)
        for call in calls:
            total += argument(call.call) @ WEIGHT
            assert np.array_equal(call.arguments[0], argument(call.call))
            assert all(np.array_equal(result, total) for result in call.results)
        assert len(calls) >= returned, f"{returned} calls returned, and {len(calls)} are there"
        # One call may be in flight, in the untraced pass too.
        finished = sum(bool(call.results) for call in calls)
        assert finished >= returned - (returned == CALLS)
    if not started:
        return "before the first scope"
    report = iree_replay.replay(recovered)
    assert report.verdict == ("incomplete" if lost else "match"), report.summary
    assert [each.difference.identical for each in report.outputs] == [True] * finished
    assert {each.status for each in report.dispatches} <= {"identical"}
    if not lost:
        return "after the last record"
    return "in the untraced pass" if returned == CALLS else "in the live pass"


def campaign(folder: Path, count: int, seed: int) -> collections.Counter[str]:
    """The moments are spread evenly over the bytes of a whole recording, however slow it is."""
    record_whole = folder / "whole.ireebundle"
    assert kill(record_whole, False, float("inf")) == CALLS
    rng, outcomes = random.Random(seed), collections.Counter[str]()
    for number in range(count):
        path, size = folder / f"{number}.ireebundle", rng.uniform(0, record_whole.stat().st_size)
        outcomes[check(path, kill(path, number % 2 == 1, size))] += 1
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--victim", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--unbuffered", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.victim:
        return record(options.victim, options.unbuffered)
    with tempfile.TemporaryDirectory() as folder:
        outcomes = campaign(Path(folder), options.count, options.seed)
    print(f"{options.count} recordings killed, none with a fault: {dict(outcomes)}")


if __name__ == "__main__":
    main()
