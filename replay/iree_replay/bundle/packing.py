"""Records to and from msgpack. Decoding checks each value against its field's annotation."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import msgpack

from iree_replay.bundle import records
from iree_replay.errors import DamagedBundleError, UsageError
from iree_replay.values.elements import ElementType
from iree_replay.values.tensor import MAX_NESTING, Opaque, Scalar

T = TypeVar("T")
_Decoder = Callable[[Any], Any]

_METADATA = {kind.TAG: kind for kind in typing.get_args(records.Metadata)}
# Stands in for the recursive alias while annotations are resolved.
_Stored = typing.NewType("_Stored", object)


def pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(value, default=_fields, unicode_errors="backslashreplace")
    return packed


def pack_metadata(record: records.Metadata) -> bytes:
    return pack({"record": record.TAG, **_fields(record)})


def unpack(kind: type[T], data: bytes | memoryview) -> T:
    decoded: T = _decode(_decoder(kind), data)
    return decoded


def unpack_metadata(data: bytes | memoryview) -> records.Metadata:
    record: records.Metadata = _decode(_metadata, data)
    return record


def _decode(decoder: _Decoder, data: bytes | memoryview) -> Any:
    try:
        return decoder(msgpack.unpackb(data))
    except (ValueError, TypeError, UsageError, msgpack.UnpackException) as error:
        raise DamagedBundleError(f"a record is malformed: {str(error)[:200]}") from None


def _fields(value: Any) -> Any:
    if isinstance(value, ElementType):
        return value.code
    return {
        name: item
        for name, default in _defaults(type(value))  # type: ignore[arg-type]
        if (item := getattr(value, name)) is not default and item != default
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
    return ElementType(value)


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
        return _decoder(records.TensorRef)(value)
    if "value" in value:
        return _scalar(value)
    return Opaque(_exactly(str, value.get("description", "a value of a newer kind")))


@functools.cache
def _decoder(kind: Any) -> _Decoder:
    special: dict[Any, _Decoder] = {_Stored: _stored, float: _float, ElementType: _element}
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
        return lambda value: arguments[arguments.index(value)]
    if not dataclasses.is_dataclass(kind):
        return functools.partial(_exactly, kind)
    hints = typing.get_type_hints(kind, localns={"Stored": _Stored})
    fields = {field.name: _decoder(hints[field.name]) for field in dataclasses.fields(kind)}
    return lambda value: typing.cast(type, kind)(
        **{key: fields[key](item) for key, item in _exactly(dict, value).items() if key in fields}
    )
