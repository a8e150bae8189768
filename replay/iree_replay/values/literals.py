"""The values of `--input` and `--expected_output`, as `iree-run-module` spells them.

`docs/inputs.md` has the grammar, and where this reading departs from that tool's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from iree_replay.errors import UsageError
from iree_replay.values import numerals
from iree_replay.values.elements import ElementType
from iree_replay.values.files import TensorFiles
from iree_replay.values.shapes import parse_type
from iree_replay.values.signature import Signature, Slot, fit_scalar
from iree_replay.values.tensor import Scalar, Tensor, Value, type_name

_Parsed: TypeAlias = Tensor | Scalar | None

_NOTHING = ("(null)", "(ignored)")
# `*8=ff` is one opaque byte, where `*8.npy` is a file.
_FILE = re.compile(r"[@+]|\*(?![0-9]+\s*(=|$))")
# Values beyond the last slot are still read, so that the error can say how many there are.
_NO_SLOT = Slot("ref")


def parse_inputs(texts: Sequence[str], signature: Signature) -> list[Value]:
    """A function's arguments, checked against its signature."""
    values = _parse_all(texts, signature.arguments, "input")
    signature.check_count(len(values))
    return [_fit_input(value, position, signature) for position, value in enumerate(values)]


def parse_expected(texts: Sequence[str], signature: Signature) -> list[Value]:
    """The expected results, then any expected arguments after the call. None is unchecked.

    A value of the wrong type is returned as it is, for the comparison to report.
    """
    slots = signature.results + signature.arguments
    values = _parse_all(texts, slots, "expected output")
    results = len(signature.results)
    if not results <= len(values) <= len(slots):
        raise UsageError(
            f"{signature.name} has {results} result{'s' * (results != 1)}, but got {len(values)} "
            f"expected output{'s' * (len(values) != 1)}; give one for each result, or (ignored), "
            f"then at most {len(signature.arguments)} for the arguments after the call"
        )
    return [_fit_expected(value, slot) for value, slot in zip(values, slots, strict=False)]


def _parse_all(texts: Sequence[str], slots: Sequence[Slot], role: str) -> list[_Parsed]:
    values: list[_Parsed] = []

    def next_slot() -> Slot:
        return slots[len(values)] if len(values) < len(slots) else _NO_SLOT

    with TensorFiles() as files:
        for text in texts:
            with _blaming(f"{role} {len(values)} ({numerals.clip(text)!r})"):
                for value in _parse(_unquote(text), next_slot, files):
                    values.append(value)
    return values


@contextlib.contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{culprit}: {error}") from error
    except MemoryError as error:
        raise UsageError(f"{culprit}: it does not fit in memory; check its shape") from error


def _unquote(text: str) -> str:
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] == '"' else text


def _parse(text: str, next_slot: Callable[[], Slot], files: TensorFiles) -> Iterator[_Parsed]:
    """The values in one flag. The slot is asked for anew, since `*f.npy` fills several."""
    if text in _NOTHING:
        yield None
    elif _is_bare_number(text, next_slot()):
        yield _bare_number(text, next_slot())
    elif text.startswith("&"):
        for tensor in _tensors(text[1:].lstrip(), next_slot, files):
            yield dataclasses.replace(tensor, container="hal.buffer")
    else:
        yield from _tensors(text, next_slot, files)


def _is_bare_number(text: str, slot: Slot) -> bool:
    # `0xf32` is 3890 to a scalar, and an empty tensor to anything else.
    empty_tensor = slot.type == "ref" and re.fullmatch("0x[bc]?f(16|32|64|128)", text)
    return numerals.is_number(text) and not empty_tensor


def _bare_number(word: str, slot: Slot) -> Tensor | Scalar:
    if slot.tensor is not None and not slot.tensor.shape:
        return numerals.parse_elements(word, slot.tensor.element, ())
    if slot.type in ("f32", "f64"):
        return numerals.parse_elements(word, ElementType.parse(slot.type), ())
    real = numerals.parse_real(word)
    if slot.type != "ref" and real.is_integer():
        return Scalar("i64", numerals.parse_integer(word))
    return Scalar("f64", real)


def _tensors(text: str, next_slot: Callable[[], Slot], files: TensorFiles) -> Iterator[Tensor]:
    if not text:
        raise UsageError("it is empty; write a value like 2x2xf32=1, 5 or @values.npy")
    if not _FILE.match(text):
        yield _typed_tensor(text, files)
        return
    with files.reading(text[1:], rewind=text[0] == "@") as file:
        if text[0] != "*":
            yield file.read_npy(_element_of(next_slot()))
        while text[0] == "*" and not file.at_end:
            yield file.read_npy(_element_of(next_slot()))


def _element_of(slot: Slot) -> ElementType | None:
    return slot.tensor.element if slot.tensor else None


def _typed_tensor(text: str, files: TensorFiles) -> Tensor:
    head, equals, contents = text.partition("=")
    if not equals and text.lower().endswith((".npy", ".npz", ".bin")):
        raise UsageError("a file needs an @, as in @values.npy or 2x3xf32=@values.bin")
    if not equals and "x" not in text and numerals.starts_with_number(text.lstrip("[")):
        raise UsageError("the numbers have no type; put it first, as in 2xf32=1 2")
    element, shape = parse_type(head)
    contents = contents.lstrip()
    if not contents.startswith(("@", "+")) or numerals.starts_with_number(contents):
        return numerals.parse_elements(contents, element, shape)

    with files.reading(contents[1:], rewind=contents[0] == "@") as file:
        if not file.holds_npy:
            return file.read_raw(element, shape)
        found = file.read_npy(element)
    if found.shape != shape or not element.same_storage(found.element):
        raise UsageError(
            f"the file holds a {found.type}, not a {type_name(element, shape)}; "
            "correct the type or leave it out"
        )
    return dataclasses.replace(found, element=element)


def _fit_input(value: _Parsed, position: int, signature: Signature) -> Value:
    slot = signature.arguments[position]
    with _blaming(f"input {position} of {signature.name}"):
        if slot.type != "ref":
            if value is None:
                raise UsageError(f"an {slot.type} cannot be null; give a number")
            return fit_scalar(value, slot.type)
        if isinstance(value, Scalar):
            example = slot.tensor or "2x2xf32"
            raise UsageError(f"expected a tensor, but got a bare number; write {example}=NUMBERS")
        if slot.tensor is not None and value is None:
            raise UsageError(f"a tensor cannot be null; give a {slot.tensor}")
        if slot.tensor is not None and value is not None and value.container != "view":
            raise UsageError(f"expected a {slot.tensor}, but got a bare buffer; drop the &")
    if value is not None:
        signature.check_tensor(position, value.element, value.shape)
    return value


def _fit_expected(value: _Parsed, slot: Slot) -> Value:
    if slot.type != "ref" and value is not None:
        with contextlib.suppress(UsageError):
            return fit_scalar(value, slot.type)
    if isinstance(value, Scalar):
        # An integer too large for its slot may be too large for an i64 as well.
        return Scalar("f64", float(value.value))
    return value
