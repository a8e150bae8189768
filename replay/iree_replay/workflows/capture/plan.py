"""What a capture is to do, as every process that takes part is told. Imports nothing heavy."""

from __future__ import annotations

import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from iree_replay.compiler.hooks import Compilation
from iree_replay.options import Build, Keeping

NEVER_RAN = (
    "a call had been made but had not run to its end when the recording ended, so it and any "
    "later calls of its context are missing"
)


@dataclass(frozen=True)
class Plan:
    path: Path
    keeping: Keeping
    # The sources of the binaries that the application loads but does not compile, in that order.
    sources: tuple[Compilation, ...]
    build: Build
    live: bool
    # A scratch folder that all the processes share.
    folder: Path

    def save(self, name: str, value: object) -> None:
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
            pickle.dump(value, file)
        Path(file.name).replace(self.folder / name)

    def load(self, name: str) -> Any:
        """None if nothing was saved under this name."""
        file = self.folder / name
        return pickle.loads(file.read_bytes()) if file.exists() else None


@dataclass(frozen=True)
class Interpreter:
    """Enough of the application's process to find the same IREE and devices again."""

    executable: str
    path: tuple[str, ...]
    variables: tuple[tuple[str, str], ...]
    directory: str
