"""How work tells whoever started it what it is doing. In a library call, nobody listens."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias

Event: TypeAlias = Literal["step", "busy", "idle", "milestone"]

_listeners: list[Callable[[Event, object], None]] = []


def listen(listener: Callable[[Event, object], None]) -> None:
    _listeners.append(listener)


def step(text: str) -> None:
    _tell("step", text)


def milestone(what: object) -> None:
    """Marks how far the work got, for the parent to go on from if this process dies."""
    _tell("milestone", what)


@contextlib.contextmanager
def on_device() -> Iterator[None]:
    """The time that `--timeout` limits."""
    _tell("busy", None)
    try:
        yield
    finally:
        _tell("idle", None)


def _tell(event: Event, detail: object) -> None:
    for listener in _listeners:
        listener(event, detail)
