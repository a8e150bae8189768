"""`iree-compile`, always run as a process."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import xxhash

from iree_replay.compiler import cache
from iree_replay.compiler.flags import is_harmless
from iree_replay.errors import CompileError, WriteError

_MAX_ERROR_LINES = 8
# What a shell changes from one command to the next, and no wrapper means to read.
_VOLATILE = ("_", "PWD", "OLDPWD", "SHLVL", "PYTEST_CURRENT_TEST")


def installed_package() -> Path | None:
    """The folder of `iree.compiler`, found without the cost of importing it."""
    try:
        spec = importlib.util.find_spec("iree.compiler")
    except ImportError:
        return None
    return Path(spec.origin).parent if spec and spec.origin else None


def environment() -> dict[str, str]:
    """Works around a fault of IREE's: it hands its linker's paths to a shell unquoted."""
    variables, linker = dict(os.environ), f"{installed_package()}/_mlir_libs/iree-lld"
    if shlex.quote(linker) != linker:
        variables.setdefault("IREE_LLVM_EMBEDDED_LINKER_PATH", shlex.quote(linker))
    if shlex.quote(scratch := variables.get("TMPDIR", "/")) != scratch:
        del variables["TMPDIR"]
    return variables


class Compiler:
    def __init__(self, path: str | None = None) -> None:
        """The installed compiler, or the executable at `path`."""
        self.custom = path is not None
        package = installed_package()
        if path is None and package is None:
            raise CompileError(
                "IREE's compiler is not installed here. Install iree-base-compiler, or record a "
                "bundle that `iree-replay prepare` made elsewhere"
            )
        # The script that pip puts on the PATH takes a quarter of a second to start this one.
        found = shutil.which(path if path is not None else f"{package}/_mlir_libs/iree-compile")
        if found is None:
            raise CompileError(f"cannot run the compiler {path}: no such executable file")
        self.path = Path(found).absolute()
        self._identity = _identity(self.path, package)
        self._version_lock = threading.Lock()

    @functools.cached_property
    def _version_text(self) -> str:
        def ask() -> bytes:
            return self._run(["--version"]).stdout

        # A wrapper may stay the same while the compiler behind it changes.
        answer = ask() if self.custom else cache.cached([self._identity, "version"], ask)
        return answer.decode(errors="replace")

    @property
    def version(self) -> str:
        with self._version_lock:
            match = re.search(r"IREE compiler version (\S+)", self._version_text)
        return match[1] if match else "unknown"

    def compile(self, text: bytes, file_name: str, flags: Sequence[str]) -> bytes:
        key = xxhash.xxh3_128_digest(text), file_name
        return self.derive(key, lambda: text, file_name, flags)

    def derive(
        self, key: object, make_text: Callable[[], bytes], file_name: str, flags: Sequence[str]
    ) -> bytes:
        """Compiles a text that `key` identifies, and makes the text only on a cache miss."""

        def produce() -> bytes:
            try:
                return self._compile(make_text(), file_name, flags)
            except OSError as error:
                raise WriteError(
                    f"cannot write the compiler's scratch files: {error.strerror}; free some "
                    "space, or set TMPDIR"
                ) from None

        # Any other flag may read a file that has changed, or write one that the user awaits.
        if not all(is_harmless(flag) or flag.startswith("--compile-") for flag in flags):
            return produce()
        host = _host_cpu() if any(flag.endswith("=host") for flag in flags) else None
        version = self.version, self._version_text
        return cache.cached([self._identity, version, host, key, tuple(flags)], produce)

    def _compile(self, text: bytes, file_name: str, flags: Sequence[str]) -> bytes:
        with tempfile.TemporaryDirectory(prefix="iree-replay-") as scratch:
            source, output = Path(scratch, safe_name(file_name)), Path(scratch, "out", "module")
            output.parent.mkdir()
            source.write_bytes(text)
            done = self._run([str(source), *flags, "-o", str(output)])
            prefix = os.fsencode(scratch + os.sep)
            if done.returncode or not output.exists():
                raise CompileError(_explain(file_name, done, done.stderr.replace(prefix, b"")))
            result = output.read_bytes()
        is_text = any(flag.startswith("--compile-to") for flag in flags)
        return result.replace(prefix, b"") if is_text else result

    def _run(self, arguments: list[str]) -> subprocess.CompletedProcess[bytes]:
        try:
            command = [str(self.path), *arguments]
            return subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, env=environment()
            )
        except OSError as error:
            raise CompileError(f"cannot run the compiler {self.path}: {error.strerror}") from None


def safe_name(file_name: str) -> str:
    """A program's name as the compiler's locations will spell it."""
    name = re.sub(r"[^\w. +-]", "_", Path(file_name).name, flags=re.ASCII)[-100:]
    return name if name.lower().endswith((".mlir", ".mlirbc")) else f"{name.strip('.')}.mlir"


def _identity(path: Path, package: Path | None) -> list[object]:
    real = path.resolve()
    # The executable is a stub; the compiler itself is a library, which a rebuild replaces.
    folders = [
        real.parent,
        real.parent.parent / "lib",
        *([package / "_mlir_libs"] if package else []),
    ]
    files = [real, *(found for folder in folders for found in folder.glob("libIREECompiler*"))]
    identity: list[object] = [(str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    with real.open("rb") as file:
        start = file.read(1 << 20)
    if start.startswith(b"#!"):
        variables = sorted(item for item in os.environ.items() if item[0] not in _VOLATILE)
        identity += [xxhash.xxh3_128_digest(start), variables]
    return identity


@functools.cache
def _host_cpu() -> object:
    """A cache in a home folder may be shared by machines with different processors."""
    try:
        with Path("/proc/cpuinfo").open() as file:
            return re.findall(r"^(?:model name|flags|Features).*", file.read(1 << 13), re.M)[:2]
    except OSError:
        return os.uname().nodename


def _explain(file_name: str, done: subprocess.CompletedProcess[bytes], stderr: bytes) -> str:
    lines = [line[:200] for line in stderr.decode(errors="replace").splitlines() if line.strip()]
    first = next((at for at, line in enumerate(lines) if "error" in line.lower()), 0)
    shown = "".join(f"\n  {line}" for line in lines[first : first + _MAX_ERROR_LINES])
    crashed = f" (it died of signal {-done.returncode})" if done.returncode < 0 else ""
    return (
        f"the compiler rejected {file_name}{crashed}:{shown}\n"
        "Correct the program, or its flags with --compile-flag and --drop-flag"
    )
