"""From a program's text to the binaries that recording needs.

The modules that edit IR are imported only on a cache miss: loading MLIR takes a while.
"""

from __future__ import annotations

import concurrent.futures
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from iree_replay.bundle import packing
from iree_replay.bundle.frames import digest_of
from iree_replay.bundle.records import Outline, Variant
from iree_replay.bundle.traces import token_of
from iree_replay.compiler import binaries, cache, targets
from iree_replay.compiler.flags import name_of
from iree_replay.compiler.tool import Compiler, installed_package
from iree_replay.errors import CompileError
from iree_replay.options import Capture

_TO_FLOW = ("--compile-to=flow", "--mlir-print-debuginfo")
FROM_FLOW = "--compile-from=flow"
_NO_REUSE = "--iree-hal-memoization=false"
_MORE_STACK = "--iree-llvmcpu-stack-allocation-limit=65536"
_TRIVIAL = b"func.func @f(%x: tensor<2xf32>) -> tensor<2xf32> { return %x : tensor<2xf32> }"


@dataclass
class Module:
    """One VM module in memory, with all that is known of how it was made."""

    file_name: str
    backend: str
    binaries: dict[Variant, bytes] = field(default_factory=dict)
    source: bytes | None = None
    flow: bytes | None = None
    outline: Outline | None = None
    flags: tuple[str, ...] = ()
    target_flags: tuple[str, ...] = ()
    compiler: str = ""
    custom_compiler: bool = False
    # Whether it comes from a bundle as it is, with flags that nobody here has vouched for.
    stored: bool = False
    # What the user should know about the way it was built.
    notes: list[str] = field(default_factory=list)

    @staticmethod
    def of_binary(file_name: str, binary: bytes) -> Module:
        variant: Variant = "traced" if binaries.has_traces(binary) else "untraced"
        return Module(file_name, binaries.needs_of(binary).backend, {variant: binary})


class Builder:
    """Compiles for one device with one compiler and one set of flags."""

    def __init__(
        self, compiler: Compiler, uri: str, flags: Sequence[str], *, portable: bool = False
    ) -> None:
        self.compiler, self._uri, self._flags = compiler, uri, tuple(flags)
        self.target = targets.choose(uri, flags, portable=portable)

    def from_source(
        self,
        file_name: str,
        source: bytes,
        capture: Capture,
        *,
        untraced: bytes | None = None,
        linked: bool = False,
    ) -> Module:
        """Builds both variants side by side, or only the traced one if `untraced` is given."""
        source = _as_text(source) if source.startswith(b"ML\xefR") else source
        try:
            return self._both(file_name, source, capture, untraced, linked)
        except CompileError as error:
            # A host with wide vectors can outgrow the compiler's limit. The user did not ask
            # for that host, and a worker's stack is twice the higher limit.
            ours = targets.HOST in self.target.added
            given = name_of(_MORE_STACK) in map(name_of, self._flags)
            if not ours or given or "exceeded stack allocation limit" not in str(error):
                raise
        again = Builder(self.compiler, self._uri, (*self._flags, _MORE_STACK))
        return again._both(file_name, source, capture, untraced, linked)

    def _both(
        self, file_name: str, source: bytes, capture: Capture, untraced: bytes | None, linked: bool
    ) -> Module:
        flags, module = self.target.flags, self._module(file_name, source)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            plain = pool.submit(lambda: untraced or self.compiler.compile(source, file_name, flags))
            module.flow = self.compiler.compile(source, file_name, [*flags, *_TO_FLOW])
            self._trace(module, module.flow, capture, linked)
            module.binaries["untraced"] = plain.result()
        return module

    def from_flow(self, file_name: str, flow: bytes, capture: Capture, *, linked: bool) -> Module:
        from iree_replay.compiler.isolate import retarget

        module = self._module(file_name, None)
        module.flow = flow = retarget(flow, self._device())
        module.binaries["untraced"] = self._edited(flow, "untraced", lambda: flow)
        self._trace(module, flow, capture, linked)
        return module

    def traced(self, flow: bytes, capture: Capture, *, linked: bool, poison: bool = False) -> bytes:
        linked = linked and bool(capture.dispatches)  # Otherwise it only splits the cache.

        def make() -> bytes:
            from iree_replay.compiler.instrument import instrument

            return instrument(
                flow, token_of(digest_of(flow)), capture, linked=linked, poison=poison
            )

        return self._edited(flow, (capture, linked, poison), make)

    def alone(self, flow: bytes, functions: Mapping[str, int], widen: str | None = None) -> bytes:
        """A binary with one function for each of these sites; see `isolate`."""

        def make() -> bytes:
            from iree_replay.compiler.isolate import isolate

            return isolate(flow, functions, self._device(), widen)

        return self._edited(flow, (sorted(functions.items()), widen), make)

    def _module(self, file_name: str, source: bytes | None) -> Module:
        module = Module(file_name, self.target.backend, source=source, flags=self._flags)
        module.target_flags = self.target.added
        module.compiler, module.custom_compiler = self.compiler.version, self.compiler.custom
        if self.target.skipped:
            module.notes.append(
                f"for other targets, so not applied: {' '.join(self.target.skipped)}"
            )
        return module

    def _trace(self, module: Module, flow: bytes, capture: Capture, linked: bool) -> None:
        """A program that cannot be traced is still worth recording, so this only leaves a note."""

        def describe() -> bytes:
            from iree_replay.compiler.outline import outline

            return packing.pack(outline(flow))

        try:
            if installed_package() is None:
                raise CompileError("tracing needs iree-base-compiler to be installed")
            packed = cache.cached([_editors(), digest_of(flow), "outline"], describe)
            module.outline = packing.unpack_outline(packed)
            if capture.level != "io":
                module.binaries["traced"] = self.traced(flow, capture, linked=linked)
        except CompileError as error:
            reason = " ".join(line.strip() for line in str(error).splitlines()[:2])
            module.notes.append(f"the dispatches of {module.file_name} are not traced: {reason}")

    def _edited(self, flow: bytes, edit: object, make: Callable[[], bytes]) -> bytes:
        key = _editors(), digest_of(flow), edit
        flags = list(self.target.flags)
        # IREE's Vulkan driver replays a reused command buffer's copies on the buffers of its
        # first run, and every trace is a copy.
        vulkan = self.target.backend == "vulkan-spirv" and edit != "untraced"
        if vulkan and name_of(_NO_REUSE) not in map(name_of, flags):
            flags.append(_NO_REUSE)
        return self.compiler.derive(key, make, "flow.mlir", flags_after_flow(flags))

    def _device(self) -> str:
        from iree_replay.compiler.isolate import device_of

        flags = [*flags_after_flow(self.target.flags)[:-1], _TO_FLOW[0]]
        return device_of(self.compiler.compile(_TRIVIAL, "device.mlir", flags))


def _as_text(bytecode: bytes) -> bytes:
    """Bytecode stops parsing after a few releases; text lasts."""
    from iree_replay.compiler import mlir

    try:
        with mlir.parsed(bytecode) as module:
            return mlir.printed(module.operation, generic=False)
    except CompileError:
        return bytecode  # Another version wrote it, and perhaps that is the one to compile it.


def flags_after_flow(flags: Sequence[str]) -> list[str]:
    return [*(flag for flag in flags if name_of(flag) != "iree-input-type"), FROM_FLOW]


@functools.cache
def _editors() -> object:
    """Identifies the code that edits IR, so that no cache entry outlives a change to it."""
    own = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return xxhash.xxh3_128_digest(own), str(installed_package())
