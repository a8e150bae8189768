"""A bundle's weights, ready for a replay: embedded, where they were, or where the user says."""

from __future__ import annotations

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

from iree_replay.bundle.frames import digest_of
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.records import Parameter, Parameters
from iree_replay.errors import UsageError
from iree_replay.options import Running
from iree_replay.runtime.parameters import Weight, Weights, load_weights


def relocate(bundle: BundleReader, running: Running) -> None:
    """Points the bundle at other files, each of whose weights must be the recorded one."""
    scopes = sorted({each.scope for each in bundle.parameters.values()})
    for scope, _ in running.parameters:
        if scope not in scopes and not running.shared_parameters:
            held = ", ".join(map(repr, scopes)) or "none"
            raise UsageError(f"the bundle has no weights of scope {scope!r}; its scopes: {held}")
    files = [load_weights(scope, path) for scope, path in running.parameters]
    for number, recorded in bundle.parameters.items():
        candidates = [each for each in files if each.scope == recorded.scope]
        try:
            if candidates:
                bundle.parameters[number] = _found(recorded, candidates)
                bundle.blobs.refer(bundle.parameters[number])
        except UsageError:
            has_own = recorded.embedded or bundle.blobs.candidates(recorded)
            if not (running.shared_parameters and has_own):
                raise


def stored_weights(bundle: BundleReader, recorded: Parameters) -> Weights:
    """Reads every weight now, so that a missing or wrong one is refused before anything runs."""

    def weight(entry: Parameter) -> Weight:
        read = None if entry.digest is None else bundle.blobs.read(entry.digest, entry.length).view
        return Weight(entry.key, entry.length, read, entry.splat, entry.offset)

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return Weights(recorded.scope, tuple(pool.map(weight, recorded.entries)))


def _found(recorded: Parameters, candidates: list[Weights]) -> Parameters:
    problems = []
    for file in candidates:
        offered = {entry.key: entry for entry in file.entries}
        wrong = [e.key for e in recorded.entries if e.digest and not _same(e, offered.get(e.key))]
        if not wrong:
            entries = tuple(
                dataclasses.replace(entry, offset=offered[entry.key].offset)
                if entry.digest
                else entry
                for entry in recorded.entries
            )
            return dataclasses.replace(recorded, entries=entries, path=str(file.path))
        what = "is not the recorded weight" if wrong[0] in offered else "is missing"
        more = f" ({len(wrong) - 1} more are wrong or missing)" * (len(wrong) > 1)
        problems.append((len(wrong), f"{wrong[0]!r} in {file.path} {what}{more}"))
    raise UsageError(
        f"{min(problems)[1]}; give the file that scope {recorded.scope!r} was recorded with"
    )


def _same(recorded: Parameter, offered: Weight | None) -> bool:
    if offered is None or offered.read is None or offered.length != recorded.length:
        return False
    return digest_of(offered.read()) == recorded.digest
