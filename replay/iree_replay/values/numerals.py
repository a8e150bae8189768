"""The numbers in a literal: what follows the `=` in `2x2xf32=[1 2][3 4]`."""

from __future__ import annotations

import math
import re
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iree_replay.errors import UsageError
from iree_replay.values.elements import ElementType
from iree_replay.values.tensor import MAX_RANK, Bytes, Tensor, type_name

MAX_LITERAL_BYTES = 4 << 30
MAX_NUMBER_LENGTH = 1024

_WORD = re.compile(r"[^\s,\[\]]+")
_HEX = re.compile(r"[0-9a-fA-F]+")
_INTEGER = re.compile(r"[+-]?(?:0[xX][0-9a-fA-F]+|(?P<octal>0[0-9]+)|[0-9]+)")
_DECIMAL = r"(?:[0-9]++(?:\.[0-9]*+)?|\.[0-9]++)(?:e[+-]?[0-9]++)?|inf(?:inity)?|nan"
_HEX_FLOAT = r"0x(?:[0-9a-f]+(?:\.[0-9a-f]*)?|\.[0-9a-f]+)(?:p[+-]?[0-9]+)?"
_REAL = re.compile(rf"[+-]?(?:(?P<hex>{_HEX_FLOAT})|{_DECIMAL})", re.IGNORECASE | re.ASCII)
_COMPLEX = re.compile(rf"[+-]?(?:(?:{_DECIMAL})[+-])?(?:{_DECIMAL})j", re.IGNORECASE | re.ASCII)
_BOOLEANS = {"0": 0, "1": 1, "false": 0, "true": 1}


def is_number(word: str) -> bool:
    return _REAL.fullmatch(word) is not None


def starts_with_number(text: str) -> bool:
    word = _WORD.match(text)
    return word is not None and (is_number(word[0]) or _COMPLEX.fullmatch(word[0]) is not None)


def parse_integer(word: str) -> int:
    """Reads an integer as C does: `0x10` is 16 and `010` is 8. Whole floats count too."""
    _check_length(word)
    match = _INTEGER.fullmatch(word)
    if match is None:
        real = parse_real(word)
        if not real.is_integer() or abs(real) >= 1 << 53:
            raise UsageError(f"{clip(word)} is not an integer; write a whole number in digits")
        return int(real)
    if match["octal"] and ("8" in word or "9" in word):
        raise UsageError(f"{clip(word)} starts with 0, so it is octal; drop the leading zeros")
    return int(word, 8 if match["octal"] else 0)


def parse_real(word: str) -> float:
    """Reads a float as C does, with `nan`, `-inf` and `0x1p-1`."""
    _check_length(word)
    match = _REAL.fullmatch(word)
    if match is None:
        raise UsageError(f"{clip(word)!r} is not a number; write one like 5, -1.5e3, 0x10 or nan")
    try:
        return float.fromhex(word) if match["hex"] else float(word)
    except OverflowError:
        return -math.inf if word.startswith("-") else math.inf


def parse_elements(text: str, element: ElementType, shape: tuple[int, ...]) -> Tensor:
    """Builds a tensor from all of its elements, from one to repeat, or from none for zeros."""
    size = math.prod(shape)
    byte_length = element.byte_length(size)
    if byte_length > MAX_LITERAL_BYTES:
        raise UsageError(
            f"the literal takes {byte_length:,} bytes; the limit is {MAX_LITERAL_BYTES >> 30} GiB, "
            "so check the shape or read it from a file"
        )
    _check_brackets(text)
    if not text.strip():
        return Tensor(element, shape, np.zeros(byte_length, np.uint8))

    words = _WORD.findall(text)
    if element.is_packed and _are_packed_bytes(words, size, byte_length):
        return Tensor(element, shape, _repeat(_hex_bytes(words, element), byte_length))
    if len(words) != size and (len(words) != 1 or size == 0):
        raise UsageError(
            f"{type_name(element, shape)} has {size} element{'s' * (size != 1)}, but got "
            f"{len(words)}; give them all, or one to repeat"
        )
    if element.is_packed and len(words) == 1:
        words *= min(size, 8 // element.bits)
    return Tensor(element, shape, _repeat(_encode(words, element), byte_length))


def integer_range(element: ElementType) -> range:
    """The integers that a type can hold. A signless one takes either reading of its bits."""
    half = 1 << (element.bits - 1)
    return range(
        -half if element.dtype.kind == "i" else 0,
        half if element.name.startswith("si") else 2 * half,
    )


def clip(text: str, length: int = 40) -> str:
    """Shortens the user's text for a message."""
    return text if len(text) <= length else f"{text[: length - 3]}..."


def _check_length(word: str) -> None:
    if len(word) > MAX_NUMBER_LENGTH:
        raise UsageError(
            f"{clip(word)!r} is too long for a number; the limit is {MAX_NUMBER_LENGTH} characters"
        )


def _check_brackets(text: str) -> None:
    depth = 0
    for bracket in re.finditer(r"[\[\]]", text):
        depth += 1 if bracket[0] == "[" else -1
        if depth > MAX_RANK:
            raise UsageError(f"the brackets nest too deeply; the limit is {MAX_RANK}")


def _are_packed_bytes(words: list[str], size: int, byte_length: int) -> bool:
    if size == 1 and len(words) == 1 and re.fullmatch("1[0-5]", words[0]):
        return False  # As a byte, it would set a second element that does not exist.
    return size > 0 and len(words) in (1, byte_length) and all(_is_hex(word, 1) for word in words)


def _is_hex(word: str, byte_length: int) -> bool:
    return len(word) == 2 * byte_length and _HEX.fullmatch(word) is not None


def _repeat(data: Bytes, byte_length: int) -> Bytes:
    return data if data.size == byte_length else np.tile(data, byte_length // data.size)


def _encode(words: list[str], element: ElementType) -> Bytes:
    values: NDArray[Any]
    with np.errstate(all="ignore"):  # As in C, a float that is too large becomes infinite.
        if element.dtype == np.bool_:
            return np.array([_boolean(word) for word in words], np.uint8)
        if element.is_complex:
            values = np.array([_complex(word, element) for word in words], element.dtype)
        elif element.is_float:
            values = _floats(words, element)
        elif element.is_packed or (element.is_integer and element.bits in (8, 16, 32, 64)):
            values = _integers(words, element)
        else:
            return _hex_bytes(words, element)
        return Tensor.from_array(values, element).data


def _boolean(word: str) -> int:
    if _is_hex(word, 1):
        return int(word, 16)
    if word.lower() not in _BOOLEANS:
        raise UsageError(f"{clip(word)!r} is not an i1; write 0, 1, true or false")
    return _BOOLEANS[word.lower()]


def _complex(word: str, element: ElementType) -> Any:
    if _is_hex(word, element.byte_length(1)):
        return np.frombuffer(bytes.fromhex(word), element.dtype)[0]
    return element.dtype.type(complex(word) if _COMPLEX.fullmatch(word) else parse_real(word))


def _floats(words: list[str], element: ElementType) -> NDArray[Any]:
    doubles = np.array([parse_real(word) for word in words], np.float64)
    if element.bits == 64:
        return doubles
    # A decimal whose double lies halfway between two f32s would be rounded twice, where C's
    # strtof rounds once. Its digits say which way to go.
    halfway = (doubles.view(np.uint64) & 0x1FFFFFFF) == 0x10000000
    for index in np.flatnonzero(halfway):
        if "x" not in words[index].lower():
            side = int(Decimal(words[index]).compare(Decimal(doubles[index])))
            doubles[index] += side * math.ulp(doubles[index])
    # IREE reaches the narrower types through f32 too.
    return doubles.astype(np.float32)


def _integers(words: list[str], element: ElementType) -> NDArray[Any]:
    allowed = integer_range(element)
    integers = [parse_integer(word) for word in words]
    for word, integer in zip(words, integers, strict=True):
        if integer not in allowed:
            raise UsageError(
                f"{clip(word)} does not fit in {element}, which holds {allowed[0]} to {allowed[-1]}"
            )
    return np.array([integer % (1 << element.bits) for integer in integers], np.uint64)


def _hex_bytes(words: list[str], element: ElementType) -> Bytes:
    width = element.byte_length(1)
    for word in words:
        if not _is_hex(word, width):
            raise UsageError(
                f"{clip(word)!r} is not a {element}; write each element as {2 * width} hex digits"
            )
    return np.frombuffer(bytearray.fromhex("".join(words)), np.uint8)
