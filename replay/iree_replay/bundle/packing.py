"""Records to and from msgpack. Decoding checks each value against its field's annotation."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import msgpack
import numpy as np

from iree_replay.bundle import records
from iree_replay.bundle.statistics import SKETCH_BUCKETS
from iree_replay.errors import DamagedBundleError, UsageError
from iree_replay.values.elements import ElementType, element_type
from iree_replay.values.tensor import MAX_NESTING, Opaque, Scalar

T = TypeVar("T")
_Decoder = Callable[[Any], Any]

# One byte of msgpack can become 70 of Python, so a limit on bytes alone would not do.
MAX_ITEMS = 1 << 21
MAX_OUTLINE_ITEMS = 1 << 23

_ARRAYS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_MAPS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_NEWER_VALUE = Opaque("a value of a newer kind")
_METADATA = {kind.TAG: kind for kind in typing.get_args(records.Metadata)}
# Stands in for the recursive alias while annotations are resolved.
_Stored = typing.NewType("_Stored", object)


def pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(value, default=_fields, unicode_errors="backslashreplace")
    return packed


def pack_metadata(record: records.Metadata) -> bytes:
    return pack({"record": record.TAG, **_fields(record)})


def unpack(kind: type[T], data: bytes | memoryview) -> T:
    decoded: T = _decode(
        _decoder(typing.cast(Any, kind)),
        data,
        MAX_OUTLINE_ITEMS if kind is records.Outline else MAX_ITEMS,
    )
    return decoded


@functools.lru_cache(maxsize=2)
def unpack_outline(data: bytes) -> records.Outline:
    """A recording, its replay and its build usually have the same one, and it is slow to decode."""
    return unpack(records.Outline, data)


def unpack_metadata(data: bytes | memoryview) -> records.Metadata:
    record: records.Metadata = _decode(_metadata, data, MAX_ITEMS)
    return record


def fits(data: bytes | memoryview, limit: int = MAX_ITEMS) -> bool:
    """Whether msgpack data has at most `limit` items. Builds none, and raises if it is cut."""
    unpacker = msgpack.Unpacker(max_buffer_size=max(1, len(data)))
    unpacker.feed(data)
    if len(data) <= limit:
        # msgpack makes room for an array before it sees whether the items are there.
        unpacker.skip()
        return True
    declared, seen = 1, 0
    while seen < declared <= limit:
        lead = data[unpacker.tell()]
        if lead in _ARRAYS:
            declared += unpacker.read_array_header()
        elif lead in _MAPS:
            declared += 2 * unpacker.read_map_header()
        else:
            unpacker.skip()
        seen += 1
    return declared <= limit


def _decode(decoder: _Decoder, data: bytes | memoryview, limit: int) -> Any:
    try:
        if not fits(data, limit):
            raise ValueError(f"it has more than {limit} items")
        return decoder(msgpack.unpackb(data))
    except MemoryError:
        raise UsageError(f"a record of {len(data)} bytes does not fit in memory here") from None
    except (ValueError, TypeError, IndexError, UsageError, msgpack.UnpackException) as error:
        why = str(error)[:200] or "it is not msgpack, or nests too deep"
        raise DamagedBundleError(f"a record is malformed: {why}") from None


def _fields(value: Any) -> Any:
    if isinstance(value, ElementType):
        return value.code
    if isinstance(value, np.generic):
        return value.item()
    return {
        name: item
        for name, default in _defaults(type(value))  # type: ignore[arg-type]
        if (item := getattr(value, name)) is not default
        and (default is dataclasses.MISSING or item != default)
    }


@functools.cache
def _defaults(kind: type) -> tuple[tuple[str, object], ...]:
    return tuple((field.name, field.default) for field in dataclasses.fields(kind))


def _metadata(value: Any) -> Any:
    tag = _exactly(str, _exactly(dict, value).get("record"))
    if tag in _METADATA:
        return _decoder(_METADATA[tag])(value)
    # A record that changes what others mean says so, and must not be passed over quietly.
    return records.Note(
        f"this version does not know the record {tag[:40]!r}; upgrade iree-replay to read it",
        incomplete=value.get("required") is True,
    )


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _float(value: Any) -> float:
    return float(value) if type(value) is int else _exactly(float, value)


def _element(value: Any) -> ElementType:
    if not 0 <= _exactly(int, value) < 1 << 32:
        raise ValueError(f"{value} is no element type")
    return element_type(value)


def _sketch(value: Any) -> bytes:
    sketch: bytes = _exactly(bytes, value)
    if len(sketch) not in (0, 8 * SKETCH_BUCKETS):
        raise ValueError(f"a sketch takes {8 * SKETCH_BUCKETS} bytes, not {len(sketch)}")
    return sketch


def _choice(choices: tuple[str, ...], value: Any) -> str:
    if _exactly(str, value) not in choices:
        raise ValueError(f"{value[:40]!r} is none of {', '.join(choices)}")
    return choices[choices.index(value)]


def _scalar(value: dict[str, Any]) -> Scalar:
    kind = _exactly(str, value.get("type"))
    if kind in ("f32", "f64"):
        return Scalar(typing.cast(Any, kind), _float(value["value"]))
    if kind in ("i32", "i64"):
        half = 1 << (int(kind[1:]) - 1)
        if -half <= _exactly(int, value["value"]) < half:
            return Scalar(typing.cast(Any, kind), value["value"])
    raise ValueError("a scalar does not fit its type")


def _stored(value: Any, depth: int = 0) -> Any:
    if value is None:
        return None
    if type(value) is list:
        if depth >= MAX_NESTING:
            raise ValueError(f"lists nest more than {MAX_NESTING} deep")
        return tuple(_stored(item, depth + 1) for item in value)
    if "digest" in _exactly(dict, value):
        return _tensor(value)
    if "value" in value:
        return _scalar(value)
    return Opaque(_exactly(str, value["description"])) if "description" in value else _NEWER_VALUE


def _tensor(value: Any) -> Any:
    """A tensor is named again at each use, and by both runs. They share one object."""
    packed = msgpack.packb(value)
    return _shared(packed) if len(packed) < 1024 else _record_decoder(records.TensorRef)(value)


@functools.lru_cache(maxsize=4096)
def _shared(packed: bytes) -> Any:
    return _record_decoder(records.TensorRef)(msgpack.unpackb(packed))


@functools.cache
def _decoder(kind: Any) -> _Decoder:
    special: dict[Any, _Decoder] = {
        _Stored: _stored,
        float: _float,
        ElementType: _element,
        records.TensorRef: _tensor,
    }
    if kind in special:
        return special[kind]
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple:
        item = _decoder(arguments[0])
        return lambda value: tuple(map(item, _exactly(list, value)))
    if origin in (types.UnionType, typing.Union):
        present = _decoder(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is typing.Literal:
        return functools.partial(_choice, arguments)
    if dataclasses.is_dataclass(kind):
        return _record_decoder(typing.cast(Any, kind))
    return functools.partial(_exactly, kind)


@functools.cache
def _record_decoder(kind: Any) -> _Decoder:
    hints = typing.get_type_hints(kind, localns={"Stored": _Stored})
    fields = {field.name: _decoder(hints[field.name]) for field in dataclasses.fields(kind)}
    if "sketch" in fields:
        fields["sketch"], hints["sketch"] = _sketch, None

    def decode(value: Any) -> Any:
        known = {}
        for key, item in _exactly(dict, value).items():
            if key in fields:
                known[key] = item if type(item) is hints[key] else fields[key](item)
        return kind(**known)

    return decode
