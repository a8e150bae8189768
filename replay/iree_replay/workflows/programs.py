"""From programs as users give them, or as a bundle holds them, to modules ready to run."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from iree_replay.bundle.index import is_bundle
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.records import Program
from iree_replay.compiler import binaries, flags, targets
from iree_replay.compiler.build import Builder, Module
from iree_replay.compiler.tool import Compiler, safe_name
from iree_replay.errors import CompileError, DamagedBundleError, DeviceError, UsageError
from iree_replay.options import Build, Capture
from iree_replay.workflows import progress


@dataclass(frozen=True)
class Given:
    """A program's bytes: MLIR as text or bytecode, or a compiled module."""

    file_name: str
    data: bytes

    @property
    def compiled(self) -> bool:
        return binaries.is_binary(self.data)


def read_program(program: object) -> Given:
    """Takes a path, text, bytes, or an `iree.compiler.ir.Module`."""
    if isinstance(program, bytes | bytearray | memoryview):
        data = bytes(program)
        return _checked(Given("module.vmfb" if binaries.is_binary(data) else "module.mlir", data))
    is_text = isinstance(program, str) and "{" in program and not os.path.lexists(program)
    if is_text or hasattr(program, "operation"):
        return _checked(Given("module.mlir", str(program).encode()))
    if not isinstance(program, str | os.PathLike):
        raise UsageError(
            "a program is a path, MLIR text, bytes or an iree.compiler.ir.Module, not "
            f"{type(program).__name__}"
        )
    path = Path(program)
    try:
        return _checked(Given(path.name, path.read_bytes()))
    except OSError as error:
        raise UsageError(
            f"cannot read the program {path}: {error.strerror}; check the path"
        ) from None


def names_bundle(program: object) -> bool:
    if not isinstance(program, str | os.PathLike) or not os.path.isfile(program):  # noqa: PTH113
        return False
    try:
        with Path(program).open("rb") as file:
            return is_bundle(file.read(64))
    except OSError:
        return False


def build_modules(
    programs: Sequence[Given],
    sources: Sequence[Given],
    uri: str,
    build: Build,
    capture: Capture,
    *,
    linked: bool,
    portable: bool = False,
) -> list[Module]:
    """`sources` are those of the compiled programs, in their order, or else empty."""
    own = flags.merge((), build)
    compiled = sum(program.compiled for program in programs)
    if sources and (len(sources) != compiled or any(each.compiled for each in sources)):
        raise UsageError(
            f"got {len(sources)} --source for {compiled} .vmfb; give one MLIR file for each .vmfb"
        )
    if (own or build.compiler) and compiled == len(programs) and not sources:
        raise UsageError("a .vmfb is already compiled; give its --source, or no compiler options")
    remaining, modules = list(sources), []
    for program in programs:
        binary = program.data if program.compiled else None
        source = program if binary is None else remaining.pop(0) if remaining else None
        if source is None:
            module = Module.of_binary(program.file_name, program.data)
        else:
            progress.step(f"Compiling {source.file_name} for {uri}")
            used = (*own, *implied_flags(binary, own)) if binary else own
            builder = Builder(Compiler(build.compiler), uri, used, portable=portable)
            name = safe_name(source.file_name)
            module = builder.from_source(name, source.data, capture, untraced=binary, linked=linked)
        if module.outline and module.outline.devices > 1:
            raise UsageError(
                f"{module.file_name} is sharded over several devices, so cannot be replayed"
            )
        if not portable:
            check_runs(module, uri)
        modules.append(module)
    return modules


def implied_flags(binary: bytes, given: Sequence[str]) -> list[str]:
    """What a binary shows that it was compiled with, where the user did not say."""
    needs = binaries.needs_of(binary)
    if needs.backend == "vmvx" and not any("vmvx" in flag for flag in given):
        return ["--iree-hal-local-target-device-backends=vmvx"]
    said = any(flags.name_of(flag).startswith("iree-llvmcpu-target-cpu") for flag in given)
    if needs.backend == "llvm-cpu" and not said and not needs.cpu_features:
        return ["--iree-llvmcpu-target-cpu=generic"]
    return []


def stored_module(bundle: BundleReader, program: Program, uri: str) -> Module:
    """The program with the binaries that the bundle holds, if this device can run them."""

    def read(digest: bytes | None) -> bytes | None:
        return None if digest is None else bundle.blobs.read(digest).tobytes()

    if not program.binaries:
        raise DamagedBundleError(f"the bundle holds no binary of {program.name}")
    module = Module(
        program.file_name,
        program.backend,
        {each.variant: read(each.digest) or b"" for each in program.binaries},
        read(program.source),
        read(program.flow),
        bundle.outline(program.id),
        program.flags,
        program.target_flags,
        program.compiler,
        program.custom_compiler,
        stored=True,
    )
    binaries.check_runs_here(
        binaries.Needs("", program.machine, program.cpu_features), program.file_name
    )
    check_runs(module, uri)
    return module


def rebuilt_module(
    bundle: BundleReader, program: Program, uri: str, build: Build, capture: Capture
) -> Module:
    """The program compiled anew for a device: from its source or, failing that, its flow IR."""
    if build.stored_binary or program.source is None:
        has_source = any(each.source for each in bundle.programs.values())
        if (build.flags or build.compiler) and (build.stored_binary or not has_source):
            why = "--stored-binary compiles nothing" if has_source else "the bundle has no source"
            raise UsageError(f"{why}, so the compiler options cannot be honoured; leave them out")
        return stored_module(bundle, program, uri)
    builder = builder_for(program, uri, build)
    linked = len(bundle.programs) > 1 or len(bundle.contexts) > 1
    progress.step(f"Compiling {program.file_name} for {uri}")
    source = bundle.blobs.read(program.source).tobytes()
    try:
        module = builder.from_source(program.file_name, source, capture, linked=linked)
    except CompileError as error:
        # New flags may be what failed, and many do nothing after the flow stage.
        if program.flow is None or build.flags or builder.compiler.version == program.compiler:
            raise
        flow = bundle.blobs.read(program.flow).tobytes()
        try:
            module = builder.from_flow(program.file_name, flow, capture, linked=linked)
        except CompileError:
            raise error from None
        module.source = source
        module.notes.append(
            f"the source of {program.file_name} no longer compiles, so its stored flow IR was "
            "used: the compiler's earlier stages were not tested"
        )
    check_runs(module, uri)
    return module


def may_keep_state(bundle: BundleReader) -> bool:
    """Whether a call can depend on the calls before it, which takes a mutable global."""
    return any(
        each.flow is None or re.search(rb"\b(is_)?mutable\b", bundle.blobs.read(each.flow).data)
        for each in bundle.programs.values()
    )


def builder_for(program: Program, uri: str, build: Build) -> Builder:
    """Refuses stored flags that would apply here and that the user has not consented to."""
    merged = flags.merge(program.flags, build)
    flags.check_trusted(targets.choose(uri, merged).own, build)
    return Builder(Compiler(build.compiler), uri, merged)


def check_runs(module: Module, uri: str) -> None:
    for binary in module.binaries.values():
        needs = binaries.needs_of(binary)
        if needs.backend and needs.backend not in targets.backends_of(uri):
            advice = "compile its source" if module.source else "record with its --source"
            raise DeviceError(
                f"{module.file_name} is compiled for {needs.backend}, which {uri} cannot run; use "
                f"--device {targets.usual_device(needs.backend)}{f', or {advice}' * module.stored}"
            )
        if module.stored or targets.HOST not in module.flags + module.target_flags:
            binaries.check_runs_here(needs, module.file_name)


def _checked(given: Given) -> Given:
    if not given.data.strip():
        raise UsageError(f"the program {given.file_name} is empty")
    if is_bundle(given.data):
        raise UsageError(f"{given.file_name} is a bundle; give a prepared one by its path, alone")
    if given.file_name.lower().endswith(".vmfb") and not given.compiled:
        raise UsageError(f"{given.file_name} is not a compiled IREE module; compile it again")
    return Given(given.file_name, given.data.removeprefix(codecs.BOM_UTF8))
