"""The work of `record` and `prepare`, which runs in a child process."""

from __future__ import annotations

from pathlib import Path

from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.records import Expectation, Threshold
from iree_replay.compiler import targets
from iree_replay.drift import calls
from iree_replay.drift.contents import Contents
from iree_replay.drift.summary import contents_of
from iree_replay.errors import ProgramError
from iree_replay.options import Capture, Invocation, Keeping, Running
from iree_replay.runtime import devices, transfer
from iree_replay.runtime.parameters import load_weights
from iree_replay.values import literals, outputs
from iree_replay.values.elements import ElementType
from iree_replay.values.tensor import Value
from iree_replay.workflows import programs
from iree_replay.workflows.environment import new_header
from iree_replay.workflows.jobs import Recorded
from iree_replay.workflows.live import Entry, Linked, Live, poisoned
from iree_replay.workflows.recording import Recording


def record(path: Path, invocation: Invocation, running: Running, keeping: Keeping) -> Recorded:
    """With no device, or no capture options, those of a prepared bundle apply."""
    uri, capture = running.device or "local-task", keeping.capture
    if programs.names_bundle(invocation.programs[0]):
        with BundleReader(Path(str(invocation.programs[0]))) as prepared:
            uri = running.device or prepared.header.prepared_for or uri
            capture = prepared.header.capture if capture == Capture() else capture
    flags, build = running.runtime_flags, running.build
    header = new_header(
        capture, keeping.description, runtime_flags=flags, unbuffered=keeping.unbuffered
    )
    with Recording(path, header, force=keeping.force) as recording:
        devices.apply_flags(flags)
        device = devices.open_device(uri)
        weights = [load_weights(*each) for each in running.parameters]
        given = invocation.programs, invocation.sources
        linked = Linked.build(*given, uri, build, capture, alone=True)
        linked.weights += weights
        entry = linked.entry(invocation.function)
        outputs.check_outputs(invocation.outputs, len(entry.signature.results), force=keeping.force)
        live = Live(recording, device, build, keeping.parameter_policy)
        _call(live, linked, entry, invocation)
        live.complete(running.repeat, own_device=True)
    with BundleReader(path) as bundle:
        printed = _write_outputs(bundle, invocation)
        statistics = devices.allocator_statistics(device) if invocation.print_statistics else ""
        return Recorded(contents_of(bundle, checked=True), printed, statistics)


def prepare(path: Path, invocation: Invocation, running: Running, keeping: Keeping) -> Contents:
    uri, build, capture = running.device, running.build, keeping.capture
    header = new_header(capture, keeping.description, prepared_for=uri)
    targets.backends_of(uri)
    with Recording(path, header, force=keeping.force) as recording:
        weights = [load_weights(*each) for each in running.parameters]
        given = list(map(programs.read_program, invocation.programs))
        sources = list(map(programs.read_program, invocation.sources))
        linked = len(given) > 1
        modules = programs.build_modules(
            given, sources, uri, build, capture, linked=linked, portable=True
        )
        for module in modules:
            # The machine that records cannot make this build when it turns out to need it.
            undefined = module.outline and module.outline.has_undefined
            if undefined and (binary := poisoned(module, uri, build, capture, linked)):
                module.binaries["poisoned"] = binary
            if module.backend == "cuda" and "cuda-target" not in " ".join(
                module.flags + module.target_flags
            ):
                module.notes.append(
                    "compiled for the compiler's default CUDA target; to suit the card, give "
                    "--compile-flag=--iree-cuda-target=sm_80 (sm_89 for Ada and Hopper)"
                )
        for module, name in zip(modules, Linked(modules).names, strict=True):
            recording.journal.add_program(module, name)
        for each in weights:
            recording.journal.add_weights(each, keeping.parameter_policy)
    with BundleReader(path) as bundle:
        return contents_of(bundle)


def _call(live: Live, linked: Linked, entry: Entry, invocation: Invocation) -> None:
    inputs = literals.parse_inputs(invocation.inputs, entry.signature)
    expected = (
        literals.parse_expected(invocation.expected, entry.signature) if invocation.expected else []
    )
    journal = live.recording.journal
    try:
        session = live.start(linked)
        if expected:
            journal.writer.metadata(_expectation(live, expected, invocation))
        arguments = [transfer.upload(live.device, value) for value in inputs]
        del inputs
        session.call(entry.module, entry.signature.name, arguments)
    except ProgramError as error:
        journal.failure = journal.failure or str(error)


def _expectation(live: Live, expected: list[Value], invocation: Invocation) -> Expectation:
    values = tuple(map(live.recording.journal.writer.value, expected))
    thresholds = tuple(
        Threshold(ElementType.parse(name), atol) for name, atol in invocation.thresholds
    )
    return Expectation(0, 0, values, thresholds, invocation.rtol)


def _write_outputs(bundle: BundleReader, invocation: Invocation) -> str:
    scope = next((each for each in bundle.judged if each.call is not None), None)
    if scope is None or scope.end is None or not calls.succeeded(scope):
        return ""
    printed = f"EXEC @{scope.begin.function}\n"
    if invocation.outputs or not invocation.expected:
        results = list(map(bundle.value, scope.end.results))
        printed += outputs.write_outputs(
            invocation.outputs, results, max_elements=invocation.max_elements
        )
    return printed
