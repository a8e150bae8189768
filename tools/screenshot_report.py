"""Makes docs/report.png: `python tools/screenshot_report.py`. It needs lavapipe and Chromium.

The program is a residual network with one layer whose activations are int8. Nothing is planted:
on lavapipe, with the default Vulkan target, the last element of an odd-sized int8 tensor is lost.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

BATCH, WIDTH, LAYERS, QUANTIZED = 37, 61, 24, 11
X, Q, W = (
    f"tensor<{BATCH}x{WIDTH}xf32>",
    f"tensor<{BATCH}x{WIDTH}xi8>",
    f"tensor<{WIDTH}x{WIDTH}xf32>",
)


def layer(n: int) -> list[str]:
    given, lines = f"%x{n}", []
    if n == QUANTIZED:
        given = "%restored"
        lines = [
            f"%apart = util.optimization_barrier %x{n} : {X}",
            f"%scaled = arith.mulf %apart, %scale : {X}",
            f"%quantized = arith.fptosi %scaled : {X} to {Q}",
            f"%stored = util.optimization_barrier %quantized : {Q}",
            f"%widened = arith.sitofp %stored : {Q} to {X}",
            f"%divided = arith.divf %widened, %scale : {X}",
            f"%restored = util.optimization_barrier %divided : {X}",
        ]
    return [
        *lines,
        f"%m{n} = linalg.matmul ins({given}, %w{n} : {X}, {W}) outs(%zero : {X}) -> {X}",
        f"%r{n} = arith.addf %m{n}, {given} : {X}",
        f"%x{n + 1} = math.tanh %r{n} : {X}",
    ]


def program() -> str:
    weights = ", ".join(f"%w{n}: {W}" for n in range(LAYERS))
    body = [
        f"%zero = arith.constant dense<0.0> : {X}",
        f"%scale = arith.constant dense<127.0> : {X}",
        *(line for n in range(LAYERS) for line in layer(n)),
        f"return %x{LAYERS} : {X}",
    ]
    return "\n  ".join([f"func.func @main(%x0: {X}, {weights}) -> {X} {{", *body]) + "\n}\n"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder, random = Path(scratch), np.random.default_rng(0)
        (folder / "network.mlir").write_text(program())
        with (folder / "inputs.npy").open("wb") as file:
            np.save(file, random.normal(size=(BATCH, WIDTH)).astype(np.float32))
            for _ in range(LAYERS):
                np.save(file, random.normal(0, 0.1, (WIDTH, WIDTH)).astype(np.float32))
        for arguments, expected in (
            ("record network.mlir --input=*inputs.npy --output= -o network.ireebundle", 0),
            ("run network.ireebundle --device vulkan --html report.html", 1),
        ):
            command = [sys.executable, "-m", "iree_replay", *arguments.split()]
            if subprocess.run(command, cwd=folder).returncode != expected:
                sys.exit(f"expected exit code {expected} of: iree-replay {arguments}")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1240, "height": 1400}, device_scale_factor=1.5)
        page.goto((folder / "report.html").as_uri())
        page.wait_for_selector(".heatmap svg")
        bottom = page.evaluate("document.querySelector('.evidence').getBoundingClientRect().bottom")
        clip = {"x": 0, "y": 0, "width": 1240, "height": bottom + 12}
        page.screenshot(path=Path(__file__).parents[1] / "docs/report.png", clip=clip)


if __name__ == "__main__":
    main()
