"""`Recorder`: recording from Python, in the caller's own process."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from numpy.typing import ArrayLike

from iree_replay.bundle.frames import ScopeKey
from iree_replay.bundle.records import TensorRef
from iree_replay.errors import UsageError, WriteError
from iree_replay.options import (
    Build,
    Capture,
    Description,
    Keeping,
    Level,
    ParameterPolicy,
    by_scope,
    several,
)
from iree_replay.runtime import devices, transfer
from iree_replay.runtime.parameters import load_weights
from iree_replay.values.tensor import Tensor
from iree_replay.workflows.arguments import DeviceValue, from_result, to_arguments, to_tensor
from iree_replay.workflows.assembly import Traced
from iree_replay.workflows.environment import new_header
from iree_replay.workflows.live import Entry, Linked, Live
from iree_replay.workflows.passes import snapshot
from iree_replay.workflows.reading import Dispatch, public_dispatch
from iree_replay.workflows.recording import Recording
from iree_replay.workflows.session import Session


class Recorder:
    """Loads programs onto a device, and writes all that they do into one bundle.

    Calls run the traced build. Closing repeats them on the untraced build, whose results are
    the ones that later comparisons judge.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: Any = "local-task",
        *,
        capture: Level = "full",
        kernels: str | Sequence[str] = (),
        dispatches: str | Sequence[str] = (),
        calls: str | Sequence[str] = (),
        trace_operands: bool = False,
        parameter_policy: ParameterPolicy = "embed",
        on_dispatch: Callable[[Dispatch], object] | None = None,
        compiler: str | os.PathLike[str] | None = None,
        title: str = "",
        notes: str = "",
        labels: str | Sequence[str] = (),
        unbuffered: bool = False,
        force: bool = False,
    ) -> None:
        """`device` is a URI or an `iree.runtime.HalDevice`. The rest are `record`'s options."""
        wanted = Capture.parse(capture, kernels, dispatches, calls, trace_operands)
        if capture == "stats" and not (wanted.filtered or unbuffered or on_dispatch):
            wanted = dataclasses.replace(wanted, grouped=True)
        keeping = Keeping(wanted, Description(title, notes, several(labels)), parameter_policy)
        self._device = (
            devices.open_device(device) if isinstance(device, str) else devices.adopt(device)
        )
        header = new_header(wanted, keeping.description, unbuffered=unbuffered)
        self._recording = Recording(Path(path), header, force=force)
        self._build = Build(compiler=None if compiler is None else os.fspath(compiler))
        relay = _Relay(self._recording, on_dispatch) if on_dispatch else None
        self._live = Live(self._recording, self._device, self._build, parameter_policy, relay)
        self._labels = threading.local()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # An error in the caller's own code leaves the calls before it as good as ever.
        sound = isinstance(error, Exception) and not isinstance(error, WriteError)
        if error is None or (sound and self._recording.called):
            self.close()
        elif not self._closed:
            self._closed = True
            self._recording.finish(error)

    def load(
        self,
        program: Any,
        *,
        parameters: Mapping[str, Any] | None = None,
        compile_flags: str | Sequence[str] = (),
        source: Any = None,
    ) -> Model:
        """Compiles a program and runs its initializers, in a context of its own.

        A program is a path, MLIR text, bytes or an `iree.compiler.ir.Module`. A list of them is
        linked, each importing from those before it. `source` is that of a compiled program.
        `parameters` gives each scope a file, a mapping of arrays, or a `ParameterIndex`.
        """
        self._check_open()
        weights = [load_weights(scope, each) for scope, each in by_scope(parameters).items()]
        build = dataclasses.replace(self._build, flags=several(compile_flags))
        uri, capture = self._device.info.uri, self._recording.header.capture
        linked = Linked.build(_listed(program), _listed(source), uri, build, capture, alone=False)
        linked.weights += weights
        return Model(self, linked, self._live.start(linked))

    def to_device(self, array: ArrayLike, *, raw: bool = False) -> DeviceValue:
        """For an argument that calls change in place. With `raw`, it is a `!hal.buffer`."""
        tensor = to_tensor(array)
        tensor = dataclasses.replace(tensor, container="hal.buffer") if raw else tensor
        return DeviceValue(self._device, transfer.upload(self._device, tensor))

    @contextlib.contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Labels this thread's calls. Nested names are joined, as in `decode/step`."""
        outer = self._label
        self._labels.name = f"{outer}/{name}" if outer else str(name)
        try:
            yield
        finally:
            self._labels.name = outer

    def close(self) -> None:
        """Runs the untraced pass and finishes the bundle."""
        if not self._closed:
            self._closed = True
            with self._recording:
                self._live.complete()

    @property
    def _label(self) -> str:
        return getattr(self._labels, "name", "")

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("the recording has ended; load and call inside its `with` block")


class Model:
    """A loaded program. Its functions are `model.main`, or `model["main$async"]`.

    A function returns None, one value, or a tuple. Its fences, if it has any, are supplied.
    """

    def __init__(self, recorder: Recorder, linked: Linked, session: Session) -> None:
        self._recorder, self._linked, self._session = recorder, linked, session
        self._entry = functools.cache(linked.entry)
        self._lock = threading.RLock()

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._call, self._entry(name))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        try:
            return self[name]
        except UsageError as error:
            raise _NoFunctionError(str(error)) from None

    def __dir__(self) -> list[str]:
        return self._linked.function_names

    def _call(self, entry: Entry, *values: object) -> Any:
        self._recorder._check_open()
        device, signature = self._session.device, entry.signature
        arguments = to_arguments(device, signature, values)
        with self._lock:
            call = self._session.call(
                entry.module, signature.name, arguments, self._recorder._label
            )
        results = tuple(from_result(device, native) for native in call.results)
        return results[0] if len(results) == 1 else results or None


class _NoFunctionError(UsageError, AttributeError):
    """So that `hasattr` works on a model."""


class _Relay:
    """Hands each dispatch to the user's callback."""

    def __init__(self, recording: Recording, callback: Callable[[Dispatch], object]) -> None:
        self._recording, self._callback = recording, callback
        self._counts: dict[int, tuple[ScopeKey, collections.Counter[int]]] = {}

    def __call__(self, ordinal: int, scope: ScopeKey, traced: Traced) -> None:
        if scope.context not in self._counts or self._counts[scope.context][0] != scope:
            self._counts[scope.context] = scope, collections.Counter()
        counts, record = self._counts[scope.context][1], traced.record
        counts[record.site] += 1
        held = dict(zip(record.results or (), traced.results, strict=False))

        def load(ref: TensorRef) -> Tensor:
            if ref in held:
                # The writer may not have stored these bytes yet, so the callback gets its own.
                return dataclasses.replace(held[ref], data=held[ref].data.copy())
            with snapshot(self._recording.journal) as bundle:
                return bundle.tensor(ref)

        place = ordinal, traced.name, traced.location, scope, counts[record.site] - 1
        self._callback(public_dispatch(*place, traced, load))


def _listed(programs: object) -> list[object]:
    if isinstance(programs, list | tuple):
        return list(programs)
    return [] if programs is None else [programs]
