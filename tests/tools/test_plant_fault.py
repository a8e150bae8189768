"""The planter is the yardstick for blame, so it is checked here with IREE's own tools."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from iree_replay.compiler import targets
from iree_replay.compiler.build import Builder
from iree_replay.compiler.tool import Compiler
from iree_replay.errors import CompileError
from iree_replay.options import Capture
from tools import plant_fault
from tools.fault_campaign import misses
from tools.plant_fault import make_wrapper

PROGRAM = """
#each = affine_map<(i, j) -> (i, j)>
#column = affine_map<(i, j) -> (j)>
func.func @main(%x: tensor<8x64xf32>, %w: tensor<64x16xf32>, %b: tensor<64xf32>)
    -> (tensor<8x16xf32>, tensor<8x64xf32>) {
  %zero = arith.constant 0.0 : f32
  %three = arith.constant 3.0 : f32
  %empty = tensor.empty() : tensor<8x16xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<8x16xf32>) -> tensor<8x16xf32>
  %product = linalg.matmul ins(%x, %w : tensor<8x64xf32>, tensor<64x16xf32>)
      outs(%zeros : tensor<8x16xf32>) -> tensor<8x16xf32>
  %wide = tensor.empty() : tensor<8x64xf32>
  %biased = linalg.generic
      {indexing_maps = [#each, #column, #each], iterator_types = ["parallel", "parallel"]}
      ins(%x, %b : tensor<8x64xf32>, tensor<64xf32>) outs(%wide : tensor<8x64xf32>) {
  ^bb0(%value: f32, %bias: f32, %out: f32):
    %scaled = arith.mulf %value, %three : f32
    %sum = arith.addf %scaled, %bias : f32
    linalg.yield %sum : f32
  } -> tensor<8x64xf32>
  return %product, %biased : tensor<8x16xf32>, tensor<8x64xf32>
}
"""
X, W, B = (
    np.random.default_rng(len(shape) + shape[0]).normal(size=shape).astype(np.float32)
    for shape in ((8, 64), (64, 16), (64,))
)
CPU = targets.choose("local-task", []).flags
RUN_MODULE = Path(sys.executable).with_name("iree-run-module")
DEVICES = ["local-task", pytest.param("vulkan", marks=pytest.mark.vulkan)]


@pytest.fixture(autouse=True)
def _in_a_folder_with_the_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IREE_REPLAY_CACHE", str(tmp_path / "cache"))
    Path("program.mlir").write_text(PROGRAM)


def command(binary, device="local-task", function="main", inputs=(X, W, B), results=2):
    Path("program.vmfb").write_bytes(binary)
    for number, value in enumerate(inputs):
        np.save(f"in{number}.npy", value)
    return [
        *(RUN_MODULE, "--module=program.vmfb", f"--device={device}", f"--function={function}"),
        *(f"--input=@in{number}.npy" for number in range(len(inputs))),
        *(f"--output=@out{number}.npy" for number in range(results)),
    ]


def run(binary, device="local-task", *, results=2, **others):
    subprocess.run(
        command(binary, device, results=results, **others), check=True, capture_output=True
    )
    return [np.load(f"out{number}.npy") for number in range(results)]


def build(*faults, device="local-task", flags=(), program=PROGRAM):
    compiler = Compiler(str(make_wrapper("wrapper", *faults)))
    return compiler.compile(program.encode(), "program.mlir", targets.choose(device, flags).flags)


def close(actual, expected):
    return np.allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_a_wrong_operator_replaces_the_first_one(device):
    product, biased = run(build("operator:dispatch", device=device), device)
    assert close(product, X.sum(axis=1, keepdims=True) + W.sum(axis=0))
    assert close(biased, X + 3 + B)


@pytest.mark.parametrize("device", DEVICES)
def test_the_result_is_scaled_where_there_is_no_constant(device):
    product, biased = run(build("constant:dispatch", device=device), device)
    assert close(product, X @ W * 1.0005)
    assert close(biased, X * 3.0015 + B)


@pytest.mark.parametrize("device", DEVICES)
def test_two_kernels_get_their_own_faults(device):
    binary = build("f16-accumulate:matmul", "bias-sign:elementwise", device=device)
    product, biased = run(binary, device)
    assert np.array_equal(product, product.astype(np.float16))
    assert 1e-3 < np.abs(product - X @ W).max() < 0.1
    assert close(biased, X * 3 - B)


@pytest.mark.parametrize("device", DEVICES)
def test_one_element_alone_is_spoiled(device):
    product, biased = run(build("element:matmul", "nan:elementwise", device=device), device)
    assert np.argwhere(np.abs(product - X @ W) > 1e-4).tolist() == [[4, 8]]
    assert np.argwhere(np.isnan(biased)).tolist() == [[4, 32]]


def test_a_dynamic_shape_has_its_wrong_element_in_the_first_row():
    program = PROGRAM.replace("8x", "?x").replace("tensor.empty()", "tensor.empty(%rows)")
    rows = "%c0 = arith.constant 0 : index\n%rows = tensor.dim %x, %c0 : tensor<?x64xf32>\n"
    program = program.replace("%empty =", f"{rows}%empty =")
    product, biased = run(build("nan:matmul", program=program))
    assert np.argwhere(np.isnan(product)).tolist() == [[0, 8]]
    assert close(biased, X * 3 + B)


def test_a_crash_is_a_segmentation_fault():
    done = subprocess.run(command(build("crash:matmul")), capture_output=True)
    assert done.returncode in (-signal.SIGSEGV, 256 - signal.SIGSEGV)


def test_a_hang_does_not_end():
    arguments = command(build("hang:matmul"), "local-sync")
    # In a group of its own, because the script on the PATH runs the tool as its child.
    with subprocess.Popen(arguments, start_new_session=True) as process:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(2)
        os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("fault", "device", "reason"),
    [
        ("bias-sign:matmul", "local-task", "adds no broadcast operand"),
        ("f16-accumulate:elementwise", "local-task", "has no sum"),
        ("crash:matmul", "vulkan", "not compiled for llvm-cpu"),
    ],
)
def test_a_fault_that_does_not_apply_fails_the_compile(fault, device, reason):
    with pytest.raises(CompileError, match=f"cannot plant .* in main_dispatch.*{reason}"):
        build(fault, device=device)


def test_the_compilers_own_error_comes_through():
    with pytest.raises(CompileError, match=r"program\.mlir:1:1: error"):
        build("nan:matmul", program="nonsense")


def test_the_version_and_the_flow_ir_are_the_real_compilers():
    real, faulty = Compiler(), Compiler(str(make_wrapper("wrapper", "nan:matmul")))
    job = PROGRAM.encode(), "program.mlir", [*CPU, "--compile-to=flow"]
    assert faulty.version == real.version != "unknown"
    assert faulty.compile(*job) == real.compile(*job)


@pytest.mark.parametrize(
    ("only", "spoiled"),
    [
        (None, {"untraced", "traced", "alone"}),
        ("untraced", {"untraced", "alone"}),
        ("traced", {"traced"}),
        ("program", {"untraced", "traced"}),
    ],
)
def test_only_chooses_the_builds_that_have_the_fault(only, spoiled):
    wrapper = make_wrapper("wrapper", "nan:matmul", only=only)
    builder = Builder(Compiler(str(wrapper)), "local-task", [])
    module = builder.from_source("program.mlir", PROGRAM.encode(), Capture())
    products = {variant: run(binary)[0] for variant, binary in module.binaries.items()}
    alone = builder.alone(module.flow, {"kernel": 0})
    (products["alone"],) = run(alone, function="kernel", inputs=(X, W), results=1)
    assert len(products) == 3
    assert {name for name, product in products.items() if np.isnan(product).any()} == spoiled


def test_every_build_has_the_same_constant_wrong():
    program = PROGRAM.replace(
        "%sum = arith.addf %scaled,",
        "%more = arith.addf %scaled, %seven : f32\n%sum = arith.addf %more,",
    )
    program = program.replace("%empty =", "%seven = arith.constant 7.0 : f32\n%empty =")
    builder = Builder(
        Compiler(str(make_wrapper("wrapper", "constant:elementwise"))), "local-task", []
    )
    module = builder.from_source("program.mlir", program.encode(), Capture())
    for variant in ("untraced", "traced"):
        assert close(run(module.binaries[variant])[1], X * 3.0015 + 7 + B)


def test_a_module_without_the_kernel_is_compiled_as_it_is():
    product, biased = run(build("nan:softmax"))
    assert close(product, X @ W)
    assert close(biased, X * 3 + B)


def test_it_stands_in_for_iree_compile_on_the_path_and_in_a_pipe():
    wrapper = Path("a folder", "iree-compile").absolute()
    subprocess.run([sys.executable, plant_fault.__file__, "-o", wrapper, "nan:matmul"], check=True)
    binary = subprocess.check_output(
        ["iree-compile", "-", *CPU], input=PROGRAM.encode(), env={"PATH": str(wrapper.parent)}
    )
    assert np.isnan(run(binary)[0]).sum() == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-o", "new", "typo:matmul"], "the kinds are"), (["-o", "program.mlir", "nan:x"], "--force")],
)
def test_a_mistake_writes_nothing(arguments, message):
    done = subprocess.run([sys.executable, plant_fault.__file__, *arguments], capture_output=True)
    assert (done.returncode, message in done.stderr.decode()) == (2, True)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"program.mlir": PROGRAM}


@pytest.mark.parametrize(
    ("culprits", "side", "expected"),
    [
        ([0], "replayed", []),
        ([], "replayed", ["not named: matmul"]),
        ([0, 1], "replayed", ["innocent: softmax"]),
        ([0], "recorded", ['wrong_side is "replayed"']),
    ],
)
def test_the_campaign_passes_only_the_right_answer(culprits, side, expected):
    dispatches = [
        {"id": number, "name": name, "wrong_side": "replayed"}
        for number, name in enumerate(["matmul", "softmax"])
    ]
    report = {"culprits": culprits, "dispatches": dispatches, "tracing_changed_result": False}
    assert misses(report, ["nan:matmul"], side) == expected
