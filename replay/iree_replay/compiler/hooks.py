"""Watching an application compile, to learn the source and flags of each binary that it makes."""

from __future__ import annotations

import contextlib
import importlib
import shlex
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from iree_replay.compiler import binaries
from iree_replay.compiler.flags import RESERVED, name_of, value_of
from iree_replay.compiler.tool import installed_package
from iree_replay.patching import Patches

TOOLS, API = "iree.compiler.tools.core", "iree.compiler.api.ctypes_dl"

_DEFAULTS = (
    "--iree-input-type=auto",
    "--iree-vm-bytecode-module-output-format=flatbuffer-binary",
)
# A pairing that fails costs the bundle its source, which the bundle then says.
_unnoticed = contextlib.suppress(Exception)


@dataclass(frozen=True)
class Compilation:
    file_name: str
    source: bytes
    flags: tuple[str, ...]
    # The executable, if it is not the one that iree-base-compiler installs.
    compiler: str | None = None


OnCompile: TypeAlias = Callable[[bytes, Compilation], None]


def watch(name: str, patches: Patches, on_compile: OnCompile) -> None:
    """`name` is TOOLS, for `compile_str` and `compile_file`, or API, for `Session`."""
    (_watch_tools if name == TOOLS else _watch_api)(
        importlib.import_module(name), patches, on_compile
    )


def _watch_tools(core: Any, patches: Patches, on_compile: OnCompile) -> None:
    def invoke(original: Any, command_line: Sequence[Any], **streams: Any) -> Any:
        printed = original(command_line, **streams)
        with _unnoticed:
            tool, file, *arguments = map(str, command_line)
            flags = _joined(arguments)
            output = next((value_of(f) for f in reversed(flags) if name_of(f) == "o"), "-")
            binary = printed if output == "-" else _read(output)
            if binaries.is_binary(binary) and "compile-from" not in map(name_of, flags):
                source = streams["immediate_input"] if file == "-" else _read(file)
                name = "module.mlir" if file == "-" else Path(file).name
                on_compile(binary, Compilation(name, bytes(source), _kept(flags), _custom(tool)))
        return printed

    patches.wrap(core, "invoke_immediate", invoke)


def _watch_api(api: Any, patches: Patches, on_compile: OnCompile) -> None:
    started: weakref.WeakKeyDictionary[Any, Compilation] = weakref.WeakKeyDictionary()

    def emitted(emit: Any, invocation: Any) -> bytes:
        with api.Output.open_membuffer() as output:
            emit(invocation, output)
            return bytes(output.map_memory())

    def execute(original: Any, invocation: Any, *args: Any, **kwargs: Any) -> Any:
        with _unnoticed:
            flags = _kept(invocation.session.get_flags(non_default_only=True))
            source = emitted(api.Invocation.output_ir, invocation)
            started[invocation] = Compilation("module.mlir", source, flags)
        return original(invocation, *args, **kwargs)

    def output(original: Any, invocation: Any, *args: Any, **kwargs: Any) -> None:
        original(invocation, *args, **kwargs)
        with _unnoticed:
            compilation = started[invocation]
            on_compile(emitted(original, invocation), compilation)

    patches.wrap(api.Invocation, "execute", execute)
    patches.wrap(api.Invocation, "output_vm_bytecode", output)


def _read(file: str) -> bytes:
    if not Path(file).is_file():
        raise FileNotFoundError(file)  # A pipe cannot be read twice.
    return Path(file).read_bytes()


def _joined(arguments: Iterable[str]) -> list[str]:
    """Each flag as one `--name=value`."""
    flags: list[str] = []
    for argument in arguments:
        if argument.startswith("@"):
            flags += _joined(shlex.split(_read(argument[1:]).decode()))
        elif argument.startswith("-") and argument != "-":
            flags.append(argument)
        else:
            flags[-1] += f"={argument}"
    return flags


def _kept(given: Iterable[str]) -> tuple[str, ...]:
    """Less the flags that change no code. Some name files, and no replay would trust those."""
    flags = [
        flag
        for flag in given
        if (name := name_of(flag)) not in RESERVED
        and flag not in _DEFAULTS
        and not (name.startswith("mlir-") or "dump" in name.split("-"))
        and not (name.endswith("linker-path") and flag.endswith("iree-lld"))
    ]
    for_cpu = any("llvm-cpu" in value_of(flag) for flag in flags)
    if for_cpu and not any(name_of(flag).startswith("iree-llvmcpu-target-cpu") for flag in flags):
        # That is the compiler's default. This package's is `host`.
        flags.append("--iree-llvmcpu-target-cpu=generic")
    return tuple(flags)


def _custom(tool: str) -> str | None:
    package = installed_package()
    own = package is not None and Path(tool).resolve().is_relative_to(package.resolve())
    return None if own else str(Path(tool).absolute())
