"""A bundle as Python users see it. Reading one needs no IREE, and executes nothing."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from iree_replay.bundle import reader
from iree_replay.bundle.frames import ScopeKey
from iree_replay.bundle.reader import BundleReader, Occurrences
from iree_replay.bundle.records import Stored, TensorRef
from iree_replay.bundle.statistics import summarize
from iree_replay.drift import summary
from iree_replay.drift.contents import Statistics
from iree_replay.drift.findings import HealthReport, Side
from iree_replay.drift.health import health_of
from iree_replay.drift.places import side_of
from iree_replay.drift.tolerance import Ran
from iree_replay.values.tensor import Opaque, Scalar, Tensor


class RecordedTensor:
    """A tensor whose bytes are read when they are asked for."""

    def __init__(self, ref: TensorRef, load: Callable[[], Tensor]) -> None:
        self._ref, self._load = ref, load

    @property
    def type(self) -> str:
        """As IREE spells it, such as `2x3xf32`."""
        return self._ref.type

    @property
    def shape(self) -> tuple[int, ...]:
        return self._ref.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._ref.element.dtype

    @functools.cached_property
    def statistics(self) -> Statistics:
        """Also there where the capture level kept no bytes."""
        found = self._ref.statistics
        return summary.brief(found if found.sketch else summarize(self._load(), detailed=True))

    def numpy(self) -> NDArray[Any]:
        """The elements, with packed ones unpacked to a byte each."""
        return self._load().array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<RecordedTensor {self.type}>"


@dataclass(frozen=True, eq=False)
class Dispatch:
    """One execution of a kernel. `operands` and `results` are None where they were not traced."""

    id: int
    name: str
    location: str | None
    scope: str
    context: int
    call: int | None
    site: int
    occurrence: int
    operands: tuple[RecordedTensor, ...] | None
    results: tuple[RecordedTensor, ...] | None
    _ran: Ran = field(repr=False)


@dataclass(frozen=True, eq=False)
class Scope:
    """An `init`, a call (`execute`) or a `deinit`.

    Each value is a RecordedTensor, a number, a list of values, or None.
    """

    scope: str
    context: int
    call: int | None
    label: str
    function: str
    arguments: list[Any]
    results: list[Any]
    # By position, what the call left in each argument that it changed.
    changed_arguments: dict[int, Any]
    # The ids of its dispatches.
    dispatches: range
    # None if it never finished.
    seconds: float | None
    error: str | None


class Bundle:
    """Made by `open_bundle`."""

    def __init__(self, bundle: BundleReader) -> None:
        self._bundle = bundle
        description = bundle.header.description
        self.title, self.notes, self.labels = (
            description.title,
            description.notes,
            description.labels,
        )
        # complete, failed, crashed, timeout, interrupted or cut.
        self.status: str = bundle.ending.status if bundle.ending else "cut"
        self.damage = tuple(bundle.damage)
        self.environment: Side = side_of(bundle, str(bundle.path))
        self.dispatches: Sequence[Dispatch] = _Dispatches(bundle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._bundle.close()

    @functools.cached_property
    def scopes(self) -> list[Scope]:
        """In the order they started, with the results and times of the untraced build."""
        traced = {scope.identity: scope for scope in self._bundle.traced}
        return [self._scope(each, traced.get(each.identity)) for each in self._bundle.judged]

    @functools.cached_property
    def calls(self) -> list[Scope]:
        return [scope for scope in self.scopes if scope.call is not None]

    @functools.cached_property
    def health(self) -> list[HealthReport]:
        return health_of(self._bundle, "recorded")

    def _scope(self, scope: reader.Scope, traced: reader.Scope | None) -> Scope:
        begin, end = scope.begin, scope.end
        return Scope(
            scope.key.stage,
            scope.key.context,
            scope.call,
            begin.label,
            begin.function,
            list(map(self._value, begin.arguments)),
            list(map(self._value, end.results if end else ())),
            {change.argument: self._value(change.value) for change in (end.changes if end else ())},
            range(traced.first_id, traced.first_id + traced.dispatch_count) if traced else range(0),
            end.seconds if end else None,
            end.error if end else None,
        )

    def _value(self, stored: Stored) -> Any:
        if isinstance(stored, TensorRef):
            return RecordedTensor(stored, functools.partial(self._bundle.tensor, stored))
        if isinstance(stored, tuple):
            return list(map(self._value, stored))
        if isinstance(stored, Opaque):
            return stored.description
        return stored.value if isinstance(stored, Scalar) else None


def open_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Opens a bundle for reading. Nothing is decoded before it is asked for."""
    return Bundle(BundleReader(Path(path)))


def public_dispatch(
    ordinal: int,
    name: str,
    location: str | None,
    key: ScopeKey,
    occurrence: int,
    ran: Ran,
    load: Callable[[TensorRef], Tensor],
) -> Dispatch:
    operands, results = (
        None if refs is None else tuple(RecordedTensor(r, functools.partial(load, r)) for r in refs)
        for refs in (ran.record.operands, ran.record.results)
    )
    call = key.number if key.stage == "execute" else None
    place = key.stage, key.context, call, ran.record.site, occurrence
    return Dispatch(ordinal, name, location, *place, operands, results, ran)


class _Dispatches(Sequence[Dispatch]):
    def __init__(self, bundle: BundleReader) -> None:
        self._bundle = bundle

    def __len__(self) -> int:
        return self._bundle.dispatch_count

    def __iter__(self) -> Iterator[Dispatch]:
        occurrences = Occurrences()
        for scope in self._bundle.traced:
            for execution in self._bundle.executions(scope):
                yield self._public(execution, occurrences.next(execution))

    @overload
    def __getitem__(self, index: int) -> Dispatch: ...

    @overload
    def __getitem__(self, index: slice) -> list[Dispatch]: ...

    def __getitem__(self, index: int | slice) -> Dispatch | list[Dispatch]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        execution = self._bundle.execution(range(len(self))[index])
        return self._public(execution, summary.occurrence_of(self._bundle, execution))

    def _public(self, each: reader.Execution, occurrence: int) -> Dispatch:
        place = each.id, each.name, each.location, each.scope.key, occurrence
        return public_dispatch(*place, each, self._bundle.tensor)
