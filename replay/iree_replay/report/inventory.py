"""What `devices` prints."""

from __future__ import annotations

import shlex
from typing import TextIO

from iree_replay.drift.inventory import Inventory, TypeCheck
from iree_replay.report.text import Screen, clipped


def write(found: Inventory, stream: TextIO) -> None:
    screen = Screen(stream)
    screen.heading("Devices")
    screen.table(
        [
            [each.device, each.name + ", a software driver" * each.software, each.driver_version]
            for each in found.devices
            if each.problem is None
        ]
    )
    if unusable := [[each.device, each.problem] for each in found.devices if each.problem]:
        screen.heading("Not usable")
        screen.table(unusable)
    if found.checks:
        _checks(screen, found.checks)


def _checks(screen: Screen, checks: list[TypeCheck]) -> None:
    rows: dict[str, list[str]] = {}
    for each in checks:
        status = each.status.upper() if each.status in ("wrong", "failed") else each.status
        rows.setdefault(each.type, [each.type]).append(status)
    screen.heading("Element types", "converted to another type and back, against NumPy")
    screen.table(list(rows.values()), ["", *dict.fromkeys(each.device for each in checks)])
    bad = [each for each in checks if each.status in ("wrong", "failed")]
    screen.section(
        "Faults", [clipped(f"{each.type} on {each.device}: {each.detail}", 200) for each in bad]
    )
    reasons = (f"{c.type} on {c.device}: {c.detail}" for c in checks if c.status == "unsupported")
    screen.section("Unsupported", [clipped(each, 120) for each in reasons])
    if kept := next((each.bundle for each in bad if each.bundle), None):
        screen.heading("Next", f"iree-replay run {shlex.quote(kept)}")
    elif bad:
        screen.heading("Next", "give --keep DIR for a bundle of each, which `run` can blame")
