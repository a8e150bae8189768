"""What records need of each other. Checking, salvaging and copying all follow these links."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np

from iree_replay.bundle import frames
from iree_replay.bundle import records as r
from iree_replay.bundle.frames import Kind, ScopeKey
from iree_replay.bundle.index import Index
from iree_replay.bundle.reader import BundleReader

SCOPE_KINDS = (Kind.BEGIN, Kind.DISPATCHES, Kind.END)


def embedded_by(record: r.Metadata) -> Iterator[tuple[r.Digest, int | None]]:
    """The blobs that must be in the file itself, with their lengths where the record gives one."""
    if isinstance(record, r.Program):
        digests = record.source, record.flow, record.outline, *(b.digest for b in record.binaries)
        yield from ((digest, None) for digest in digests if digest is not None)
    elif isinstance(record, r.Parameters) and record.embedded:
        yield from ((e.digest, e.length) for e in record.entries if e.digest is not None)


def kept_by(record: r.Metadata | r.Begin | r.Dispatch | r.End) -> Iterator[r.TensorRef]:
    """The tensors whose bytes must be in the file, or be those of a referenced weight."""
    values: tuple[r.Stored, ...] = ()
    match record:
        case r.Expectation():
            values = record.values
        case r.Begin():
            values = record.arguments
        case r.Dispatch():
            values = (*(record.operands or ()), *(record.results or ()))
        case r.End():
            values = (*record.results, *(change.value for change in record.changes))
    return (ref for ref in r.tensors_in(values) if ref.kept)


def check_owners(reader: BundleReader, key: ScopeKey, begin: r.Begin) -> None:
    """Raises unless the context, programs and parameters of a scope have their records."""
    reader.context(key.context)
    for program in begin.programs:
        reader.program(program)
    for parameters in begin.parameters:
        reader.weights(parameters)


def misshapen_scopes(index: Index) -> dict[int, ScopeKey]:
    """By ordinal, the scopes that are not one begin, any batches, then at most one end."""
    rows = np.frombuffer(index.rows, frames.ROW)
    rows = rows[np.isin(rows["kind"], SCOPE_KINDS)]
    keys: dict[int, ScopeKey | None] = {}
    latest: dict[int, int | None] = collections.defaultdict(lambda: None)
    misshapen = {}
    for kind, packed in zip(rows["kind"].tolist(), rows["key"].tolist(), strict=True):
        key, ordinal = ScopeKey.unpack(packed), int.from_bytes(packed[:4], "little")
        allowed = (None,) if kind == Kind.BEGIN else (Kind.BEGIN, Kind.DISPATCHES)
        first = keys.setdefault(ordinal, key)
        if (first != key or latest[ordinal] not in allowed) and (known := first or key):
            misshapen[ordinal] = known
        latest[ordinal] = kind
    return misshapen
