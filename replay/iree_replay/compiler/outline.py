"""Describing flow IR for those who have no compiler: its kernels, sites and functions."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from typing import Any

from iree.compiler import ir, passmanager

from iree_replay.bundle.records import Function, Kernel, Outline, Site
from iree_replay.compiler import mlir
from iree_replay.compiler.instrument import empty_tensors
from iree_replay.compiler.lineage import Lineage, summed_axes
from iree_replay.compiler.sites import Sites
from iree_replay.values.elements import ElementType
from iree_replay.values.signature import Signature, Slot, SlotType

_MAX_IR = 1 << 15
_COMPUTING = ("arith.", "math.", "complex.", "iree_linalg_ext.")
_EXACT = ("arith.constant", "arith.extf", "arith.select", "arith.bitcast", "arith.negf")
_SLOTS: dict[str, SlotType] = {"i64": "i64", "index": "i64", "f64": "f64"}
_PARAMETER = re.compile(r'parameter\.named<(?:"([^"]*)"::)?"([^"]*)"')


def outline(flow: bytes) -> Outline:
    with mlir.parsed(flow) as module:
        root = module.operation
        executables = {mlir.symbol(op): op for op in mlir.children(root) if "executable" in op.name}
        found = Sites(module).found
        entry_points = list(dict.fromkeys(site.dispatch.entry_point for site in found))
        kernel_of = {entry_point: number for number, entry_point in enumerate(entry_points)}
        variables = mlir.children(root, "util.global")
        functions = {mlir.symbol(op): op for op in mlir.children(root, "util.func")}
        values = [str(mlir.attribute(op, "initial_value"))[:4096] for op in variables]
        kernels = {name: _kernel(name[-1], executables[name[0]]) for name in entry_points}
        lineage = Lineage(module, found)
        return Outline(
            kernels=tuple(kernels.values()),
            sites=tuple(
                Site(
                    kernel_of[site.dispatch.entry_point],
                    mlir.location_of(site.dispatch.operation),
                    site.operands,
                    site.results,
                    len(site.dispatch.scalars),
                    site.block,
                    _function_of(site.dispatch.operation),
                    summed_axes(site.dispatch)
                    * kernels[site.dispatch.entry_point].dynamic_reduction,
                )
                for site in found
            ),
            functions=tuple(
                _function(op, functions, lineage)
                for op in functions.values()
                if str(mlir.attribute(op, "sym_visibility")) != '"private"'
            ),
            parameters=tuple(pair for value in values for pair in _PARAMETER.findall(value)),
            has_undefined=bool(empty_tensors(module)),
            devices=sum(str(op.attributes["type"]) == "!hal.device" for op in variables),
        )


def spell_out(executable: Any) -> None:
    """Rewrites named operations as `linalg.generic`, so that all arithmetic is in plain sight."""
    passes = "iree-codegen-decompose-softmax,linalg-generalize-named-ops"
    for inner in mlir.children(executable, "builtin.module"):
        with contextlib.suppress(ir.MLIRError):
            passmanager.PassManager.parse(f"builtin.module(func.func({passes}))").run(inner)


def _kernel(name: str, executable: Any) -> Kernel:
    text = executable.get_asm(large_elements_limit=16, use_local_scope=True)[:_MAX_IR]
    spell_out(executable)
    inside = list(mlir.descendants(executable))
    computing = [op for op in inside if op.name.startswith(_COMPUTING) and _on_data(op)]
    sums = [(op, lengths) for op in inside if (lengths := _reduced_lengths(op))]
    adding = [op for op, _ in sums if _adds(op)]
    static = [
        math.prod(size for size in lengths if size > 0) for op, lengths in sums if op in adding
    ]
    return Kernel(
        name,
        text,
        operations=tuple(sorted(op.name for op in computing if op.name != "arith.constant")),
        precision=_narrowest(
            [op for op in computing if op.name not in _EXACT and not _is_last(op)]
        ),
        accumulator=_narrowest(adding),
        reduction=max(static, default=0),
        dynamic_reduction=any(min(lengths) < 0 for op, lengths in sums if op in adding),
    )


def _function_of(operation: Any) -> str:
    while operation.parent.name != "builtin.module":
        operation = operation.parent
    return mlir.symbol(operation) if operation.name.endswith(".func") else ""


def _is_last(operation: Any) -> bool:
    """Whether it only narrows a result for storing, which says nothing of the other results."""

    def only_stored(value: Any) -> bool:
        for use in value.uses:
            user = use.owner.operation
            if user.name == "linalg.yield" and not _reduced_lengths(user.parent):
                if not only_stored(user.parent.results[use.operand_number]):
                    return False
            elif not user.name.endswith("tensor.store"):
                return False
        return True

    return bool(operation.name == "arith.truncf" and only_stored(operation.results[0]))


def _on_data(operation: Any) -> bool:
    """Whether it works on elements, not on sizes and offsets."""
    return operation.parent.name != "func.func" or any(
        mlir.is_tensor(result.type) for result in operation.results
    )


def _adds(operation: Any) -> bool:
    inner = {op.name for op in mlir.descendants(operation)}
    summing = {"arith.addf", "arith.mulf", "arith.subf", "complex.add", "complex.mul"}
    return "attention" in operation.name or not summing.isdisjoint(inner)


def _narrowest(operations: list[Any]) -> ElementType | None:
    types = (result.type for op in operations for result in op.results)
    elements = (mlir.element_of(t.element_type if mlir.is_tensor(t) else t) for t in types)
    return max((e for e in elements if e.is_float), key=lambda e: e.epsilon, default=None)


def _reduced_lengths(operation: Any) -> list[int]:
    """The length of each loop that a result does not depend on; negative where it is dynamic."""
    if operation.name == "iree_linalg_ext.scan":
        return [operation.operands[0].type.shape[operation.attributes["dimension"].value]]
    maps = mlir.attribute(operation, "indexing_maps")
    if maps is None or not len(operation.results):
        return []
    # Attention sums in f32 whatever its type. What it rounds in that type is the scaled query.
    operands = [operation.operands[0]] if "attention" in operation.name else operation.operands
    lengths = {
        str(expression): size
        for operand, map_ in zip(operands, maps, strict=False)
        if mlir.is_tensor(operand.type)
        for expression, size in zip(map_.value.results, operand.type.shape, strict=False)
        if re.fullmatch(r"d\d+", str(expression))
    }
    kept = set(re.findall(r"d\d+", str(maps[len(maps) - 1]).partition("->")[2]))
    return [size for loop, size in lengths.items() if loop not in kept]


def _function(function: Any, functions: dict[str, Any], lineage: Lineage) -> Function:
    type_ = function.attributes["function_type"].value
    arguments = [_slot(each) for each in type_.inputs]
    results = [_slot(each) for each in type_.results]
    asynchronous = [str(each) for each in type_.inputs][-2:] == ["!hal.fence"] * 2
    name = mlir.symbol(function)
    # PyTorch's `main` only waits for `main$async`, which has the types.
    body = functions.get(f"{name}$async", function)
    blocks = list(body.regions[0].blocks)
    writes: dict[int, list[Any]] = {}
    for position, argument in enumerate(
        list(blocks[0].arguments)[: len(arguments)] if blocks else []
    ):
        for user in (use.owner.operation for use in argument.uses):
            if user.name == "hal.tensor.import":
                arguments[position] = _typed(arguments[position], user, "target_encoding", argument)
            elif user.name == "hal.tensor.alias" and str(argument.type) != "!hal.fence":
                writes.setdefault(position, []).append(user.operands[0])
    for returned in mlir.children(body, "util.return")[-1:]:
        for position, value in enumerate(list(returned.operands)[: len(results)]):
            source = mlir.definition(value)
            if source is not None and source.name == "hal.tensor.export":
                results[position] = _typed(results[position], source, "source_encoding", value)
    given = arguments[:-2] if asynchronous else arguments
    feeding = [lineage.of_result(name, position) for position in range(len(results))]
    feeding += [lineage.of(*values) for values in writes.values()]
    signature = Signature(name, tuple(given), tuple(results), asynchronous)
    return Function(signature, tuple(writes), tuple(feeding))


def _slot(type_: Any) -> Slot:
    if str(type_) in _SLOTS:
        return Slot(_SLOTS[str(type_)])
    if isinstance(type_, ir.FloatType | ir.IntegerType):
        return Slot("f32" if isinstance(type_, ir.FloatType) else "i32")
    return Slot("ref", buffer=str(type_) == "!hal.buffer")


def _typed(slot: Slot, operation: Any, attribute: str, value: Any) -> Slot:
    tensor = mlir.tensor_type(operation.attributes[attribute].value)
    if str(value.type) != "!hal.buffer_view" or tensor.element.name.startswith("*"):
        return slot
    return dataclasses.replace(slot, tensor=tensor)
