"""What rounding explains of an output whose dispatches were not traced, going by the outline."""

from __future__ import annotations

import collections
import functools
import math
from typing import NamedTuple

from iree_replay.bundle.reader import BundleReader, Scope
from iree_replay.bundle.records import Kernel, Outline, Site, tensors_in
from iree_replay.drift.tolerance import combined, kernel_allowance, plain_name, summed_by_arguments
from iree_replay.values.elements import ElementType


class _Link(NamedTuple):
    """A site, with the types of those of its results that count."""

    program: int
    position: int
    site: Site
    kernel: Kernel
    elements: list[ElementType]


class Chains:
    def __init__(self, bundle: BundleReader) -> None:
        self._bundle = bundle
        self._feeding = functools.lru_cache(maxsize=64)(self._find_feeding)
        self._runs = functools.lru_cache(maxsize=1)(self._count_runs)

    def allowance(self, scope: Scope, output: str | None = None) -> float | None:
        """As if all that may feed the output stood in one chain. None if that is not known.

        With no `output`, that is all that may run in the bundle. A loop's turns are counted if
        `scope` is traced.
        """
        links = self._feeding(scope.begin.module, scope.begin.function, output) if output else None
        if links is None and not self._reachable:
            return None
        sizes = (size for ref in tensors_in(scope.begin.arguments) for size in ref.shape)
        longest, runs, total = max(sizes, default=1), self._runs(scope), 0.0
        for link in self._reachable if links is None else links:
            summed = summed_by_arguments(link.site, scope) if link.site.summed else None
            once = kernel_allowance(link.kernel, link.elements, summed or longest)
            total = combined(once * math.sqrt(runs[link.program, link.position] or 1), total)
        return total

    def _count_runs(self, scope: Scope) -> collections.Counter[tuple[int | None, int]]:
        records = (execution.record for execution in self._bundle.executions(scope))
        return collections.Counter((record.program, record.position) for record in records)

    def _find_feeding(self, module: str, function: str, output: str) -> list[_Link] | None:
        programs = [each.id for each in self._bundle.programs.values() if each.name == module]
        outline = self._bundle.outline(programs[0]) if len(programs) == 1 else None
        for each in outline.functions if outline else ():
            names = [f"result {position}" for position in range(len(each.signature.results))]
            names += [f"argument {position}" for position in each.writes]
            bits = dict(zip(names, each.lineage, strict=False)).get(output)
            if each.signature.name == function and bits is not None:
                return self._links(programs[0], bits)
        return None

    @functools.cached_property
    def _reachable(self) -> list[_Link]:
        """Every site but those of the public functions that no call names."""
        calls = [scope.begin for scope in self._bundle.live if scope.call is not None]
        called = {plain_name(begin.function) for begin in calls}
        found = []
        for program in self._bundle.programs.values():
            outline = self._bundle.outline(program.id) or Outline()
            # A module that no call names is there for another to import from.
            named = any(begin.module == program.name for begin in calls)
            public = (each.signature.name for each in outline.functions if named)
            idle = {name for name in public if plain_name(name) not in called}
            found += [link for link in self._links(program.id) if link.site.function not in idle]
        return found

    def _links(self, program: int, bits: bytes | None = None) -> list[_Link]:
        outline = self._bundle.outline(program) or Outline()
        mask = -1 if bits is None else int.from_bytes(bits, "little")
        links, first = [], 0
        for position, site in enumerate(outline.sites):
            results = enumerate(site.results, first)
            first += len(site.results)
            if elements := [result.type.element for bit, result in results if mask >> bit & 1]:
                links.append(_Link(program, position, site, outline.kernels[site.kernel], elements))
        return links
