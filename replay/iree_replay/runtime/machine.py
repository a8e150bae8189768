"""One VM context on one device."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from iree_replay.errors import DeviceError, ProgramError, UsageError
from iree_replay.runtime import transfer
from iree_replay.runtime.devices import Device
from iree_replay.runtime.native import FAILURES, brief, instance, rt
from iree_replay.runtime.parameters import Weights, parameter_module
from iree_replay.runtime.transfer import Native
from iree_replay.values.signature import Signature, Slot, SlotType
from iree_replay.values.tensor import Tensor

OnTrace: TypeAlias = Callable[[str, list[Tensor]], None]

_SLOTS: dict[str, SlotType] = {"i": "i32", "I": "i64", "f": "f32", "F": "f64"}
# What a module that does not suit the runtime or the device says as it is registered.
_MISFITS = re.compile(
    r"INCOMPATIBLE|version mismatch|is not registered on the context|required import"
    r"|not found or unavailable|HAL device .* not found|resolving module .* imports"
)


class Loaded:
    """A parsed binary. Its functions are valid only while it lives."""

    def __init__(self, binary: bytes, file_name: str = "the module") -> None:
        try:
            self.module = rt.VmModule.copy_buffer(instance(), binary)
        except FAILURES as error:
            raise DeviceError(
                f"this runtime cannot load {file_name}: {brief(error)}. Compile it with a "
                "compiler of the runtime's version"
            ) from None
        self.name: str = self.module.name

    @property
    def function_names(self) -> list[str]:
        return [name for name in self.module.function_names if not name.startswith("__")]

    def signature(self, name: str) -> Signature:
        if name not in self.function_names:
            raise UsageError(
                f"the module has no function {name!r}; it has "
                f"{', '.join(self.function_names[:20]) or 'none'}"
            )
        function = self.module.lookup_function(name)
        # The calling convention, such as `0rr_r`, shows nowhere else.
        match = re.search(r"\(0(\w*?)_(\w*)\)", repr(function))
        arguments, results = (
            tuple(Slot(_SLOTS.get(code, "ref")) for code in codes if code != "v")
            for codes in (match.groups() if match else ("", ""))
        )
        asynchronous = is_asynchronous(function)
        return Signature(name, arguments[:-2] if asynchronous else arguments, results, asynchronous)

    def tensor_types(self, name: str) -> list[str]:
        """Those that a function takes and returns, where the binary tells."""
        declaration = self.module.lookup_function(name).reflection.get("iree.abi.declaration", "")
        return re.findall(r"tensor<[^>]*>", declaration)


def is_asynchronous(function: Any) -> bool:
    model = function.reflection.get("iree.abi.model")
    return bool(model == "coarse-fences" or function.name.endswith("$async"))


class _Sink:
    """IREE turns any exception of a sink into a RuntimeError, so this keeps the original."""

    def __init__(self, on_trace: OnTrace) -> None:
        self._on_trace = on_trace
        self._raised: BaseException | None = None

    def __call__(self, key: str, views: Sequence[Any]) -> None:
        try:
            self._on_trace(key, [transfer.traced_tensor(view) for view in views])
        except BaseException as error:
            self._raised = error
            raise

    def reraise(self) -> None:
        raised, self._raised = self._raised, None
        if raised is not None:
            raise raised


class Machine:
    def __init__(self, device: Device, on_trace: OnTrace | None = None) -> None:
        """`on_trace` must not refer to this machine: the bindings would never free that cycle."""
        self.device = device
        # How long the last call took, without the work of recording it.
        self.seconds = 0.0
        self._sink = _Sink(on_trace or _ignore)
        # With no sink at all, a program's own traces would go to the terminal.
        sink = rt.HalModuleDebugSink(self._sink)
        self._context = rt.VmContext(instance())
        self._context.register_modules(
            [rt.create_hal_module(instance(), device.hal, debug_sink=sink)]
        )
        self._modules: dict[str, Loaded] = {}
        self._functions: dict[tuple[str, str], tuple[Any, bool]] = {}

    def register(self, modules: Sequence[Loaded], weights: Sequence[Weights] = ()) -> None:
        """Links the modules, which runs their initializers."""
        parameters = [parameter_module(weights)] if weights else []
        try:
            self._context.register_modules([*parameters, *(each.module for each in modules)])
        except FAILURES as error:
            self._sink.reraise()
            reason = brief(error)
            if "io_parameters" in reason and "NOT_FOUND" in reason:
                raise UsageError(
                    f"the program lacks a weight ({reason}); give --parameters=SCOPE=FILE"
                ) from None
            if _MISFITS.search(reason):
                raise DeviceError(
                    f"the module does not load on {self.device.info.uri}: {reason[:300]}. Compile "
                    "it for this device and runtime, and list the modules it imports before it"
                ) from None
            raise ProgramError(f"the program failed to initialize: {reason}") from None
        self._modules |= {each.name: each for each in modules}
        self._functions.clear()

    def invoke(self, module: str, name: str, arguments: Sequence[Native]) -> list[Native]:
        """Supplies the fences of an asynchronous function, and waits for it."""
        function, asynchronous = self._functions.get((module, name)) or self._find(module, name)
        fences = []
        if asynchronous:
            fences = [rt.HalFence(0), rt.HalFence.create_at(self.device.hal.create_semaphore(0), 1)]
        inputs, outputs = transfer.pack([*arguments, *fences]), rt.VmVariantList(1)
        start = time.perf_counter()
        try:
            self._context.invoke(function, inputs, outputs)
            if fences:
                fences[1].wait()
        except FAILURES as error:
            self._sink.reraise()
            raise ProgramError(brief(error)) from None
        finally:
            self.seconds = time.perf_counter() - start
        return transfer.unpack(outputs)

    def _find(self, module: str, name: str) -> tuple[Any, bool]:
        if module not in self._modules:
            raise UsageError(f"the context has no module {module!r}")
        asynchronous = self._modules[module].signature(name).asynchronous
        found = self._modules[module].module.lookup_function(name), asynchronous
        return self._functions.setdefault((module, name), found)


def _ignore(key: str, tensors: list[Tensor]) -> None:
    """Stands in where there is no sink."""
