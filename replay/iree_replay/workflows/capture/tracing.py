"""Adding the traced pass to the calls that an application made."""

from __future__ import annotations

from collections.abc import Callable

from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.records import TRACED, UNTRACED
from iree_replay.compiler.build import Module
from iree_replay.drift.calls import succeeded
from iree_replay.errors import ProgramError
from iree_replay.runtime.devices import Device
from iree_replay.workflows import passes
from iree_replay.workflows.capture.origins import Origins
from iree_replay.workflows.capture.plan import Plan
from iree_replay.workflows.journal import Journal
from iree_replay.workflows.live import poisoned
from iree_replay.workflows.weights import stored_weights


def add_traced_pass(
    journal: Journal,
    source: BundleReader,
    plan: Plan,
    device_of: Callable[[int], Device],
    *,
    in_flight: bool = False,
) -> str | None:
    """With `in_flight`, also runs calls that never ended. Returns the user's mistake, if any."""
    origins, mistake = Origins(plan), None
    inits = [scope for scope in source.live if scope.key.stage == "init"]
    broken = {each.id for each in source.contexts.values() if each.unreplayable}
    broken |= {scope.key.context for scope in inits if scope.end and scope.end.error is not None}
    inits = [scope for scope in inits if scope.key.context not in broken]
    uris = {n: source.context(s.key.context).device.uri for s in inits for n in s.begin.programs}
    loaded = {number: _stored(source, number) for number in source.programs}
    journal.devices = {scope.key.context: device_of(scope.key.context) for scope in inits}
    journal.modules = {}
    for number, uri in uris.items():
        module, at_fault = origins.twin(loaded[number], uri)
        journal.modules[number] = module
        if module.source is None:
            module.file_name, module.flags = f"{source.program(number).name}.vmfb", ()
        if source.program(number).flow is None:  # Otherwise --live has stored the same.
            journal.add_program(module, source.program(number).name, number)
        mistake = mistake or (module.notes[0] if at_fault else None)
    if unused := origins.unused([each.binaries["untraced"] for each in loaded.values()]):
        mistake = mistake or (
            f"{unused} --source was not used; give one only for each .vmfb that the application "
            "loads without compiling it"
        )
    if "traced" not in passes.variants_of(journal.modules, journal.capture.level):
        return mistake
    for number in {number for scope in inits for number in scope.begin.parameters}:
        journal.weights[number] = stored_weights(source, source.weights(number))
    shadowed = {scope.key.context for scope in source.traced}
    scopes = [s for s in source.live if s.key.context not in shadowed and (s.finished or in_flight)]
    try:
        passes.run_pass(journal, source, scopes, TRACED)
    except ProgramError as error:
        journal.failure = journal.failure or str(error)

    def poison(number: int) -> bytes | None:
        module = journal.modules[number]
        return poisoned(module, uris[number], origins.build_of(module), journal.capture, True)

    if all(scope.finished for scope in source.live):
        passes.run_passes(journal, source, done=[UNTRACED, TRACED], poison=poison)
    return mistake


def traced_failure(bundle: BundleReader) -> str | None:
    """Tells of a failure that only the traced build had, which the application never saw."""
    own = {scope.identity for scope in bundle.live if succeeded(scope)}
    for scope in (scope for each in bundle.passes.values() for scope in each):
        if scope.identity in own and scope.end is not None and scope.end.error is not None:
            return (
                f"only the traced build failed: {scope.end.error}. If --source was given, check "
                "that the binary was compiled from it"
            )
    return None


def _stored(bundle: BundleReader, number: int) -> Module:
    program = bundle.program(number)
    held = {each.variant: bundle.blobs.read(each.digest).tobytes() for each in program.binaries}
    source = bundle.blobs.read(program.source).tobytes() if program.source else None
    return Module(program.file_name, program.backend, held, source, flags=program.flags)
