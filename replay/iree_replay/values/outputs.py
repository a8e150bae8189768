"""`--output`: results printed as `iree-run-module` prints them, or written to files."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from iree_replay.errors import UsageError
from iree_replay.values.files import file_path, write_tensor
from iree_replay.values.tensor import Opaque, Scalar, Tensor, Value

# `iree-run-module` prints `[...]` for every row past the limit: megabytes, for a tall tensor.
_MAX_EMPTY_ROWS = 32


def check_outputs(specs: Sequence[str], result_count: int, *, force: bool) -> None:
    """Refuses, before the program runs, what `write_outputs` could not or should not do."""
    _check_count(specs, result_count)
    written: set[Path] = set()
    for spec in specs:
        path = _destination(spec)
        if path is None:
            continue
        try:
            _check_writable(path, may_exist=force or spec[0] == "+")
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from error
        if spec[0] == "@" and path.absolute() in written:
            raise UsageError(f"--output={spec} would erase an earlier result; append with +{path}")
        written.add(path.absolute())


def write_outputs(
    specs: Sequence[str], results: Sequence[Value], *, max_elements: int = 1024
) -> str:
    """Writes the results that go to files, and returns the lines for those to be printed."""
    _check_count(specs, len(results))
    printed = []
    for index, (spec, result) in enumerate(
        zip(specs or ["-"] * len(results), results, strict=True)
    ):
        if spec == "-":
            label = "" if specs else f"result[{index}]: "
            printed.append(f"{label}{format_value(result, max_elements)}\n")
        elif path := _destination(spec):
            tensor = result.as_tensor() if isinstance(result, Scalar) else result
            if not isinstance(tensor, Tensor):
                raise UsageError(
                    f"result {index} is not a tensor or a number, so {path} cannot hold it; "
                    "print it with --output=-"
                )
            write_tensor(path, tensor, append=spec[0] == "+")
    return "".join(printed)


def format_value(value: Value, max_elements: int) -> str:
    """What follows `result[0]: `. For a tensor that is two lines: its container, and its text."""
    match value:
        case None:
            return "(null)"
        case Scalar(type=kind, value=number):
            return f"{kind}={_real(number).lower() if kind in ('f32', 'f64') else number}"
        case Opaque(description=description):
            return f"{description}\n(no printer)"
        case Tensor():
            container = "hal.buffer_view" if value.container == "view" else value.container
            return f"{container}\n{value.type}={_contents(value, max_elements)}"
        case _:
            items = [f"[{i}]: {format_value(item, max_elements)}" for i, item in enumerate(value)]
            return "\n".join(["vm.list", *items]).replace("\n", "\n  ")


def _check_count(specs: Sequence[str], result_count: int) -> None:
    if specs and len(specs) != result_count:
        raise UsageError(
            f"the function has {result_count} result{'s' * (result_count != 1)}, but got "
            f"{len(specs)} --output; give one for each, and an empty --output= to skip one"
        )


def _destination(spec: str) -> Path | None:
    if spec in ("", "-"):
        return None
    if spec[0] not in "@+":
        raise UsageError(
            f"--output={spec} is not understood; use - to print, @FILE to write, +FILE to append, "
            "or nothing to skip"
        )
    path = file_path(spec[1:])
    if path.suffix.lower() == ".npz":
        raise UsageError(f"--output={spec} names an archive; write a .npy or .bin file")
    return path


def _check_writable(path: Path, *, may_exist: bool) -> None:
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}; create it")
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder; name a file in it")
    if path.is_file() and not may_exist:
        raise UsageError(f"{path} exists; overwrite it with --force, or choose another name")


def _contents(tensor: Tensor, max_elements: int) -> str:
    if tensor.element.bits % 8 and not tensor.element.is_packed:
        # Such elements straddle bytes, so only the bytes can be shown.
        tensor = Tensor.from_bytes(tensor.data)
    words = _words(tensor, min(max(max_elements, 0), tensor.size))
    shape = tensor.shape or (1,)
    *outer, width = shape[: shape.index(0) + 1] if 0 in shape else shape
    parts, empty_rows = [], 0
    for row, (opening, closing) in enumerate(_brackets(outer)):
        shown = words[row * width : (row + 1) * width]
        empty_rows += not shown
        if empty_rows > _MAX_EMPTY_ROWS:
            parts.append("...")
            break
        parts.append(f"{opening}{' '.join(shown)}{'...' * (len(shown) < width)}{closing}")
    return "".join(parts)


def _brackets(outer: list[int]) -> Iterator[tuple[str, str]]:
    """The brackets before and after each row, given every dimension but the last."""
    periods = [math.prod(outer[axis + 1 :]) for axis in range(len(outer))]
    for row in range(math.prod(outer)):
        yield (
            "[" * sum(row % period == 0 for period in periods),
            "]" * sum((row + 1) % period == 0 for period in periods),
        )


def _words(tensor: Tensor, count: int) -> list[str]:
    element = tensor.element
    head = Tensor(element, (count,), tensor.data[: element.byte_length(count)])
    if element.dtype == np.bool_:
        return ["01" if value else "00" for value in head.array]
    if element.is_float and not element.is_complex:
        with np.errstate(invalid="ignore"):  # Widening a signalling NaN warns.
            reals = head.array.astype(np.float64).tolist()
        # Several 8-bit types have a single NaN, whose sign bit means nothing.
        return [_real(value) if element.bits > 8 else f"{value:G}" for value in reals]
    if element.is_packed or (element.is_integer and element.bits in (8, 16, 32, 64)):
        return [str(value) for value in head.array.tolist()]
    return head.data.tobytes().hex(" ", element.byte_length(1)).upper().split()


def _real(value: float) -> str:
    # Python drops the sign of a NaN, where C prints it.
    return "-NAN" if math.isnan(value) and math.copysign(1, value) < 0 else f"{value:G}"
