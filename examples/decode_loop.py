"""Records 50 steps of a decoder whose KV cache is updated in place, and replays them on the CPU.

    python examples/decode_loop.py --device vulkan

To see a fault traced to its call and kernel, record with a compiler that has one:

    python tools/plant_fault.py -o faulty-compile constant:elementwise
    python examples/decode_loop.py --device vulkan --compiler ./faulty-compile
"""

import argparse
from pathlib import Path

import numpy as np

import iree_replay

parser = argparse.ArgumentParser()
parser.add_argument("--device", default="local-task")
parser.add_argument("--compiler")
options = parser.parse_args()

random = np.random.default_rng(0)
weights = {"w": random.standard_normal((16, 16), np.float32) / 4}
tokens = random.standard_normal((50, 1, 16), np.float32)

with iree_replay.Recorder(
    "decode.ireebundle", options.device, compiler=options.compiler, force=True
) as recorder:
    model = recorder.load(Path(__file__).with_name("decode.mlir"), parameters={"model": weights})
    cache = recorder.to_device(np.zeros((64, 16), np.float32))
    for position, token in enumerate(tokens):
        with recorder.scope("prefill" if position < 8 else "decode"):
            cache, mixed = model.step(cache, token, position)

report = iree_replay.replay("decode.ireebundle", device="local-task")
print(f"{report.verdict}: {report.summary}")
for culprit in (report.dispatches[each] for each in report.culprits):
    print(f"call {culprit.call}: {culprit.name} at {culprit.location}")
