"""Where a flow module's values come from, which a run that traces less cannot show."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable
from typing import Any

from iree_replay.compiler import mlir
from iree_replay.compiler.sites import Found

# Each result is the operand at its position.
_PASSING = ("hal.tensor.barrier", "util.optimization_barrier", "util.assume.int")
# What these give was put there by code that is not followed.
_OPAQUE = ("util.list.get", "util.global.load.indirect", "flow.call")
_UNKNOWN = object()


class Lineage:
    """Where it is not plain what a value is made of, it is taken to be made of more."""

    def __init__(self, module: Any, sites: list[Found]) -> None:
        # For each value, operation, global's name and function's result, what it is made of.
        self._parts: dict[Hashable, list[Hashable]] = collections.defaultdict(list)
        results = (result.value for site in sites for result in site.dispatch.results)
        self._bits = {value: bit for bit, value in enumerate(results)}
        functions = mlir.children(module.operation, "util.func", "func.func")
        self._bodies = {mlir.symbol(op): list(op.regions[0].blocks) for op in functions}
        for function in functions + mlir.children(module.operation, "util.initializer"):
            for operation in mlir.descendants(function):
                self._link(operation, function)

    def of_result(self, function: str, position: int) -> bytes | None:
        return self.of((function, position))

    def of(self, *values: Hashable) -> bytes | None:
        """A bit for each result of each site, set if it may feed a value. None if unknown."""
        bits = bytearray(-(-len(self._bits) // 8))
        seen, pending = set(values), list(values)
        while pending:
            node = pending.pop()
            if node is _UNKNOWN:
                return None
            if (bit := self._bits.get(node)) is not None:
                bits[bit // 8] |= 1 << bit % 8
            new = set(self._parts.get(node, ())) - seen
            seen |= new
            pending += new
        return bytes(bits)

    def _link(self, operation: Any, function: Any) -> None:
        name, operands, results = operation.name, list(operation.operands), list(operation.results)
        if name in _PASSING:
            self._pair(results, operands)
        elif name == "util.global.load":
            self._pair(results, [operation.attributes["global"].value])
        elif name == "util.global.store":
            self._pair([operation.attributes["global"].value], operands)
        elif name in ("util.return", "func.return"):
            if function.name != "util.initializer":
                self._pair(((mlir.symbol(function), at) for at in range(len(operands))), operands)
        elif name in ("util.call", "func.call"):
            callee = operation.attributes["callee"].value
            body = self._bodies.get(callee)
            self._pair(body[0].arguments if body else (), operands)
            self._pair(results, ((callee, at) if body else _UNKNOWN for at in range(len(results))))
        else:
            blocks = [*operation.successors, *(b for r in operation.regions for b in r.blocks)]
            node = object()
            self._parts[node] += [_UNKNOWN] if name in _OPAQUE else operands
            for region in operation.regions:
                for block in region.blocks:
                    self._parts[node] += block.operations[len(block.operations) - 1].operands
            for value in (*results, *(each for block in blocks for each in block.arguments)):
                self._parts[value].append(node)

    def _pair(self, wholes: Iterable[Hashable], parts: Iterable[Hashable]) -> None:
        for whole, part in zip(wholes, parts, strict=False):
            self._parts[whole].append(part)


def summed_axes(dispatch: mlir.DispatchOp) -> tuple[tuple[int, int], ...]:
    """The arguments' axes that a dispatch sums over, as far as its dynamic dimensions tell.

    Those are the dimensions of an operand that no result has; in a softmax, the last one.
    """
    smallest = min(dispatch.results, key=lambda each: each.value.type.rank, default=None)
    if smallest is None:
        return ()
    kept = collections.Counter(map(_origin, smallest.dims))
    sizes = (collections.Counter(map(_origin, each.dims)) for each in dispatch.operands)
    gone = [size for each in sizes for size in each - kept]
    axes = list(dict.fromkeys(gone or map(_origin, smallest.dims[-1:])))
    return tuple(axes) if all(isinstance(axis, tuple) for axis in axes) else ()


def _origin(size: Any) -> Any:
    """The function's argument and its axis, if that is where the size is read. Else the size."""
    source = mlir.definition(size)
    while source is not None and source.name in _PASSING:
        size = source.operands[list(source.results).index(size)]
        source = mlir.definition(size)
    if source is not None and source.name == "hal.buffer_view.dim":
        view = source.operands[0]
        function = view.owner.owner.operation if mlir.definition(view) is None else None
        if function is not None and function.name == "util.func":
            arguments = list(function.regions[0].blocks[0].arguments)
            if view in arguments:
                return arguments.index(view), source.attributes["index"].value
    return size
