"""Finding the source of each binary that an application loads, and building its traced twin."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from iree_replay.bundle.frames import digest_of
from iree_replay.compiler import binaries, flags
from iree_replay.compiler.build import Module
from iree_replay.compiler.hooks import Compilation
from iree_replay.compiler.tool import Compiler, installed_package, safe_name
from iree_replay.errors import CompileError, UsageError
from iree_replay.options import Build
from iree_replay.workflows import programs
from iree_replay.workflows.capture.plan import Plan


class Origins:
    """Compilations wait in files: a source can be large, and another process may run the binary."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._given: dict[bytes, Compilation] = {}

    def compiled(self, binary: bytes, compilation: Compilation) -> None:
        self._plan.save(digest_of(binary).hex(), compilation)

    def module_of(self, name: str, binary: bytes) -> Module:
        """All that is known without compiling. The binary is always that of the untraced pass."""
        module = Module(f"{name}.vmfb", binaries.needs_of(binary).backend, {"untraced": binary})
        if origin := self._compilation(binary) or self._next_given(binary):
            own = flags.merge(origin.flags, Build(drop_flags=self._plan.build.drop_flags))
            module.file_name, module.source = safe_name(origin.file_name), origin.source
            module.flags = (*own, *programs.implied_flags(binary, own))
        elif binaries.has_traces(binary):
            module.binaries["traced"] = binary
        return module

    def twin(self, module: Module, uri: str) -> tuple[Module, bool]:
        """The module with its traced build, and whether the user's --source was at fault if not."""
        from iree_replay.workflows.live import Linked

        if module.source is None:
            return module, False
        binary, capture = module.binaries["untraced"], self._plan.keeping.capture
        given = [programs.Given(module.file_name, each) for each in (binary, module.source)]
        try:
            (built,) = programs.build_modules(
                given[:1], given[1:], uri, self.build_of(module), capture, linked=True
            )
            Linked([built])
        except UsageError as error:
            reason = " ".join(line.strip() for line in str(error).splitlines()[:2])
            notes = [f"the dispatches of {module.file_name} are not traced: {reason}"]
            # A replay may get further with the right source, but must never run a wrong one.
            source = module.source if isinstance(error, CompileError) else None
            at_fault = self._compilation(binary) is None and installed_package() is not None
            return dataclasses.replace(module, source=source, notes=notes), at_fault
        return built, False

    def build_of(self, module: Module) -> Build:
        origin = self._compilation(module.binaries["untraced"])
        compiler = self._plan.build.compiler or (origin.compiler if origin else None)
        return Build(module.flags, compiler=compiler)

    def _compilation(self, binary: bytes) -> Compilation | None:
        found: Compilation | None = self._plan.load(digest_of(binary).hex())
        return found

    def _next_given(self, binary: bytes) -> Compilation | None:
        digest, sources = digest_of(binary), self._plan.sources
        if digest not in self._given and len(self._given) < len(sources):
            self._given[digest] = sources[len(self._given)]
        return self._given.get(digest)

    def unused(self, loaded: list[bytes]) -> int:
        """How many of the given sources none of these binaries took."""
        bare = {digest_of(each) for each in loaded if self._compilation(each) is None}
        return max(0, len(self._plan.sources) - len(bare))


def checked(build: Build, sources: Sequence[object]) -> tuple[Build, tuple[Compilation, ...]]:
    """Refuses now what would otherwise fail only once the application has run.

    Each source is read here and never again: it may be a pipe, or the application may change it.
    """
    if build.flags and not sources:
        raise UsageError(
            "the compiler flags are those of a .vmfb's source; give --source too. Where the "
            "application compiles, its own flags are taken"
        )
    flags.check_own(build.flags)
    read = list(map(programs.read_program, sources))
    if binary := next((each for each in read if each.compiled), None):
        raise UsageError(f"{binary.file_name} is compiled; give the MLIR that it was made from")
    # The application may change its folder, or its PATH.
    compiler = str(Compiler(build.compiler).path) if build.compiler else None
    return (
        dataclasses.replace(build, compiler=compiler),
        tuple(Compilation(each.file_name, each.data, build.flags) for each in read),
    )
