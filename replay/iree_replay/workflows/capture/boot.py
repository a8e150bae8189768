"""Copied into a scratch folder as `sitecustomize`, which every Python process imports at start-up.

It loads nothing until the process imports IREE, and must parse in any Python that may be started.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_WATCHED = ("iree.runtime", "iree.compiler.tools.core", "iree.compiler.api.ctypes_dl")
_LENT = ("iree_replay", "msgpack", "zstandard", "xxhash", "platformdirs", "ml_dtypes")
_SITE = os.path.dirname(__file__)  # noqa: PTH120
_FOLDER = os.path.dirname(_SITE)  # noqa: PTH120


def _tell(event: str, detail: object) -> None:
    """Opens the pipe each time, since an application may close descriptors that are not its own."""
    # A short line reaches a pipe in one piece, whoever else is writing.
    line = json.dumps([event, detail[:600] if isinstance(detail, str) else detail]) + "\n"
    with contextlib.suppress(OSError), open(f"{_FOLDER}/events", "r+b", 0) as pipe:  # noqa: PTH123
        pipe.write(line.encode())


class _Finder:
    """Tells of IREE's modules once they are imported, and from then on lends ours."""

    def __init__(self) -> None:
        self._roots: list[str] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        find = importlib.machinery.PathFinder.find_spec
        if name in _LENT and self._roots:
            return (name != "iree_replay" and find(name)) or find(name, self._roots)
        if name not in _WATCHED:
            return None
        others = (each for each in sys.meta_path if not isinstance(each, _Finder))
        spec: Any = next(
            filter(None, (each.find_spec(name, path, target) for each in others)), None
        )
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                if module.__name__ == name:
                    self._attach(name)

            spec.loader.exec_module = exec_module
        return spec

    def _attach(self, name: str) -> None:
        try:
            if sys.version_info < (3, 11):  # noqa: UP036
                raise ImportError("it needs Python 3.11 or later")
            with open(f"{_FOLDER}/roots") as file:  # noqa: PTH123
                self._roots = json.load(file)
            inside = importlib.import_module("iree_replay.workflows.capture.inside")
            inside.attach(name, _FOLDER, _tell)
        except Exception as error:
            _tell(
                "failed",
                f"iree-replay does not load in {sys.executable}: {error}. Install msgpack, "
                "zstandard and xxhash there",
            )


if __name__ == "sitecustomize":
    _tell("started", None)
    sys.meta_path.insert(0, _Finder())
    sys.path[:] = [each for each in sys.path if each != _SITE]
    # This file hides any other of its name, which must run as it would have.
    _ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = _ours
    else:
        importlib.import_module(__name__)
