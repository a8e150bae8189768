"""Wrapping another library's functions in place, and putting them back."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._applied: list[tuple[object, str, object, object]] = []

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """From now on, `wrapper` is called instead, with the original as its first argument."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if not self._applied:  # Someone kept this function, or is calling it during `undo`.
                return original(*args, **kwargs)
            return wrapper(original, *args, **kwargs)

        self._applied.append((owner, name, original, patched))
        _replace(owner, name, original, patched)

    def undo(self) -> None:
        applied, self._applied = self._applied, []
        for owner, name, original, patched in applied:
            _replace(owner, name, patched, original)


def _replace(owner: object, name: str, old: object, new: object) -> None:
    setattr(owner, name, new)
    if isinstance(owner, ModuleType):
        # Every `from owner import name` made a copy.
        for module in list(sys.modules.values()):
            if issubclass(type(module), ModuleType):
                # Plain attribute access would make a lazily loaded module load.
                names = object.__getattribute__(module, "__dict__")
                if names.get(name) is old:
                    names[name] = new
