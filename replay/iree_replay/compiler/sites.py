"""Finding the dispatch sites of a flow module, and numbering the tensors that they use."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from iree_replay.bundle.records import Operand
from iree_replay.compiler import mlir


@dataclass(frozen=True)
class Found:
    dispatch: mlir.DispatchOp
    block: int
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]


class Sites:
    """A value has one number in each block that uses it, and an immutable global one in all.

    So a value that is traced once where it is numbered arrives once for each run of its users.
    """

    def __init__(self, module: Any) -> None:
        self.found: list[Found] = []
        # The global behind each constant's number.
        self.constants: dict[int, Any] = {}
        self._numbers: dict[Hashable, int] = {}
        self._blocks = 0
        self._immutable = {
            mlir.symbol(op): op
            for op in mlir.children(module.operation, "util.global")
            if mlir.attribute(op, "is_mutable") is None
        }
        for function in mlir.children(module.operation, "util.initializer"):
            self._visit(function, initializing=True)
        for function in mlir.children(module.operation, "util.func", "func.func"):
            self._visit(function, initializing=False)

    def _visit(self, parent: Any, initializing: bool) -> None:
        for block in (block for region in parent.regions for block in region.blocks):
            number = self._blocks = self._blocks + 1
            for operation in (op.operation for op in block.operations):
                if operation.name != "flow.dispatch":
                    self._visit(operation, initializing)
                    continue
                dispatch = mlir.DispatchOp(operation)
                operands, results = (
                    tuple(self._operand(each.value, number, initializing) for each in tensors)
                    for tensors in (dispatch.operands, dispatch.results)
                )
                self.found.append(Found(dispatch, number, operands, results))

    def _operand(self, value: Any, block: int, initializing: bool) -> Operand:
        type_ = mlir.tensor_type(value.type)
        static = value.type.has_static_shape
        source = mlir.definition(value)
        while static and source is not None and source.name == "flow.tensor.reshape":
            value = source.operands[0]
            source = mlir.definition(value)
        name = None
        if source is not None and source.name == "util.global.load":
            name = source.attributes["global"].value
        constant = name in self._immutable and value.type.has_static_shape and not initializing
        number = self._numbers.setdefault(name if constant else (block, value), len(self._numbers))
        if constant:
            self.constants[number] = self._immutable[str(name)]
        return Operand(type_, number, constant)
