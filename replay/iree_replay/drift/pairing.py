"""Which dispatch of one run corresponds to which of another."""

from __future__ import annotations

import collections
import re
from collections.abc import Hashable, Iterator
from typing import Literal, NamedTuple

from iree_replay.bundle.reader import BundleReader, Execution, Scope
from iree_replay.bundle.records import Outline
from iree_replay.drift.metrics import measure_stored
from iree_replay.drift.tolerance import Rule

# How far a twin is looked for, and how near its values must be to count as the same tensor.
_WINDOW = 12
_NEAR = 0.05


class Pair(NamedTuple):
    """`direct`: the same site of the same program. Otherwise, whether the values bear it out."""

    first: Execution | None
    second: Execution | None
    basis: Literal["direct", "confirmed", "guessed"] = "direct"


def same_structure(first: BundleReader, second: BundleReader) -> bool:
    """Whether both have the same dispatch sites, wired alike. Kernels' insides may differ."""
    return _structure(first) == _structure(second)


def pair(
    first: tuple[BundleReader, Scope], second: tuple[BundleReader, Scope], direct: bool
) -> Iterator[Pair]:
    """Every dispatch of the first scope in order, then those that only the second has."""
    ours, theirs = first[0].executions(first[1]), second[0].executions(second[1])
    if direct:
        return _by_site(ours, theirs)
    return _by_likeness(first[0], list(ours), second[0], list(theirs))


def summary_of(name: str) -> str:
    """`main_dispatch_4_matmul_2x3_f32` without the number, which other flags shift."""
    return re.sub(r".*_dispatch_\d+_?", "", name)


def wiring(outline: Outline) -> Hashable:
    """Equal for two builds of a program that divide its work alike."""
    names = [kernel.name for kernel in outline.kernels]
    return tuple((names[s.kernel], s.operands, s.results, s.scalars) for s in outline.sites)


def _structure(bundle: BundleReader) -> set[object]:
    shapes: set[object] = set()
    for number in bundle.programs:
        if outline := bundle.outline(number):
            shapes.add(wiring(outline))
        else:
            shapes.add(frozenset(e.name for s in bundle.traced[:4] for e in bundle.executions(s)))
    return shapes


def _by_site(ours: Iterator[Execution], theirs: Iterator[Execution]) -> Iterator[Pair]:
    """Reads ahead only where the two runs take different paths."""
    waiting: dict[Hashable, collections.deque[Execution]] = collections.defaultdict(
        collections.deque
    )
    for execution in ours:
        queue = waiting[_site(execution)]
        while not queue and (other := next(theirs, None)):
            waiting[_site(other)].append(other)
        yield Pair(execution, queue.popleft() if queue else None)
    rest = [*(other for queue in waiting.values() for other in queue), *theirs]
    yield from (Pair(None, other) for other in sorted(rest, key=lambda other: other.id))


def _site(execution: Execution) -> Hashable:
    return (execution.record.site if execution.site else None), execution.name


def _by_likeness(
    first: BundleReader, ours: list[Execution], second: BundleReader, theirs: list[Execution]
) -> Iterator[Pair]:
    located = all(execution.site for execution in ours + theirs)
    twins: dict[int, Pair] = {}
    # The second round finds what a moved line or a fused neighbour hid from the first.
    for use_place in (True, False):
        taken = {found.second.id for found in twins.values() if found.second}
        groups: dict[Hashable, tuple[list[Execution], list[Execution]]] = {}
        for side, (executions, done) in enumerate(((ours, twins.keys()), (theirs, taken))):
            for execution in executions:
                if execution.id not in done and execution.record.results:
                    key = _key(execution, located, use_place)
                    groups.setdefault(key, ([], []))[side].append(execution)
        for left, right in groups.values():
            for found in _match(first, left, second, right, guess=use_place):
                assert found.first is not None
                twins[found.first.id] = found
    yield from (twins.get(execution.id, Pair(execution, None)) for execution in ours)
    taken = {found.second.id for found in twins.values() if found.second}
    yield from (Pair(None, other) for other in theirs if other.id not in taken)


def _key(execution: Execution, located: bool, use_place: bool) -> Hashable:
    sizes = tuple(
        (r.element.is_float, r.element.bits, r.size) for r in execution.record.results or ()
    )
    if not use_place:
        return sizes
    # The file's name is left out: two copies of a program rarely share one.
    place = (execution.location or "").split(":")[-2:] if located else [summary_of(execution.name)]
    return (*place, sizes)


def _match(
    first: BundleReader,
    ours: list[Execution],
    second: BundleReader,
    theirs: list[Execution],
    guess: bool,
) -> Iterator[Pair]:
    """Pairs by value, keeping the order. What lies between two such pairs is paired by order."""
    start = 0
    unmatched: list[Execution] = []
    for other in theirs:
        distances = []
        reach = _WINDOW + min(len(unmatched), 8 * _WINDOW)
        for at in range(start, min(len(ours), start + reach)):
            distances.append((_distance(first, ours[at], second, other), at))
            if distances[-1][0] < 1e-4:
                break
        distance, at = min(distances, default=(1.0, 0))
        if distance > (_NEAR if guess else 1e-4):
            unmatched.append(other)
            continue
        yield from _by_order(ours[start:at], unmatched) if guess else ()
        yield Pair(ours[at], other, "confirmed")
        start, unmatched = at + 1, []
    yield from _by_order(ours[start:], unmatched) if guess else ()


def _by_order(ours: list[Execution], theirs: list[Execution]) -> Iterator[Pair]:
    # From the end: of the dispatches that one source line becomes, the last gives its value.
    for execution, other in zip(reversed(ours), reversed(theirs), strict=False):
        yield Pair(execution, other, "guessed")


def _distance(
    first: BundleReader, ours: Execution, second: BundleReader, theirs: Execution
) -> float:
    worst = 0.0
    for a, b in zip(ours.record.results or (), theirs.record.results or (), strict=True):
        low, high = a.statistics.minimum, a.statistics.maximum
        moved = max(abs(low - b.statistics.minimum), abs(high - b.statistics.maximum))
        if moved > 0.5 * max(abs(low), abs(high)):
            return 1.0  # Too far apart to be worth reading.
        worst = max(worst, measure_stored((first, a), (second, b), Rule()).relative_l2)
    return worst
