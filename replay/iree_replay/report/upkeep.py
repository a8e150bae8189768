"""What `verify` and `recover` print."""

from __future__ import annotations

from typing import TextIO

from iree_replay.bundle.recover import Recovery
from iree_replay.bundle.verify import Verification
from iree_replay.drift.plural import count
from iree_replay.report.text import Screen, size


def write_verification(found: Verification, stream: TextIO) -> None:
    screen = Screen(stream)
    counts = count(found.call_count, "call"), count(found.dispatch_count, "dispatch")
    held = ", ".join([size(found.size), *counts])
    if found.ok:
        screen.heading("SOUND", f"{held}; the run's status is {found.status}", "green")
        return
    screen.heading("DAMAGED", f"{held} can be read", "red")
    for problem in found.problems:
        screen.line(problem)
    screen.heading("Next", "iree-replay recover BUNDLE -o recovered.ireebundle")


def write_recovery(found: Recovery, stream: TextIO) -> None:
    screen = Screen(stream)
    held = f"{count(found.call_count, 'call')} and {count(found.dispatch_count, 'dispatch')}"
    screen.heading("Recovered", held + "; nothing was lost" * (not found.lost))
    screen.section("Lost", found.lost)
