"""Watching an application's own use of `iree.runtime`.

The application keeps its own modules, debug sink and results. Only an asynchronous call's fences
are ever replaced; see `relay.py`.
"""

from __future__ import annotations

import os
import shlex
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from iree_replay.patching import Patches
from iree_replay.runtime import devices, relay, transfer
from iree_replay.runtime.devices import Device
from iree_replay.runtime.machine import is_asynchronous
from iree_replay.runtime.native import binding, instance, rt
from iree_replay.runtime.parameters import Weights, entries_of
from iree_replay.runtime.relay import Turn
from iree_replay.runtime.transfer import Native


@dataclass
class Linking:
    """What one registration adds to a context."""

    # Those of its last HAL module: None if it has none, and empty if that was made unwatched.
    devices: list[Device] | None = None
    # Each compiled module's name and bytes.
    binaries: list[tuple[str, bytes]] = field(default_factory=list)
    weights: list[tuple[Weights, Path | None]] = field(default_factory=list)
    problem: str | None = None


class Follower(Protocol):
    """Follows one context."""

    def link(self, linking: Linking) -> Turn | None: ...

    def call(self, module: str, function: str, arguments: Sequence[Native]) -> Turn | None: ...

    def close(self) -> None: ...


class Observer(Protocol):
    def wants_events(self) -> bool: ...

    def guard(self) -> AbstractContextManager[None]:
        """Surrounds work of ours, whose failure must not reach the application."""

    def stop(self, error: BaseException) -> None: ...

    def follow(self) -> Follower: ...

    def missed_context(self) -> None:
        """A context was used that is older than the hooks."""


class _Facts:
    """What is known of native objects, which take neither attributes nor weak references."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, Any]] = {}
        self._lock = threading.RLock()

    def get(self, native: object, default: Any = None) -> Any:
        return self._known.get(id(native), (None, default))[1]

    def put(self, native: object, fact: object) -> None:
        with self._lock:
            # Holding an object keeps its id unique. Those that nobody else holds are let go.
            for key in list(self._known)[::-1]:
                if sys.getrefcount(self._known[key][0]) <= 2:
                    del self._known[key]
            self._known[id(native)] = native, fact


class Hooks:
    def __init__(self, observer: Observer) -> None:
        instance()
        self._observer, self._facts = observer, _Facts()
        self._followers: dict[int, tuple[int, Follower]] = {}
        self.flags = shlex.split(os.environ.get("IREE_PY_RUNTIME_FLAGS", ""))

    def install(self, patches: Patches) -> None:
        for owner, name, learn in (
            (binding, "parse_flags", self._flags),
            (binding, "create_hal_module", self._hal_module),
            (binding, "create_io_parameters_module", self._parameter_module),
            (rt.HalDriver, "create_default_device", self._default_device),
            (rt.HalDriver, "create_device", self._device_by_id),
            (rt.HalDriver, "create_device_by_uri", self._device_by_uri),
            (rt.ParameterIndex, "create_provider", self._provider),
        ):
            patches.wrap(owner, name, self._afterwards(learn))
        patches.wrap(rt.ParameterIndex, "load", self._load)
        patches.wrap(rt.SystemContext, "__init__", self._system_context)
        patches.wrap(rt.VmContext, "__init__", self._create)
        patches.wrap(rt.VmContext, "register_modules", self._register)
        patches.wrap(rt.VmContext, "invoke", self._invoke)

    def _afterwards(self, learn: Callable[..., None]) -> Callable[..., Any]:
        """`learn` gets the result, then the arguments under the bindings' own names."""

        def wrapper(original: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            with self._observer.guard():
                learn(result, *args, **kwargs)
            return result

        return wrapper

    def _flags(self, _: None, *flags: str) -> None:
        self.flags += flags

    def _default_device(self, hal: Any, driver: Any, allocators: Any = None) -> None:
        added = [f"--device_allocator={each}" for each in allocators or ()]
        self.flags += [flag for flag in added if flag not in self.flags]

    def _device_by_uri(
        self, hal: Any, driver: Any, device_uri: str, allocators: Any = None
    ) -> None:
        self._default_device(hal, driver, allocators)
        self._facts.put(hal, device_uri)

    def _device_by_id(
        self,
        hal: Any,
        driver: Any,
        device_id: Any = None,
        params: Any = None,
        allocators: Any = None,
        device_info: Any = None,
    ) -> None:
        self._default_device(hal, driver, allocators)
        wanted = device_info or device_id
        wanted = wanted["device_id"] if isinstance(wanted, dict) else wanted
        for each in driver.query_available_devices():
            if each["device_id"] == wanted and each["path"]:
                self._facts.put(hal, f"{devices.adopt(hal).info.uri}://{each['path']}")

    def _hal_module(
        self,
        module: Any,
        instance: Any,
        device: Any = None,
        devices: Any = None,
        debug_sink: Any = None,
    ) -> None:
        self._facts.put(module, list(devices or [device]))

    def _provider(self, provider: Any, index: Any, scope: str = "", *_: Any, **__: Any) -> None:
        self._facts.put(provider, (scope, index))

    def _parameter_module(self, module: Any, instance: Any, *providers: Any) -> None:
        self._facts.put(module, [self._facts.get(each) for each in providers])

    def _load(self, original: Any, index: Any, file_path: Any, *args: Any, **kwargs: Any) -> None:
        start = len(index)
        original(index, file_path, *args, **kwargs)
        with self._observer.guard():
            file = start, len(index), Path(file_path).absolute()
            self._facts.put(index, [*self._facts.get(index, ()), file])

    def _system_context(
        self, original: Any, context: Any, vm_modules: Any = None, config: Any = None
    ) -> None:
        # A Config may be older than the hooks, and knows the device of its HAL module.
        for module in config.default_vm_modules[:1] if isinstance(config, rt.Config) else ():
            if module.name == "hal" and self._facts.get(module) is None:
                self._facts.put(module, [config.device])
        original(context, vm_modules, config)

    def _create(self, original: Any, context: Any, instance: Any, modules: Any = None) -> None:
        if not self._observer.wants_events():
            return original(context, instance, modules)  # type: ignore[no-any-return]
        follower, turn = self._observer.follow(), None
        with self._observer.guard():
            # Its address being taken is the only sign that a context has gone.
            if gone := self._followers.pop(id(context), None):
                gone[1].close()
            turn = follower.link(self._linking(modules))
        self._run(turn, lambda: original(context, instance, modules))
        self._followers[id(context)] = context.context_id, follower

    def _register(self, original: Any, context: Any, modules: Any) -> None:
        turn = None
        if follower := self._follower(context):
            with self._observer.guard():
                turn = follower.link(self._linking(modules))
        self._run(turn, lambda: original(context, modules))

    def _invoke(
        self, original: Any, context: Any, function: Any, inputs: Any, outputs: Any
    ) -> None:
        turn = between = None
        typed = isinstance(function, rt.VmFunction) and transfer.is_list(inputs)
        if typed and (follower := self._follower(context)):
            with self._observer.guard():
                natives = transfer.unpack(inputs)
                fenced = is_asynchronous(function) and relay.ends_in_fences(natives)
                arguments = natives[:-2] if fenced else natives
                turn = follower.call(function.module_name, function.name, arguments)
                between = relay.Relay(turn, natives) if turn and fenced else None
        if between is None:
            return self._run(turn, lambda: original(context, function, inputs, outputs), outputs)
        between.invoke(lambda own: original(context, function, own, outputs), outputs)

    def _run(self, turn: Turn | None, work: Callable[[], None], outputs: Any = None) -> None:
        if turn is None:
            return work()
        try:
            turn.start()
            work()
        except Exception as error:
            turn.finish(None, error)
            raise
        except BaseException as error:  # Ctrl-C: there is no telling how far the call got.
            self._observer.stop(error)
            raise
        turn.finish(outputs, None)

    def _follower(self, context: Any) -> Follower | None:
        if not self._observer.wants_events():
            return None
        number, follower = self._followers.get(id(context), (None, None))
        if number == context.context_id:
            return follower
        with self._observer.guard():
            self._observer.missed_context()
        return None

    def _linking(self, modules: Any) -> Linking:
        linking = Linking()
        if not isinstance(modules, Sequence) or not all(
            isinstance(each, rt.VmModule) for each in modules
        ):
            return linking  # The bindings will refuse these.
        for module in modules:
            fact, blob = self._facts.get(module), module.stashed_flatbuffer_blob
            if blob is not None:
                linking.binaries.append((module.name, bytes(blob)))
            elif module.name == "hal":
                linking.devices = [devices.adopt(hal, self._facts.get(hal)) for hal in fact or ()]
            elif module.name != "io_parameters":
                linking.problem = f"its module {module.name!r} is written in Python or C"
            elif fact is None or None in fact:
                linking.problem = (
                    "its parameter provider is older than the capture; create it inside the block"
                )
            else:
                linking.weights = [each for pair in fact for each in self._weights(*pair)]
        return linking

    def _weights(self, scope: str, index: Any) -> Iterator[tuple[Weights, Path | None]]:
        """One set for each file, and for what lies between. The files may be gone by now."""
        entries, done = entries_of(index.items()), 0
        for start, stop, path in self._facts.get(index, ()):
            if start > done:
                yield Weights(scope, entries[done:start]), None
            yield Weights(scope, entries[start:stop]), path
            done = stop
        if done < len(entries) or not entries:
            yield Weights(scope, entries[done:]), None
