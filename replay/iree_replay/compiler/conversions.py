"""The programs of `devices --check`, each with its inputs and with NumPy's results.

A type is converted to f32 or i32 (cf128 to f64) and back, with each step stored in memory. Every
value is exact in both types, so no device has any rounding to choose.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iree_replay.values.elements import F32, F64, ElementType
from iree_replay.values.tensor import Tensor

# Without this, f64 would silently be f32.
FLAGS = ("--iree-input-demote-f64-to-f32=false",)
# Whole vectors, and an odd tail; for a packed type, in bytes. With larger sizes, the packed types
# stop compiling for the CPU, and i64 for Vulkan's default target.
_SIZES, _PACKED_SIZES = (16, 7), (16, 3)
_I32 = ElementType.parse("i32")


@dataclass(frozen=True)
class Sample:
    inputs: list[Tensor]
    results: list[Tensor]
    # What each result is, in words.
    steps: list[str]


def function_of(name: str) -> str:
    return f"check_{name}"


def program(name: str) -> str:
    """For each size, it takes a tensor, and returns it converted and converted back."""
    element = ElementType.parse(name)
    own, other = _spelled(element), _spelled(_partner(element))
    parameters, lines, results, types = [], [], [], []
    for size in _sizes(element):
        given, there, back = (f"%{each}{size}" for each in ("given", "there", "back"))
        own_type, other_type = (f"tensor<{size}x{each}>" for each in (own, other))
        parameters.append(f"{given}: {own_type}")
        lines += _step(size, (given, own), (there, other), _body(element, to_own=False))
        lines += _step(size, (there, other), (back, own), _body(element, to_own=True))
        results += [there, back]
        types += [other_type, own_type]
    return "\n".join(
        [
            f"func.func @{function_of(name)}({', '.join(parameters)}) -> ({', '.join(types)}) {{",
            *(f"  {line}" for line in lines),
            f"  return {', '.join(results)} : {', '.join(types)}",
            "}\n",
        ]
    )


def sample(name: str, seed: int) -> Sample:
    element = ElementType.parse(name)
    partner, random = _partner(element), np.random.default_rng(seed)
    found = Sample([], [], [])
    for size in _sizes(element):
        numbers = random.choice(_exact_values(element), size)
        found.inputs.append(_tensor(numbers, element))
        found.results.extend([_tensor(numbers, partner), _tensor(numbers, element)])
        there = f"{size}x{element} to {partner}"
        found.steps.extend([there, f"{there} and back"])
    return found


def _partner(element: ElementType) -> ElementType:
    if element.name == "cf128":
        return F64
    return F32 if element == _I32 or (element.is_float and element != F32) else _I32


def _sizes(element: ElementType) -> list[int]:
    if element.is_packed:
        return [size * 8 // element.bits for size in _PACKED_SIZES]
    return list(_SIZES)


def _spelled(element: ElementType) -> str:
    return f"complex<f{element.bits // 2}>" if element.is_complex else element.name


def _step(size: int, first: tuple[str, str], second: tuple[str, str], body: list[str]) -> list[str]:
    """From one value to the next. Each is given as its name and its element type."""
    (given, before), (value, after) = first, second
    source, result = f"tensor<{size}x{before}>", f"tensor<{size}x{after}>"
    return [
        f"{value}_empty = tensor.empty() : {result}",
        f"{value}_made = linalg.generic {{",
        "    indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>],",
        '    iterator_types = ["parallel"]}',
        f"    ins({given} : {source}) outs({value}_empty : {result}) {{",
        f"^bb0(%in: {before}, %unused: {after}):",
        *(f"  {line}" for line in body),
        f"  linalg.yield %out : {after}",
        f"}} -> {result}",
        # Otherwise the compiler would fuse the steps, and cancel them.
        f"{value} = util.optimization_barrier {value}_made : {result}",
    ]


def _body(element: ElementType, *, to_own: bool) -> list[str]:
    """From `%in` to `%out`. A complex number is `x - xi`; an i64 has `x` in both halves."""
    own, other = _spelled(element), _partner(element).name
    if element.is_complex and to_own:
        return [f"%im = arith.negf %in : {other}", f"%out = complex.create %in, %im : {own}"]
    if element.is_complex:
        return [f"%im = complex.im %in : {own}", f"%out = arith.negf %im : {other}"]
    if own == "i64" and to_own:
        return [
            "%low = arith.extui %in : i32 to i64",
            "%by = arith.constant 32 : i64",
            "%high = arith.shli %low, %by : i64",
            "%out = arith.ori %high, %low : i64",
        ]
    if own == "i64":
        return [
            "%by = arith.constant 32 : i64",
            "%high = arith.shrui %in, %by : i64",
            "%out = arith.trunci %high : i64 to i32",
        ]
    if element in (F32, _I32):
        operation = "sitofp" if to_own == (element == F32) else "fptosi"
    elif element.is_float:
        operation = "extf" if to_own == (element.bits > 32) else "truncf"
    else:
        operation = "trunci" if to_own else "extui" if own == "i1" else "extsi"
    before, after = (other, own) if to_own else (own, other)
    return [f"%out = arith.{operation} %in : {before} to {after}"]


def _tensor(numbers: NDArray[Any], element: ElementType) -> Tensor:
    if element.is_complex:
        numbers = numbers * (1 - 1j)
    elif element.name == "i64":
        numbers = numbers << 32 | numbers & 0xFFFFFFFF
    return Tensor.from_array(numbers, element)


def _exact_values(element: ElementType) -> NDArray[Any]:
    """Without NaN, infinity and subnormals, which a device may treat in its own way."""
    random = np.random.default_rng(0)
    if element.name == "i1":
        return np.arange(2)
    if element in (F32, _I32) or element.is_integer:
        half = 1 << (24 if element in (F32, _I32) else min(element.bits, 32) - 1)
        return np.append(random.integers(-half, half, 62), [-half, half - 1])
    narrow = F32 if element.bits > 32 else element
    patterns = random.integers(0, 256, narrow.byte_length(1024), np.uint8)
    with np.errstate(all="ignore"):
        values = Tensor(narrow, (1024,), patterns).array.astype(np.float32)
    usable: NDArray[Any] = values[
        np.isfinite(values) & (np.abs(values) >= max(narrow.smallest_normal, F32.smallest_normal))
    ]
    return usable
