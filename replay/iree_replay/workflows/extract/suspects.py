"""Which side of a replay a repro is for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from iree_replay.bundle.reader import BundleReader
from iree_replay.drift.findings import Report, SideName, WrongSide
from iree_replay.workflows.replayer import Replay

OTHER: dict[SideName, SideName] = {"recorded": "replayed", "replayed": "recorded"}


@dataclass(frozen=True)
class Sides:
    job: Replay
    report: Report
    bundles: Mapping[SideName, BundleReader]

    @property
    def failed(self) -> WrongSide | None:
        """The side on which the program did not get to its end."""
        ends = ("failed", "crashed", "timeout")
        return together(each.side for each in self.report.failures if each.status in ends)

    def suspect(self, wrong: WrongSide | None) -> SideName:
        """Short of one wrong side, a replay that the user set up is the one in question."""
        if wrong in ("recorded", "replayed"):
            return wrong
        running = self.job.running
        chosen = running.build.flags or running.build.compiler or running.build.python
        return "replayed" if chosen or not running.device.startswith("local-") else "recorded"

    def doubts(self, wrong: WrongSide | None) -> list[str]:
        if wrong is not None or self.report.verdict == "match":
            return []
        return [f"No side was found wrong, so the repro assumes the {self.suspect(None)} one is."]


def together(found: Iterable[WrongSide | None]) -> WrongSide | None:
    sides = {each for each in found if each is not None}
    return "both" if len(sides) > 1 else next(iter(sides), None)
