"""Comparing two recorders' dispatches while they run."""

from __future__ import annotations

import collections
import threading
from collections.abc import Hashable

from iree_replay.bundle.records import Digest
from iree_replay.drift import ruling
from iree_replay.drift.findings import Difference
from iree_replay.drift.pairing import summary_of
from iree_replay.drift.tolerance import combined, own_allowance, passed_on
from iree_replay.errors import DivergenceError
from iree_replay.options import Preset, Tolerance
from iree_replay.workflows.reading import Dispatch


class LiveComparison:
    """Give `first` to one Recorder as its `on_dispatch`, and `second` to the other.

    Neither side ever waits: a dispatch's results stay in memory until its twin has run. So run
    the two on threads of their own, or take turns call by call.
    """

    def __init__(
        self,
        *,
        stop: bool = False,
        tolerance: Preset = "default",
        atol: float | None = None,
        rtol: float | None = None,
    ) -> None:
        """With `stop`, both sides raise DivergenceError from the first divergence on."""
        self.compared = 0
        # The first pair of dispatches out of tolerance, and how their results differ.
        self.divergence: tuple[Dispatch, Dispatch] | None = None
        self.difference: Difference | None = None
        self._stop, self._tolerance = stop, Tolerance(tolerance, atol, rtol)
        self._waiting: tuple[dict[Hashable, Dispatch], dict[Hashable, Dispatch]] = {}, {}
        self._keys: dict[Dispatch, list[Hashable]] = {}
        self._seen: collections.Counter[Hashable] = collections.Counter()
        self._allowances: dict[Digest, float] = {}
        self._worst, self._untraced = 0.0, 0
        self._lock = threading.Lock()

    @property
    def unpaired(self) -> int:
        """How many dispatches, of both sides, were not compared with a twin."""
        return len(self._keys) + self._untraced

    def first(self, dispatch: Dispatch) -> None:
        self._offer(0, dispatch)

    def second(self, dispatch: Dispatch) -> None:
        self._offer(1, dispatch)

    def _offer(self, side: int, dispatch: Dispatch) -> None:
        with self._lock:
            if self.divergence is not None or dispatch.results is None:
                self._untraced += 1
            elif (twin := self._twin(side, dispatch)) is not None:
                self._compare(*((twin, dispatch) if side else (dispatch, twin)))
        if self._stop and self.divergence and self.difference:
            found = self.divergence[0]
            raise DivergenceError(
                f"the two sides diverge at dispatch {found.id}, {found.name}, by up to "
                f"{self.difference.max_abs_error:.3g}"
            )

    def _twin(self, side: int, dispatch: Dispatch) -> Dispatch | None:
        """The same site where the builds are alike; else the same work from the same line."""
        scope = dispatch.context, dispatch.scope, dispatch.call
        types = tuple(each.type for each in dispatch.results or ())
        line = tuple((dispatch.location or "").split(":")[-2:])
        likeness = scope, line, summary_of(dispatch.name), types
        self._seen[side, likeness] += 1
        keys: list[Hashable] = [
            (scope, dispatch.site, dispatch.name, dispatch.occurrence),
            (likeness, self._seen[side, likeness]),
        ]
        others = self._waiting[1 - side]
        twin = next((others[key] for key in keys if key in others), None)
        if twin is None:
            self._keys[dispatch] = keys
            self._waiting[side].update(dict.fromkeys(keys, dispatch))
        else:
            for key in self._keys.pop(twin):
                others.pop(key, None)
        return twin

    def _compare(self, first: Dispatch, second: Dispatch) -> None:
        ours, theirs = first._ran.record, second._ran.record
        inherited = self._worst
        if ours.operands is not None and theirs.operands is not None:
            differing = {ref.digest for ref in ours.operands} - {
                ref.digest for ref in theirs.operands
            }
            inherited = max(
                (self._allowances.get(each, self._worst) for each in differing), default=0
            )
        own = max(own_allowance(first._ran), own_allowance(second._ran))
        allowance = combined(own, inherited)
        tensors = ([each._load() for each in side.results or ()] for side in (first, second))
        difference = ruling.compare(next(tensors), next(tensors), self._tolerance, allowance)
        self.compared += 1
        if not difference.within_tolerance:
            self.divergence, self.difference = (first, second), difference
        elif not difference.identical:
            for ref in ours.results or ():
                self._allowances[ref.digest] = passed_on(own, ref, inherited)
                self._worst = max(self._worst, self._allowances[ref.digest])
