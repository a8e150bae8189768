"""Rewriting a kernel to compute in a wider float type, so that it can act as the referee."""

from __future__ import annotations

import re
from typing import Any

from iree.compiler import ir

from iree_replay.compiler import mlir
from iree_replay.compiler.outline import spell_out

_BINDING = re.compile(r"(!\w+\.dispatch\.tensor<\w+:)(.*)>", re.S)
# The CPU backend links no maths library, and approximates functions in f32 only.
_NATIVE_MATH = frozenset(
    f"math.{name}" for name in ("absf", "sqrt", "rsqrt", "floor", "ceil", "copysign")
)
_ENCODINGS = ("iree_encoding.set_encoding", "iree_encoding.unset_encoding")


class Widener:
    """Widens floats to `width`, and drops encodings. With no width, it changes nothing."""

    def __init__(self, width: str | None) -> None:
        self._wide = None if width is None else ir.Type.parse(width)

    def type(self, type_: Any) -> Any:
        if self._wide is None:
            return type_
        if isinstance(type_, ir.FloatType):
            return self._wide
        if isinstance(type_, ir.ComplexType):
            return ir.ComplexType.get(self._wide)
        if mlir.is_tensor(type_):
            return ir.RankedTensorType.get(type_.shape, self.type(type_.element_type))
        if match := _BINDING.fullmatch(str(type_)):
            return ir.Type.parse(f"{match[1]}{self.type(ir.Type.parse(match[2]))}>")
        return type_

    def executable(self, executable: Any) -> None:
        spell_out(executable)
        for inner in mlir.children(executable, "builtin.module"):
            for function in mlir.children(inner, "func.func"):
                self._function(function)

    def _function(self, function: Any) -> None:
        # What each operation took and gave must be noted before any type changes.
        before = [
            (op, [value.type for value in op.operands], [value.type for value in op.results])
            for op in mlir.descendants(function)
        ]
        entry = function.regions[0].blocks[0]
        scalars = [(v, v.type) for v in entry.arguments if isinstance(v.type, ir.FloatType)]
        for operation in [function, *(op for op, _, _ in before)]:
            blocks = (block for region in operation.regions for block in region.blocks)
            for value in [*operation.results, *(v for block in blocks for v in block.arguments)]:
                value.set_type(self.type(value.type))
        for value, type_ in scalars:
            with ir.InsertionPoint.at_block_begin(entry):
                self._narrow(value, type_)
        signature = ir.FunctionType.get([value.type for value in entry.arguments], [])
        function.attributes["function_type"] = ir.TypeAttr.get(signature)
        for operation, operands, results in before:
            self._repair(operation, operands, results)

    def _repair(self, operation: Any, operands: list[Any], results: list[Any]) -> None:
        name = operation.name
        if name in ("arith.extf", *_ENCODINGS):
            _bypass(operation)
        elif name == "arith.constant":
            self._constant(operation, results[0])
        elif name == "complex.constant":
            parts = [ir.FloatAttr.get(self._wide, p.value) for p in operation.attributes["value"]]
            operation.attributes["value"] = ir.ArrayAttr.get(parts)
        elif name == "arith.truncf":
            # The program asked for this rounding, so the referee keeps it.
            self._compute_in(operation, [results[0]], results)
            _bypass(operation)
        elif name in ("arith.bitcast", "arith.scaling_extf", "arith.scaling_truncf"):
            self._compute_in(operation, operands, results)
        elif name == "arith.remf" or (name.startswith("math.") and name not in _NATIVE_MATH):
            single = [
                ir.F32Type.get() if isinstance(each, ir.FloatType) else each
                for each in operands + results
            ]
            self._compute_in(operation, single[: len(operands)], single[len(operands) :])

    def _compute_in(self, operation: Any, operands: list[Any], results: list[Any]) -> None:
        with ir.InsertionPoint(operation):
            for position, type_ in enumerate(operands):
                value = operation.operands[position]
                if value.type == ir.F64Type.get() and type_.width < 32:
                    # The CPU backend narrows to small floats from f32 only.
                    value = mlir.create("arith.truncf", [value], ir.F32Type.get())
                if value.type != type_:
                    operation.operands[position] = mlir.create("arith.truncf", [value], type_)
        with ir.InsertionPoint.after(operation):
            for value, type_ in zip(operation.results, results, strict=True):
                self._narrow(value, type_)

    def _narrow(self, value: Any, type_: Any) -> None:
        """Gives a value its own type back, and its users an extension of it."""
        if value.type != type_:
            stepped = value.type == ir.F64Type.get() and type_.width < 32
            first = mlir.create("arith.extf", [value], ir.F32Type.get() if stepped else value.type)
            wide = mlir.create("arith.extf", [first], value.type) if stepped else first
            value.replace_all_uses_except(wide, mlir.definition(first))
            value.set_type(type_)

    def _constant(self, operation: Any, type_: Any) -> None:
        wide = operation.result.type
        if wide == type_:
            return
        value = operation.attributes["value"]
        if not mlir.is_tensor(wide):
            operation.attributes["value"] = ir.FloatAttr.get(wide, value.value)
        elif not isinstance(wide.element_type, ir.FloatType):
            operation.attributes["value"] = ir.Attribute.parse(
                f"{str(value).rpartition(' : ')[0]} : {wide}"
            )
        elif value.is_splat:
            number = ir.FloatAttr.get(self._wide, value.get_splat_value().value)
            operation.attributes["value"] = ir.DenseElementsAttr.get_splat(wide, number)
        else:
            # The bindings cannot read narrow floats out of a tensor, so the kernel converts them.
            with ir.InsertionPoint.after(operation):
                self._extend_tensor(operation.result, type_)

    def _extend_tensor(self, value: Any, type_: Any) -> None:
        wide, rank = value.type, type_.rank
        identity = ir.AffineMapAttr.get(ir.AffineMap.get_identity(rank))
        parallel = ir.Attribute.parse("#linalg.iterator_type<parallel>")
        attributes = {
            "indexing_maps": ir.ArrayAttr.get([identity, identity]),
            "iterator_types": ir.ArrayAttr.get([parallel] * rank),
            "operandSegmentSizes": mlir.segments(1, 1),
        }
        operands = [value, mlir.create("tensor.empty", [], wide)]
        generic = ir.Operation.create("linalg.generic", [wide], operands, attributes, regions=1)
        block = generic.regions[0].blocks.append(type_.element_type, self._wide)
        with ir.InsertionPoint(block):
            mlir.create(
                "linalg.yield", [mlir.create("arith.extf", [block.arguments[0]], self._wide)]
            )
        value.replace_all_uses_except(generic.result, generic)
        value.set_type(type_)


def _bypass(operation: Any) -> None:
    operation.result.replace_all_uses_with(operation.operands[0])
    operation.erase()
