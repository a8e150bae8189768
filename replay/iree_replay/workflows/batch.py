"""Working through a list in a child, where an item that crashes or hangs costs only itself."""

from __future__ import annotations

import importlib
import pickle
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from iree_replay.workflows.child import ChildDiedError, Supervisor


def run_each(
    supervisor: Supervisor, job: str, items: Sequence[object], *arguments: object
) -> list[Any]:
    """Gives each item's result, or the ChildDiedError that it caused.

    `job` takes the items that are left and the arguments, and returns the function that works on
    one item. A death before it returns is raised, since no item is to blame.
    """
    results: list[Any] = []
    while len(results) < len(items):
        folder = Path(tempfile.mkdtemp(dir=supervisor.scratch)) / "results"
        deaths = []
        try:
            supervisor.run("batch:work", job, items[len(results) :], arguments, folder)
        except ChildDiedError as died:
            if not folder.exists():
                raise
            deaths.append(died)
        results += [pickle.loads(each.read_bytes()) for each in sorted(folder.iterdir())] + deaths
    return results[: len(items)]


def work(job: str, items: Sequence[object], arguments: Sequence[object], folder: Path) -> None:
    """The child's side."""
    module, _, name = job.partition(":")
    prepare = getattr(importlib.import_module(f"iree_replay.workflows.{module}"), name)
    one = prepare(items, *arguments)
    folder.mkdir()
    for number, item in enumerate(items):
        result = pickle.dumps(one(item))
        (folder / f"{number:09}").write_bytes(result)
