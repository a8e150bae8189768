"""Running recorded calls again, on other builds of the same programs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from iree_replay.bundle.reader import BundleReader, Scope
from iree_replay.bundle.records import POISONED, TRACED, UNTRACED, Pass, Variant, tensors_in
from iree_replay.compiler.build import Module
from iree_replay.errors import CompileError, DamagedBundleError, ProgramError
from iree_replay.runtime.devices import Device, reopen
from iree_replay.workflows import progress
from iree_replay.workflows.carry import Carry
from iree_replay.workflows.journal import Journal
from iree_replay.workflows.session import Session


def variants_of(modules: Mapping[int, Module], level: str) -> list[Variant]:
    """The passes that these programs can run, the traced one first: it names a crash's place."""
    held = {variant for module in modules.values() for variant in module.binaries}
    if level == "io" or "traced" not in held:
        return ["untraced"]
    return ["traced", "untraced"] if "untraced" in held else ["traced"]


def run_pass(journal: Journal, source: BundleReader, scopes: Sequence[Scope], run: Pass) -> None:
    """Raises ProgramError at the first failure that the recording does not have as well."""
    scopes = [scope for scope in scopes if scope.key.context in journal.devices]
    carry = Carry(source, scopes)
    sessions: dict[int, Session] = {}
    calls = sum(scope.call is not None for scope in scopes)
    for scope in scopes:
        context, begin = scope.key.context, scope.begin
        if context not in sessions:
            sessions[context] = Session(journal, run, context)
        session = sessions[context]
        total = f" of {calls}" * (calls > 1 and scope.call is not None)
        progress.step(f"Running the {run} build: {scope}{total}")
        try:
            if scope.key.stage == "init":
                _check_known(journal, scope)
                session.register(begin.programs, begin.parameters)
            elif scope.key.stage == "deinit":
                session.close()
            elif scope.call != session.track.calls:
                # A call sees the state that all earlier ones left.
                raise DamagedBundleError(f"{scope} cannot run: an earlier call is missing")
            else:
                arguments = carry.arguments(session.device, begin)
                call = session.call(begin.module, begin.function, arguments, begin.label)
                assert call.end is not None
                carry.note(session.device, scope, arguments, call.before, call.results, call.end)
                del call, arguments
        except ProgramError:
            if scope.call is None or scope.end is None or scope.end.error is None:
                raise
    for session in sessions.values():
        session.close()


def run_passes(
    journal: Journal,
    source: BundleReader,
    *,
    done: Sequence[Pass] = (),
    repeat: int = 1,
    poison: Callable[[int], bytes | None] = lambda program: None,
    own_device: Device | None = None,
) -> None:
    """Runs every pass that is not `done`. A failure ends its pass, and the journal keeps it.

    `poison` gives a program's poisoned binary, and is asked only if that pass is needed.
    `own_device`, which nobody else may be using, is opened anew for each pass.
    """
    used = bool(done)

    def start(run: Pass) -> None:
        nonlocal used
        # After a failure, work may be in flight, and closing the device would wait for it.
        if own_device is not None and used and journal.failure is None:
            with progress.on_device():
                reopen(own_device)
        used = True
        run_pass(journal, source, source.live, run)

    variants = variants_of(journal.modules, journal.capture.level)
    for run in (Pass(variant, number) for number in range(repeat) for variant in variants):
        try:
            if run not in done:
                start(run)
        except ProgramError as error:
            journal.failure = journal.failure or str(error)
    undefined = [
        n for n, each in journal.modules.items() if each.outline and each.outline.has_undefined
    ]
    if journal.failure is None and undefined and _outputs_vary(journal, source):
        try:
            for number in undefined:
                module = journal.modules[number]
                if "poisoned" not in module.binaries and (binary := poison(number)):
                    module.binaries["poisoned"] = binary
            if any("poisoned" in journal.modules[number].binaries for number in undefined):
                start(POISONED)
        except (CompileError, ProgramError) as error:
            journal.note(f"cannot tell which elements are undefined: {str(error).splitlines()[0]}")


def snapshot(journal: Journal) -> BundleReader:
    """The bundle as far as it is written."""
    return BundleReader(journal.writer.path, journal.writer.snapshot())


def _check_known(journal: Journal, scope: Scope) -> None:
    begin = scope.begin
    if (
        set(begin.programs) - journal.modules.keys()
        or set(begin.parameters) - journal.weights.keys()
    ):
        raise DamagedBundleError(f"the records of the programs or weights of {scope} are missing")


def _outputs_vary(journal: Journal, source: BundleReader) -> bool:
    """Whether leftover memory may have reached an output: two passes gave other bytes."""
    with snapshot(journal) as own:
        passes = list(own.passes.values())
        if TRACED not in own.passes:
            passes.append(source.passes.get(UNTRACED, passes[0]))
        return len({_outputs(scopes) for scopes in passes}) > 1


def _outputs(scopes: Sequence[Scope]) -> frozenset[object]:
    return frozenset(
        (scope.identity, tuple(ref.digest for ref in tensors_in(values)))
        for scope in scopes
        if (end := scope.end) and (values := end.results + tuple(c.value for c in end.changes))
    )
