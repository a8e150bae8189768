"""Replaying every bundle on every device. Whatever goes wrong in a cell costs only that cell."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path

from iree_replay.drift.baseline import Baseline
from iree_replay.drift.findings import Report
from iree_replay.drift.matrix import Cell, Matrix, cell_of, error_cell, matrix_of
from iree_replay.errors import Error, UsageError
from iree_replay.workflows.matrix.cluster import connect
from iree_replay.workflows.matrix.executors import Executor, Local, Outcome, Task

SUFFIX = ".ireebundle"


@dataclass(frozen=True)
class Found:
    path: Path
    name: str


def find_bundles(paths: Sequence[Path]) -> list[Found]:
    """Each bundle once. A path that is no folder is taken as it is, to fail in its own cells."""
    found: dict[str, Found] = {}
    for path in paths:
        if not path.is_dir():
            found.setdefault(os.path.realpath(path), Found(path, path.name))
            continue
        inside = sorted(_below(path, set()))
        if not inside:
            raise UsageError(f"there is no *{SUFFIX} in {path}; give bundles, or a folder of them")
        for each in inside:
            found.setdefault(os.path.realpath(each), Found(each, each.relative_to(path).as_posix()))
    return _named_apart(list(found.values()))


def _named_apart(found: list[Found]) -> list[Found]:
    """Namesakes get their paths below the folder that they share."""
    namesakes = collections.defaultdict(list)
    for each in found:
        namesakes[each.name].append(os.path.abspath(each.path))  # noqa: PTH100
    shared = {name: os.path.commonpath(paths) for name, paths in namesakes.items() if paths[1:]}
    return [
        Found(e.path, os.path.relpath(e.path, shared[e.name])) if e.name in shared else e
        for e in found
    ]


def _below(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Unlike `rglob`, this follows links and passes over no folder that it cannot read."""
    seen.add(folder.resolve())
    try:
        for path in sorted(folder.iterdir()):
            if path.name.startswith("."):
                continue
            if path.is_dir():
                yield from () if path.resolve() in seen else _below(path, seen)
            elif path.suffix.lower() == SUFFIX:
                yield path
    except OSError as error:
        raise UsageError(f"cannot list {folder}: {error.strerror}; check its permissions") from None


def run_matrix(
    task: Task,
    bundles: Sequence[Found],
    devices: Sequence[str],
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    baseline: Path | None = None,
    on_cell: Callable[[Cell, int, int], None] | None = None,
) -> Matrix:
    """Runs `task` with each bundle and device in place of its own.

    `on_cell` gets each cell as it finishes, with the number finished and the number in all.
    """
    earlier = None if baseline is None else Baseline.read(baseline)
    places = [(bundle, device) for bundle in bundles for device in dict.fromkeys(devices)]

    def run(at: int) -> tuple[int, Cell]:
        bundle, device = places[at]
        running = dataclasses.replace(
            task.running, device=device, shared_parameters=len(bundles) > 1
        )
        own = dataclasses.replace(task, bundle=bundle.path, running=running)
        return at, run_cell(own, bundle.name, executor)

    finished: dict[int, Cell] = {}
    with (
        contextlib.nullcontext(Local()) if scheduler is None else connect(scheduler) as executor,
        # This pool's threads are daemons, so Ctrl-C does not wait for the cells under way.
        ThreadPool(min(jobs or executor.jobs, len(places))) as pool,
    ):
        for at, cell in pool.imap_unordered(run, range(len(places))):
            finished[at] = cell
            if on_cell:
                on_cell(cell, len(finished), len(places))
    cells = [finished[at] for at in range(len(places))]
    return earlier.judge(cells, task.judging.outputs_only) if earlier else matrix_of(cells)


def run_cell(task: Task, name: str, executor: Executor) -> Cell:
    try:
        outcome = executor.run(task)
    except Exception as error:  # Even a fault of ours must not cost the other cells.
        outcome = Outcome(Error(f"unexpected {error!r}; run this bundle alone to see where"))
    result, bundle, device = outcome.result, str(task.bundle), task.running.device
    if isinstance(result, Report):
        return cell_of(result, bundle, name, device, outcome.worker)
    return error_cell(result, bundle, name, device, outcome.worker)
