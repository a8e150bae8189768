"""Weights: listing what a file or an index holds, and offering them to a context."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from iree_replay.errors import UsageError, WriteError
from iree_replay.runtime.native import FAILURES, brief, instance, rt
from iree_replay.values.tensor import Bytes, Tensor

_FORMATS = ("irpa", "safetensors", "gguf")


@dataclass(frozen=True)
class Weight:
    """`read` gives its bytes, unless it repeats `splat`. `offset` is its place in its file."""

    key: str
    length: int
    read: Callable[[], Bytes] | None = None
    splat: bytes = b""
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Weights:
    scope: str
    entries: tuple[Weight, ...]
    path: Path | None = None


def load_weights(scope: str, source: object) -> Weights:
    """From a file, a mapping of names to arrays, or an `iree.runtime.ParameterIndex`."""
    if isinstance(source, rt.ParameterIndex):
        return Weights(scope, entries_of(source.items()))
    if isinstance(source, Mapping):
        arrays = {str(key): Tensor.from_array(value).data for key, value in source.items()}
        return Weights(scope, tuple(Weight(k, a.size, a.view) for k, a in arrays.items()))
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            f"the parameters of scope {scope!r} are a {type(source).__name__}; give a path, a "
            "mapping of names to arrays, or an iree.runtime.ParameterIndex"
        )
    path, index = Path(source).absolute(), rt.ParameterIndex()
    if not path.is_file():
        raise UsageError(f"there is no parameter file {source}; check the path")
    _load(index, path)
    return Weights(scope, entries_of(index.items(), path), path)


def entries_of(items: Iterable[tuple[str, Any]], path: Path | None = None) -> tuple[Weight, ...]:
    entries = []
    for key, entry in items:
        if entry.is_splat:
            entries.append(Weight(key, entry.length, splat=bytes(entry.splat_pattern)))
        else:
            read = functools.partial(_read, entry, path)
            entries.append(Weight(key, entry.length, read, offset=entry.file_storage[1]))
    return tuple(entries)


def parameter_module(sets: Sequence[Weights]) -> Any:
    indexes: dict[str, Any] = {}
    for weights in sets:
        _add(indexes.setdefault(weights.scope, rt.ParameterIndex()), weights)
    providers = [index.create_provider(scope=scope) for scope, index in indexes.items()]
    return rt.create_io_parameters_module(instance(), *providers)


def save_weights(weights: Weights, path: Path) -> None:
    """Writes an `.irpa` file."""
    index = rt.ParameterIndex()
    _add(index, weights)
    try:
        index.create_archive_file(str(path))
    except FAILURES as error:
        raise WriteError(f"cannot write {path}: {brief(error)}") from None


def _add(index: Any, weights: Weights) -> None:
    if weights.path is not None:
        _load(index, weights.path)
        return
    for entry in weights.entries:
        if entry.read is None:
            index.add_splat(entry.key, np.frombuffer(entry.splat, np.uint8), entry.length)
        else:
            index.add_buffer(entry.key, entry.read())


def _load(index: Any, path: Path) -> None:
    kind = path.suffix.lower().lstrip(".")
    if kind not in _FORMATS:
        raise UsageError(f"cannot tell the format of {path}; name it .irpa, .safetensors or .gguf")
    try:
        index.load(str(path), format=kind)
    except FAILURES as error:
        raise UsageError(f"cannot read the parameters in {path}: {brief(error)}") from None


def _read(entry: Any, path: Path | None) -> Bytes:
    handle, offset = entry.file_storage
    if path is None and handle.is_host_allocation:
        return np.frombuffer(entry.file_view, np.uint8)
    # Reading, unlike touching the mapping, leaves none of the file in this process's memory.
    return np.fromfile(path or f"/dev/fd/{handle.fd}", np.uint8, entry.length, offset=offset)
