"""Tensors in `.npy` and raw files. Either kind may hold several, one after another."""

from __future__ import annotations

import ast
import contextlib
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from iree_replay.errors import UsageError
from iree_replay.values.elements import ElementType
from iree_replay.values.numerals import clip, integer_range
from iree_replay.values.shapes import check_shape
from iree_replay.values.tensor import Bytes, Tensor, type_name

_MAX_HEADER_BYTES = 10_000  # NumPy's own limit.
_ZIP_MAGIC = b"PK\x03\x04"


class TensorFile:
    """An open file and a place in it. It never seeks, so it can be a pipe."""

    def __init__(self, path: Path, stream: io.BufferedReader) -> None:
        self._path = path
        self._stream = stream

    @property
    def at_end(self) -> bool:
        return not self._stream.peek(1)

    @property
    def holds_npy(self) -> bool:
        named = self._path.suffix.lower() in (".npy", ".npz")
        return named or self._starts_with(npy.MAGIC_PREFIX)

    def read_raw(self, element: ElementType, shape: tuple[int, ...]) -> Tensor:
        data = self._read(element.byte_length(math.prod(shape)), type_name(element, shape))
        return Tensor(element, shape, data)

    def read_npy(self, wanted: ElementType | None) -> Tensor:
        """The next array. `wanted` is its element type if that is one `.npy` has no name for."""
        dtype, shape, fortran_order = self._read_header()
        check_shape(shape)
        if dtype.kind not in "biufcV" or dtype.names or dtype.shape or not dtype.itemsize:
            raise UsageError(f"{self._path} does not hold plain numbers; convert it with astype")
        data = self._read(math.prod(shape) * dtype.itemsize, "the array")
        array = data.view(dtype).reshape(shape, order="F" if fortran_order else "C")
        if dtype.kind == "V":
            return _from_void(array, wanted)
        if wanted is not None and _fits_packed(array, wanted):
            return Tensor.from_array(array, wanted)
        return Tensor.from_array(array)

    def _starts_with(self, magic: bytes) -> bool:
        return self._stream.peek(len(magic)).startswith(magic)

    def _read(self, length: int, what: str) -> Bytes:
        # Asking first keeps a wrong shape from reserving memory that the file cannot fill.
        left = self._path.stat().st_size - self._stream.tell() if self._path.is_file() else length
        if left >= length:
            data = np.empty(length, np.uint8)
            left = self._stream.readinto(data.data)
        if left < length:
            raise UsageError(
                f"{what} takes {length:,} bytes, but {self._path} has {left:,} left; "
                "check the type, and that the file is complete"
            )
        return data

    def _read_header(self) -> tuple[np.dtype[Any], tuple[int, ...], bool]:
        if self.at_end:
            raise UsageError(f"{self._path} has no array left; @ reads from its start")
        if self._starts_with(_ZIP_MAGIC):
            raise UsageError(f"{self._path} is an archive (.npz); unzip it and give its .npy files")
        magic = self._stream.read(npy.MAGIC_LEN)
        if not magic.startswith(npy.MAGIC_PREFIX):
            raise UsageError(
                f"{self._path} is not a .npy file; raw bytes need a type, as in 2x3xf32=@file.bin"
            )
        try:
            return _parse_header(self._stream, version=magic[len(npy.MAGIC_PREFIX)])
        except (ValueError, TypeError, LookupError, SyntaxError, RecursionError) as error:
            raise UsageError(f"{self._path} has a damaged .npy header; save it again") from error


class TensorFiles(contextlib.ExitStack):
    """The files that one list of values reads, kept open so that `+` can go on in them."""

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[Path, TensorFile] = {}

    @contextlib.contextmanager
    def reading(self, name: str, *, rewind: bool) -> Iterator[TensorFile]:
        path = file_path(name)
        try:
            key = path.absolute()
            if rewind or key not in self._open:
                self._open[key] = TensorFile(path, self.enter_context(path.open("rb")))
            yield self._open[key]
        except OSError as error:
            raise UsageError(f"cannot read {clip(name, 200)}: {error.strerror}") from error


def file_path(name: str) -> Path:
    if not name.strip() or "\0" in name:
        raise UsageError("a file name is missing; write it as in @values.npy")
    return Path(name)


def write_tensor(path: Path, tensor: Tensor, *, append: bool) -> None:
    """Writes a `.npy` array if the name says so, and otherwise the bytes that a device holds."""
    array = _npy_array(tensor) if path.suffix.lower() == ".npy" else None
    try:
        with path.open("ab" if append else "wb") as stream:
            if array is None:
                stream.write(np.ascontiguousarray(tensor.data).data)
            else:
                np.save(stream, array, allow_pickle=False)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from error


def _parse_header(
    stream: io.BufferedReader, version: int
) -> tuple[np.dtype[Any], tuple[int, ...], bool]:
    # NumPy's public header readers know neither version 3 nor the `f1` that it writes for f8E5M2.
    length = int.from_bytes(stream.read({1: 2, 2: 4, 3: 4}[version]), "little")
    if length > _MAX_HEADER_BYTES:
        raise ValueError("the header is too long")
    text = re.sub(r"(?<=\d)L", "", stream.read(length).decode("latin-1"))  # Python 2's integers.
    header = ast.literal_eval(text)
    descr, shape = header["descr"], header["shape"]
    if not isinstance(shape, tuple) or any(type(size) is not int for size in shape):
        raise ValueError("the shape is not a tuple of integers")
    dtype = np.dtype("V1") if descr in ("<f1", "|f1") else npy.descr_to_dtype(descr)
    return dtype, shape, bool(header["fortran_order"])


def _from_void(array: NDArray[Any], wanted: ElementType | None) -> Tensor:
    if wanted is None or wanted.byte_length(1) != array.itemsize:
        wanted = ElementType.parse(f"*{array.itemsize * 8}")
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if wanted.is_packed:
        return Tensor.from_array(data.view(wanted.dtype).reshape(array.shape), wanted)
    return Tensor(wanted, array.shape, data)


def _fits_packed(array: NDArray[Any], wanted: ElementType) -> bool:
    if not wanted.is_packed or wanted.is_float or array.dtype not in (np.int8, np.uint8):
        return False
    allowed = integer_range(wanted)
    return int(array.min(initial=0)) in allowed and int(array.max(initial=0)) in allowed


def _npy_array(tensor: Tensor) -> NDArray[Any]:
    """The array to save. Types that `.npy` has no name for become void, as under `numpy.save`."""
    element, array = tensor.element, tensor.array
    if element.bits % 8 and not element.is_packed:
        raise UsageError(f"a .npy file cannot hold {element} elements; write a .bin file")
    if array.dtype.type.__module__ == "numpy" and (
        element.is_packed or ElementType.of(array.dtype).bits == element.bits
    ):
        return array
    flat = np.ascontiguousarray(array).reshape(-1)
    return flat.view(f"V{element.byte_length(1)}").reshape(tensor.shape)
