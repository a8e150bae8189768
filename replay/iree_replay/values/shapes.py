"""Tensor types as text, such as `2x3xf32`, and the limits on their shapes."""

from __future__ import annotations

import math
import re

from iree_replay.errors import UsageError
from iree_replay.values.elements import ElementType
from iree_replay.values.numerals import clip, parse_integer
from iree_replay.values.tensor import MAX_RANK

MAX_ELEMENTS = 1 << 40

_DIMENSION = re.compile(r"\s*(-?[0-9]+|\?)\s*[xX]")


def parse_type(text: str) -> tuple[ElementType, tuple[int, ...]]:
    # Splitting at each x would cut `complex<f32>` in two.
    sizes, end = [], 0
    while match := _DIMENSION.match(text, end):
        sizes.append(match[1])
        end = match.end()
    if "?" in sizes:
        raise UsageError("a value has no dynamic dimensions; replace each ? with its size")
    shape = tuple(map(parse_integer, sizes))
    check_shape(shape)
    return ElementType.parse(clip(text[end:])), shape


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) > MAX_RANK:
        raise UsageError(f"the shape has {len(shape)} dimensions; the limit is {MAX_RANK}")
    if any(size < 0 for size in shape):
        raise UsageError("the shape has a negative dimension; give each its actual size")
    # Zeros are left out because NumPy refuses an absurd shape even for an empty array.
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise UsageError(f"the shape is too large; the limit is {MAX_ELEMENTS:,} elements")
