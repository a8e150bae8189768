"""Element types, identified by IREE's HAL code: `kind << 24 | bits`."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from iree_replay.errors import UsageError

_OPAQUE, _SIGNLESS, _SIGNED, _UNSIGNED, _BOOL = 0x00, 0x10, 0x11, 0x12, 0x13
_INTEGER_PREFIXES = {_SIGNLESS: "i", _SIGNED: "si", _UNSIGNED: "ui", _OPAQUE: "*"}
# The HAL has no code for some of MLIR's small floats. Kinds from here up are the bundle's own.
_FIRST_PRIVATE_KIND = 0xE0

_NAMED: dict[int, tuple[str, Any]] = {
    0x13000008: ("i1", np.bool_),
    0x21000010: ("f16", np.float16),
    0x21000020: ("f32", np.float32),
    0x21000040: ("f64", np.float64),
    0x22000010: ("bf16", ml_dtypes.bfloat16),
    0x23000040: ("cf64", np.complex64),
    0x23000080: ("cf128", np.complex128),
    0x24000008: ("f8E5M2", ml_dtypes.float8_e5m2),
    0x25000008: ("f8E4M3FN", ml_dtypes.float8_e4m3fn),
    0x26000008: ("f8E5M2FNUZ", ml_dtypes.float8_e5m2fnuz),
    0x27000008: ("f8E4M3FNUZ", ml_dtypes.float8_e4m3fnuz),
    0x28000008: ("f8E8M0FNU", ml_dtypes.float8_e8m0fnu),
    0xE0000008: ("f8E3M4", ml_dtypes.float8_e3m4),
    0xE1000008: ("f8E4M3", ml_dtypes.float8_e4m3),
    0xE2000004: ("f4E2M1FN", ml_dtypes.float4_e2m1fn),
}
_SMALL_INTEGERS = {
    np.dtype(ml_dtypes.int2): "i2",
    np.dtype(ml_dtypes.int4): "i4",
    np.dtype(ml_dtypes.uint2): "ui2",
    np.dtype(ml_dtypes.uint4): "ui4",
}


@dataclass(frozen=True)
class ElementType:
    """What a tensor's bytes mean. Any code is allowed; an unknown one is treated as opaque."""

    code: int

    @functools.cached_property
    def kind(self) -> int:
        return self.code >> 24

    @functools.cached_property
    def bits(self) -> int:
        return self.code & 0xFF

    @functools.cached_property
    def name(self) -> str:
        """The spelling of `iree-run-module`, such as `f32`, `ui8` or `cf64`."""
        if self.code in _NAMED:
            return _NAMED[self.code][0]
        return f"{_INTEGER_PREFIXES.get(self.kind, '*')}{self.bits}"

    @functools.cached_property
    def is_float(self) -> bool:
        """Whether values are real or complex floating point."""
        return self.code in _NAMED and self.kind != _BOOL

    @functools.cached_property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @functools.cached_property
    def is_integer(self) -> bool:
        """Whether values are integers or booleans."""
        return self.kind in (_SIGNLESS, _SIGNED, _UNSIGNED, _BOOL)

    @functools.cached_property
    def is_packed(self) -> bool:
        """Whether several elements share a byte, the first in its lowest bits."""
        return self.bits in (1, 2, 4)

    @functools.cached_property
    def hal_code(self) -> int:
        """The code to give IREE's runtime."""
        return self.bits if self.kind >= _FIRST_PRIVATE_KIND else self.code

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of unpacked elements. Signless integers read as signed."""
        if self.code in _NAMED:
            dtype: np.dtype[Any] = np.dtype(_NAMED[self.code][1])
            return dtype
        if self.bits not in (2, 4, 8, 16, 32, 64):
            return np.dtype(np.uint8)
        sign = "i" if self.kind in (_SIGNLESS, _SIGNED) else "u"
        return np.dtype(f"{sign}{max(1, self.bits // 8)}")

    @functools.cached_property
    def epsilon(self) -> float:
        """The gap between 1 and the next value; 0 for types that are not floats."""
        return float(ml_dtypes.finfo(self.dtype).eps) if self.is_float else 0.0

    @functools.cached_property
    def smallest_normal(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).smallest_normal) if self.is_float else 0.0

    def byte_length(self, count: int) -> int:
        """The size of `count` elements in memory."""
        return (count * self.bits + 7) // 8

    def same_storage(self, other: ElementType) -> bool:
        """Whether one can stand for the other: IREE's integers do not keep their signedness."""
        if self.is_float and other.is_float:
            return self == other
        opaque = _OPAQUE in (self.hal_code >> 24, other.hal_code >> 24)
        return self.bits == other.bits and (opaque or (self.is_integer and other.is_integer))

    def __str__(self) -> str:
        return self.name

    @staticmethod
    def parse(name: str) -> ElementType:
        """Reads a type as `iree-run-module` or MLIR spells it, in any letter case."""
        code = _codes_by_name().get(name.strip().lower())
        if code is None:
            raise UsageError(
                f"unknown element type {name!r}; use one like f32, f16, bf16, i32, ui8, i1 or cf64"
            )
        return element_type(code)

    @staticmethod
    def of(dtype: np.dtype[Any]) -> ElementType:
        """The type of a NumPy array's elements. Signed integers are signless, as modules' are."""
        dtype = dtype.newbyteorder("=") if not dtype.isnative else dtype
        if dtype in _SMALL_INTEGERS:
            return ElementType.parse(_SMALL_INTEGERS[dtype])
        if dtype.kind in "iu":
            kind = _SIGNLESS if dtype.kind == "i" else _UNSIGNED
            return element_type(kind << 24 | dtype.itemsize * 8)
        for code, (_, scalar_type) in _NAMED.items():
            if dtype == scalar_type:
                return element_type(code)
        raise UsageError(f"IREE has no element type for NumPy's {dtype}; convert it with astype")


@functools.cache
def _codes_by_name() -> dict[str, int]:
    codes = {
        f"{prefix}{bits}": kind << 24 | bits
        for kind, prefix in _INTEGER_PREFIXES.items()
        for bits in (2, 4, *range(8, 256, 8))
    }
    codes |= {name.lower(): code for code, (name, _) in _NAMED.items()}
    return codes | {"complex<f32>": codes["cf64"], "complex<f64>": codes["cf128"]}


@functools.lru_cache(maxsize=256)
def element_type(code: int) -> ElementType:
    """One object for each type, so that its properties are worked out once."""
    return ElementType(code)


BYTES = ElementType(_OPAQUE << 24 | 8)
F32 = ElementType(0x21000020)
F64 = ElementType(0x21000040)
