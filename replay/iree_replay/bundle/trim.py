"""Making a smaller bundle that still replays."""

from __future__ import annotations

import dataclasses
import itertools
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path

import xxhash

from iree_replay.bundle import frames
from iree_replay.bundle import records as r
from iree_replay.bundle.copying import copying
from iree_replay.bundle.reader import BundleReader, Scope
from iree_replay.bundle.statistics import summarize
from iree_replay.bundle.verify import verify
from iree_replay.bundle.writer import check_destination
from iree_replay.errors import DamagedBundleError, UsageError
from iree_replay.options import Capture, Description, Level, check_choice

_LEVELS = typing.get_args(Level)  # From the most kept to the least.


def trim(
    source: Path,
    destination: Path,
    *,
    calls: int | None = None,
    level: Level | None = None,
    reference_parameters: bool = False,
    parameter_paths: Mapping[str, Path] = types.MappingProxyType({}),
    description: Description | None = None,
    force: bool = False,
) -> None:
    """Keeps the first `calls` calls, lowers the capture level, or leaves weights in their file.

    `parameter_paths` gives the file of each scope whose weights were in memory, or have moved.
    """
    if calls is not None and calls < 0:
        raise UsageError(f"cannot keep {calls} calls; give zero or more")
    if level is not None:
        check_choice("capture level", level, Level)
    check_destination(destination, force)
    if problems := verify(source).problems:
        raise DamagedBundleError(
            f"{source} is damaged ({problems[0]}); salvage it with `iree-replay recover` first"
        )
    with BundleReader(source) as reader:
        header = dataclasses.replace(
            reader.header,
            capture=_lowered(reader.header.capture, level),
            description=_amended(reader.header.description, description or Description()),
        )
        live = _first_calls(reader.live, calls)
        gone = {s.identity for s in reader.live} - {s.identity for s in live}
        scopes = [s for run in _passes(reader, level) for s in run if s.identity not in gone]
        scopes.sort(key=lambda scope: scope.key.ordinal)
        ending, notes = reader.ending or r.Ending("cut"), list(reader.notes)
        if gone:
            notes.append(r.Note(f"trimmed to the first {calls} call{'s' * (calls != 1)}"))
            if _all_went_well(scopes, len(live)):
                ending = r.Ending("complete")  # Whatever went wrong is no longer in the bundle.
        programs, weights, contexts = _still_used(reader, scopes)
        weights, external = _relocated(
            reader, weights, reference_parameters, parameter_paths, destination
        )
        expectations = [
            e for e in reader.expectations.values() if (e.context, "execute", e.call) not in gone
        ]
        with copying(reader, destination, ending, lambda digest: digest not in external) as copy:
            copy.metadata(header, *notes, *programs, *weights, *contexts, *expectations)
            counts: dict[r.Pass, int] = {}
            for scope in scopes:
                count = counts.get(scope.key.run, 0)
                if level != "io" and scope.dispatch_count and scope.first_id != count:
                    raise UsageError(
                        f"keeping {calls} calls would renumber the dispatches of {scope}, which "
                        f"ran in another order when traced; keep more calls"
                    )
                counts[scope.key.run] = count + scope.dispatch_count
                dispatches = _dispatches(reader, scope, level)
                copy.scope(scope.key, scope.begin, dispatches, scope.end)


def _amended(old: Description, new: Description) -> Description:
    return Description(new.title or old.title, new.notes or old.notes, new.labels or old.labels)


def _lowered(capture: Capture, level: Level | None) -> Capture:
    if level is not None and _LEVELS.index(level) < _LEVELS.index(capture.level):
        raise UsageError(
            f"the bundle was captured at level {capture.level}, and trim cannot raise that to "
            f"{level}; record it again with --capture {level}"
        )
    return capture if level in (None, "full") else Capture(typing.cast(Level, level))


def _first_calls(live: list[Scope], calls: int | None) -> list[Scope]:
    """Everything up to the end of the last call kept, and the `deinit`s right after it."""
    positions = [at for at, scope in enumerate(live) if scope.call is not None]
    if calls is None or calls >= len(positions):
        return live
    stop = positions[calls - 1] + 1 if calls else positions[0]
    return [*live[:stop], *itertools.takewhile(lambda s: s.key.stage == "deinit", live[stop:])]


def _passes(reader: BundleReader, level: Level | None) -> list[list[Scope]]:
    if level != "io":
        return list(reader.passes.values())
    others = [scopes for run, scopes in reader.passes.items() if run.variant != "traced"]
    if not reader.live or reader.live[0].key.run.variant != "traced":
        return others
    # The next pass becomes the live one, so it must be the untraced one and hold every call.
    heir = others[0] if others and others[0][0].key.run == r.UNTRACED else []
    finished = {scope.identity: scope.finished for scope in heir}
    if all(s.identity in finished and finished[s.identity] >= s.finished for s in reader.live):
        return others
    return [reader.live, *others]


def _all_went_well(scopes: list[Scope], per_pass: int) -> bool:
    """Whether every pass ran all the kept scopes to a good end."""
    if len(scopes) != per_pass * len({scope.key.run for scope in scopes}):
        return False
    return all((end := scope.end) is not None and end.error is None for scope in scopes)


def _still_used(
    reader: BundleReader, scopes: list[Scope]
) -> tuple[list[r.Program], list[r.Parameters], list[r.Context]]:
    """All programs, weights and contexts but those that only dropped scopes used."""
    kept = set(scopes)
    dropped = [scope for run in reader.passes.values() for scope in run if scope not in kept]
    unused = _owners(dropped) - _owners(scopes)
    if any(kind == "program" for kind, _ in unused):
        unused -= {("program", e.record.program) for s in scopes for e in reader.executions(s)}
    return (
        [p for p in reader.programs.values() if ("program", p.id) not in unused],
        # A reference costs little, and any tensor may resolve through it.
        [
            p
            for p in reader.parameters.values()
            if ("weights", p.id) not in unused or not p.embedded
        ],
        [c for c in reader.contexts.values() if ("context", c.id) not in unused],
    )


def _owners(scopes: list[Scope]) -> set[tuple[str, int | None]]:
    owners: set[tuple[str, int | None]] = set()
    for scope in scopes:
        begin = scope.begin
        owners.add(("context", scope.key.context))
        owners.update(("program", program) for program in begin.programs)
        owners.update(("weights", parameters) for parameters in begin.parameters)
    return owners


def _dispatches(reader: BundleReader, scope: Scope, level: Level | None) -> Iterator[r.Dispatch]:
    def brief(ref: r.TensorRef) -> r.TensorRef:
        if not ref.kept:
            return ref
        statistics = summarize(reader.tensor(ref), detailed=True)
        return dataclasses.replace(ref, kept=False, statistics=statistics)

    for execution in () if level == "io" else reader.executions(scope):
        record = execution.record
        if level == "stats":
            results = None if record.results is None else tuple(map(brief, record.results))
            record = dataclasses.replace(record, operands=None, results=results)
        yield record


def _relocated(
    reader: BundleReader,
    weights: list[r.Parameters],
    drop: bool,
    paths: Mapping[str, Path],
    destination: Path,
) -> tuple[list[r.Parameters], set[r.Digest]]:
    """The records with their new paths, and the digests that proved to be in those files."""
    if unknown := paths.keys() - {parameters.scope for parameters in reader.parameters.values()}:
        known = ", ".join(sorted({repr(p.scope) for p in reader.parameters.values()})) or "none"
        raise UsageError(f"the bundle has no parameter scope {min(unknown)!r}; it has {known}")
    relocated, proven, unproven = [], set(), set()
    for parameters in weights:
        digests = {entry.digest for entry in parameters.entries if entry.digest is not None}
        if digests and (drop if parameters.embedded else parameters.scope in paths):
            path = _find_weights(reader, parameters, paths.get(parameters.scope))
            if destination.exists() and destination.samefile(path):
                raise UsageError(f"{destination} holds the weights; write the bundle elsewhere")
            parameters = dataclasses.replace(parameters, embedded=False, path=str(path))
            proven |= digests
        else:
            unproven |= digests
        relocated.append(parameters)
    return relocated, proven - unproven


def _find_weights(reader: BundleReader, parameters: r.Parameters, given: Path | None) -> Path:
    problem = f"the weights of scope {parameters.scope!r} have no file here"
    # Several files can share a scope, and only some of them may have moved.
    siblings = sum(other.scope == parameters.scope for other in reader.parameters.values()) > 1
    stored = reader.blobs.candidates(parameters) if given is None or siblings else []
    for path in filter(None, (*stored, given)):
        try:
            wrong = _first_mismatch(parameters, path)
        except OSError as error:
            problem = f"cannot read {path}: {error.strerror}"
            continue
        if wrong is None:
            return path.absolute()
        problem = f"{wrong.key!r} in {path} is not the recorded weight"
    raise UsageError(
        f"{problem}; give the file that was recorded with --parameters={parameters.scope}=FILE"
    )


def _first_mismatch(parameters: r.Parameters, path: Path) -> r.Parameter | None:
    size = path.stat().st_size
    with path.open("rb") as file:
        for entry in parameters.entries:
            if entry.digest is None:
                continue
            if not 0 <= entry.offset <= entry.offset + entry.length <= size:
                return entry
            file.seek(entry.offset)
            hashed = xxhash.xxh3_128()
            for start in range(0, entry.length, frames.CHUNK):
                hashed.update(file.read(min(frames.CHUNK, entry.length - start)))
            if hashed.digest() != entry.digest:
                return entry
    return None
