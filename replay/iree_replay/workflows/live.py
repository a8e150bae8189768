"""A recording that its caller drives: programs are loaded and called, then the other passes run."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.records import Pass
from iree_replay.compiler import flags
from iree_replay.compiler.build import Builder, Module
from iree_replay.compiler.tool import Compiler, installed_package
from iree_replay.errors import UsageError
from iree_replay.options import Build, Capture, ParameterPolicy
from iree_replay.runtime.devices import Device
from iree_replay.runtime.machine import Loaded
from iree_replay.runtime.parameters import Weights
from iree_replay.values.signature import Signature
from iree_replay.workflows import passes, programs, progress
from iree_replay.workflows.journal import OnDispatch
from iree_replay.workflows.recording import Recording
from iree_replay.workflows.session import Session, binary_for
from iree_replay.workflows.weights import stored_weights


@dataclass(frozen=True)
class Entry:
    """A function that can be called."""

    module: str
    signature: Signature


class Linked:
    """The modules of one context, compiled and parsed, but not yet run."""

    def __init__(self, modules: Sequence[Module], weights: Sequence[Weights] = ()) -> None:
        self.modules, self.weights = list(modules), list(weights)
        self._loaded = [Loaded(binary_for(each, "untraced"), each.file_name) for each in modules]
        self.names = [each.name for each in self._loaded]
        if twice := next((name for name in self.names if self.names.count(name) > 1), None):
            raise UsageError(
                f"two modules are named {twice!r}; name each, as in `module @other {{`"
            )
        for module, loaded in zip(modules, self._loaded, strict=True):
            if problem := _misfit(module, loaded):
                raise UsageError(
                    f"{module.file_name} is not the source of this binary: {problem}; give the "
                    "file and the flags that the binary was compiled from"
                )

    @staticmethod
    def build(
        given: Sequence[object],
        sources: Sequence[object],
        uri: str,
        build: Build,
        capture: Capture,
        *,
        alone: bool,
    ) -> Linked:
        """`alone` promises that the recording will have no other context."""
        if len(given) == 1 and programs.names_bundle(given[0]):
            if sources or build != Build():
                raise UsageError(
                    "a prepared bundle is already compiled; leave out the compiler options"
                )
            return _prepared(Path(str(given[0])), uri, capture)
        read, texts = (list(map(programs.read_program, group)) for group in (given, sources))
        linked = len(given) > 1 or not alone
        return Linked(programs.build_modules(read, texts, uri, build, capture, linked=linked))

    @property
    def function_names(self) -> list[str]:
        return [name for each in reversed(self._loaded) for name in each.function_names]

    def entry(self, name: str | None) -> Entry:
        """`function` or `module.function`. With no name, the last module's only function."""
        if name is None:
            names = self._loaded[-1].function_names
            names = [
                each for each in names if each.removesuffix("$async") not in set(names) - {each}
            ]
            if len(names) != 1:
                raise UsageError(
                    f"the module has {len(names)} functions ({', '.join(names[:20])}); name one "
                    "with --function"
                )
            name = names[0]
        for module, loaded in zip(reversed(self.modules), reversed(self._loaded), strict=True):
            for bare in (name, name.removeprefix(f"{loaded.name}.")):
                if bare in loaded.function_names:
                    return Entry(loaded.name, _signature(module, loaded.signature(bare)))
        listed = ", ".join(self.function_names[:20]) or "none"
        raise UsageError(f"the program has no function {name!r}; name one of these: {listed}")


class Live:
    """Safe to use from several threads, each with its own sessions."""

    def __init__(
        self,
        recording: Recording,
        device: Device,
        build: Build,
        policy: ParameterPolicy,
        on_dispatch: OnDispatch | None = None,
    ) -> None:
        self.recording, self.device = recording, device
        self._build, self._policy, self._on_dispatch = build, policy, on_dispatch
        self._run: Pass | None = None
        self._sessions: list[Session] = []
        self._lock = threading.Lock()

    def start(self, linked: Linked) -> Session:
        """Makes a context of the modules, which runs their initializers."""
        journal = self.recording.journal
        numbers = list(map(journal.add_program, linked.modules, linked.names))
        progress.step("Storing the weights")
        parameters = [journal.add_weights(each, self._policy) for each in linked.weights]
        with self._lock:
            self._run = self._run or Pass(
                passes.variants_of(journal.modules, journal.capture.level)[0]
            )
        progress.step(f"Running the {self._run} build")
        session = Session(journal, self._run, journal.add_context(self.device), self._on_dispatch)
        session.register(numbers, parameters)
        self._sessions.append(session)
        return session

    def complete(self, repeat: int = 1, *, own_device: bool = False) -> None:
        """Ends the live pass, then repeats its calls on the other builds.

        `own_device` promises that nobody else holds a buffer of the device.
        """
        while self._sessions:
            self._sessions.pop(0).close()
        if self._run is None or self.recording.journal.in_flight:
            return
        journal, uri = self.recording.journal, self.device.info.uri
        with passes.snapshot(journal) as source:

            def poison(number: int) -> bytes | None:
                linked = len(journal.modules) > 1
                return poisoned(journal.modules[number], uri, self._build, journal.capture, linked)

            device = self.device if own_device else None
            passes.run_passes(
                journal, source, done=[self._run], repeat=repeat, poison=poison, own_device=device
            )


def poisoned(
    module: Module, uri: str, build: Build, capture: Capture, linked: bool
) -> bytes | None:
    """The build that fills undefined tensors with other bytes, where it can be made here."""
    if module.flow is None or module.stored or installed_package() is None:
        return None
    used = flags.merge(module.target_flags, Build(module.flags))
    builder = Builder(Compiler(build.compiler), uri, used)
    return builder.traced(module.flow, capture, linked=linked, poison=True)


def _prepared(path: Path, uri: str, capture: Capture) -> Linked:
    with BundleReader(path) as bundle:
        if bundle.header.prepared_for is None:
            raise UsageError(f"{path} is a recording, not a prepared bundle; use `iree-replay run`")
        if bundle.damage:
            raise UsageError(f"{path} is damaged ({bundle.damage[0]}); prepare or copy it again")
        built = bundle.header.capture
        whole = built.level == "full" and not built.filtered
        if capture != built and not (whole and built.trace_operands >= capture.trace_operands):
            raise UsageError(
                f"{path} was prepared with other capture options; give `prepare` the same"
            )
        modules = [programs.stored_module(bundle, each, uri) for each in bundle.programs.values()]
        for module in modules[:1]:
            module.notes += [note.text for note in bundle.notes]
        return Linked(
            modules, [stored_weights(bundle, each) for each in bundle.parameters.values()]
        )


def _misfit(module: Module, given: Loaded) -> str | None:
    """How a binary shows that it was not compiled from its module's source."""
    if module.outline is None:
        return None
    declared = {function.signature.name for function in module.outline.functions}
    if unknown := set(given.function_names) - declared:
        return f"it lacks the function {min(unknown)}"
    if "traced" in module.binaries:
        rebuilt = Loaded(module.binaries["traced"], module.file_name)
        for name in given.function_names:
            ours, theirs = (
                (each.signature(name).arguments, each.signature(name).results)
                for each in (given, rebuilt)
            )
            types = given.tensor_types(name), rebuilt.tensor_types(name)
            if ours != theirs or (all(types) and types[0] != types[1]):
                return f"its function {name} takes or returns other types"
    return None


def _signature(module: Module, compiled: Signature) -> Signature:
    """The binary knows how each argument is passed; only the source knows the tensors' types."""
    functions = module.outline.functions if module.outline else ()
    source = next((f.signature for f in functions if f.signature.name == compiled.name), compiled)
    slots = {}
    for group in ("arguments", "results"):
        passed, typed = getattr(compiled, group), getattr(source, group)
        if len(passed) == len(typed):
            slots[group] = tuple(
                dataclasses.replace(other, type=slot.type)
                for slot, other in zip(passed, typed, strict=True)
            )
    return dataclasses.replace(compiled, **slots)  # type: ignore[arg-type]
