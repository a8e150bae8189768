"""The edits that `plant_fault.py` makes to a kernel at the `executable-sources` phase."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from iree.compiler import ir, passmanager

from iree_replay.compiler.mlir import (
    children,
    create,
    definition,
    descendants,
    parsed,
    printed,
    segments,
)
from tools.plant_fault import Fault

_OFF_BY = 1.0005
_WRONG_OPERATOR = {
    "arith.addf": "arith.subf",
    "arith.subf": "arith.addf",
    "arith.mulf": "arith.addf",
    "arith.divf": "arith.mulf",
    "arith.maximumf": "arith.minimumf",
    "arith.minimumf": "arith.maximumf",
    "arith.addi": "arith.subi",
    "arith.subi": "arith.addi",
    "arith.muli": "arith.addi",
    "arith.maxsi": "arith.minsi",
    "arith.minsi": "arith.maxsi",
    "arith.andi": "arith.ori",
    "arith.ori": "arith.andi",
    "math.exp": "math.exp2",
    "math.sqrt": "math.rsqrt",
    "math.rsqrt": "math.sqrt",
    "math.tanh": "math.erf",
}
# Code generation may reorder a reduction, so its operator must stay associative.
_WRONG_COMBINER = {**_WRONG_OPERATOR, "arith.addf": "arith.maximumf", "arith.addi": "arith.maxsi"}


class DoesNotApply(Exception):
    """The kernel has nothing that this kind of fault could change."""


def plant(path: Path, faults: Sequence[Fault]) -> None:
    """Edits the file in place. A module may lack a kernel: it may hold only some, to run alone."""
    with parsed(path.read_bytes()) as module:
        for fault in faults:
            for name, kernel in _kernels(module):
                if fault.kernel in name:
                    try:
                        _EDITS[fault.kind](kernel)
                    except DoesNotApply as error:
                        raise DoesNotApply(
                            f"cannot plant {fault.kind} in {name}: {error}"
                        ) from None
        path.write_bytes(printed(module.operation))


def applicable(sources: bytes, kinds: Sequence[str]) -> dict[str, set[str]]:
    """Which of these kinds can be planted in each kernel."""
    found: dict[str, set[str]] = collections.defaultdict(set)
    for kind in kinds:
        with parsed(sources) as module:
            for name, kernel in _kernels(module):
                with contextlib.suppress(DoesNotApply):
                    _EDITS[kind](kernel)
                    found[name].add(kind)
    return found


def _kernels(module: Any) -> list[tuple[str, Any]]:
    return [
        (function.attributes["sym_name"].value, function)
        for executable in children(module.operation, "hal.executable")
        for variant in children(executable, "hal.executable.variant")
        for inner in children(variant, "builtin.module")
        for function in children(inner, "func.func")
    ]


def _operator(kernel: Any) -> None:
    def candidates() -> list[Any]:
        return [
            op
            for generic in sorted(_generics(kernel), key=_reduces)
            for op in children(generic, *_WRONG_OPERATOR)
            if op.result.type != ir.IndexType.get()
        ]

    if not candidates():
        _spell_out(kernel)
    if not (found := sorted(candidates(), key=_accumulates)):
        raise DoesNotApply("it has no arithmetic")
    wrong = _WRONG_COMBINER if _accumulates(found[0]) else _WRONG_OPERATOR
    _replace(found[0], wrong[found[0].name], found[0].operands)


def _constant(kernel: Any) -> None:
    # In order of use: the order of their definitions differs from one build to the next.
    used = (definition(value) for user in descendants(kernel) for value in user.operands)
    for op in (op for op in used if op is not None):
        # Masks and epsilons are passed over: 0.05% of those changes no result.
        is_float = op.name == "arith.constant" and isinstance(op.result.type, ir.FloatType)
        if is_float and 1e-3 < abs(number := op.attributes["value"].value) < 1e6:
            op.attributes["value"] = _scaled(op.result.type, number)
            return

    def scale(value: Any, _generic: Any) -> Any:
        factor = create("arith.constant", [], value.type, value=_scaled(value.type, 1.0))
        return create("arith.mulf", [value, factor], value.type)

    _change_result(kernel, scale)


def _scaled(type_: Any, number: float) -> Any:
    if isinstance(type_, ir.FloatType):
        scaled = ir.FloatAttr.get(type_, number * _OFF_BY)
        if scaled.value != number:
            return scaled
    raise DoesNotApply(f"{type_} cannot be off by 0.05%")


def _f16_accumulate(kernel: Any) -> None:
    _spell_out(kernel)
    sums = [
        op
        for generic in _generics(kernel)
        for op in children(generic, "arith.addf")
        if _accumulates(op) and op.result.type.width > 16
    ]
    if not sums:
        raise DoesNotApply("it has no sum that is wider than f16")
    for op in sums:
        # By hand, because a target without f16 drops a pair of casts. The range stays as it is.
        integer = ir.IntegerType.get_signless(op.result.type.width)
        last_bit = 1 << {32: 23 - 10, 64: 52 - 10}[integer.width]
        with ir.InsertionPoint.after(op):
            bits = create("arith.bitcast", [op.result], integer)
            raised = create("arith.addi", [bits, _number(integer, last_bit // 2)], integer)
            cut = create("arith.andi", [raised, _number(integer, -last_bit)], integer)
            rounded = create("arith.bitcast", [cut], op.result.type)
        op.result.replace_all_uses_except(rounded, definition(bits))


def _element(kernel: Any) -> None:
    def grow(value: Any, generic: Any) -> Any:
        type_ = value.type
        if isinstance(type_, ir.IntegerType):
            return _in_the_middle(
                generic, create("arith.addi", [value, _number(type_, 1)], type_), value
            )
        magnitude = create("math.absf", [value], type_)
        step = create("arith.maximumf", [magnitude, _number(type_, 1)], type_)
        return _in_the_middle(generic, create("arith.addf", [value, step], type_), value)

    _change_result(kernel, grow)


def _nan(kernel: Any) -> None:
    def spoil(value: Any, generic: Any) -> Any:
        if not isinstance(value.type, ir.FloatType):
            raise DoesNotApply(f"{value.type} has no NaN")
        return _in_the_middle(generic, _number(value.type, float("nan")), value)

    _change_result(kernel, spoil)


def _bias_sign(kernel: Any) -> None:
    for generic in _generics(kernel):
        maps = [each.value for each in generic.attributes["indexing_maps"]]
        inputs = zip(_inputs(generic), maps, strict=False)
        biases = [value for value, map_ in inputs if len(map_.results) < map_.n_dims]
        for op in children(generic, "arith.addf"):
            for other, bias in (tuple(op.operands), tuple(op.operands)[::-1]):
                if bias in biases:
                    _replace(op, "arith.subf", [other, bias])
                    return
    raise DoesNotApply("it adds no broadcast operand")


def _crash(kernel: Any) -> None:
    with _start_on_the_cpu(kernel):
        address = _number(ir.IntegerType.get_signless(64), 8)
        pointer = create("llvm.inttoptr", [address], ir.Type.parse("!llvm.ptr"))
        create("llvm.store", [address, pointer], volatile_=ir.UnitAttr.get())


def _hang(kernel: Any) -> None:
    with _start_on_the_cpu(kernel):
        forever = _number(ir.IntegerType.get_signless(1), 1)
        loop = ir.Operation.create("scf.while", regions=2)
    with ir.InsertionPoint(loop.regions[0].blocks.append()):
        # A loop with no effect would be removed.
        nothing, yes = ir.StringAttr.get(""), ir.UnitAttr.get()
        create("llvm.inline_asm", [], asm_string=nothing, constraints=nothing, has_side_effects=yes)
        create("scf.condition", [forever])
    with ir.InsertionPoint(loop.regions[1].blocks.append()):
        create("scf.yield", [])


_EDITS: dict[str, Callable[[Any], None]] = {
    "operator": _operator,
    "constant": _constant,
    "f16-accumulate": _f16_accumulate,
    "element": _element,
    "nan": _nan,
    "bias-sign": _bias_sign,
    "crash": _crash,
    "hang": _hang,
}


def _start_on_the_cpu(kernel: Any) -> Any:
    if '"llvm-cpu"' not in str(kernel.parent.parent.attributes["target"]):
        raise DoesNotApply("it is not compiled for llvm-cpu")
    return ir.InsertionPoint.at_block_begin(kernel.regions[0].blocks[0])


def _spell_out(kernel: Any) -> None:
    """Code generation ignores the body of a named operation, and softmax has none."""
    passes = "func.func(iree-codegen-decompose-softmax,linalg-generalize-named-ops)"
    passmanager.PassManager.parse(passes).run(kernel)


def _generics(kernel: Any) -> list[Any]:
    return [op for op in descendants(kernel) if op.name == "linalg.generic"]


def _reduces(generic: Any) -> bool:
    return "reduction" in str(generic.attributes["iterator_types"])


def _inputs(generic: Any) -> list[Any]:
    count = generic.attributes["operandSegmentSizes"][0]
    return list(generic.regions[0].blocks[0].arguments)[:count]


def _accumulates(op: Any) -> bool:
    outputs = list(op.parent.regions[0].blocks[0].arguments)[len(_inputs(op.parent)) :]
    return _reduces(op.parent) and any(value in outputs for value in op.operands)


def _replace(op: Any, name: str, operands: Sequence[Any]) -> None:
    with ir.InsertionPoint(op):
        op.result.replace_all_uses_with(create(name, operands, op.result.type))
    op.erase()


def _number(type_: Any, number: float) -> Any:
    kind = ir.FloatAttr if isinstance(type_, ir.FloatType) else ir.IntegerAttr
    return create("arith.constant", [], type_, value=kind.get(type_, number))


def _change_result(kernel: Any, change: Callable[[Any, Any], Any]) -> None:
    """Passes each element of the first result through `change`, in a `linalg.generic`."""
    if not (stores := [op for op in descendants(kernel) if op.name.endswith("tensor.store")]):
        raise DoesNotApply("it stores no tensor")
    user = stores[0]
    while (producer := user.operands[0].owner.operation).name.endswith("set_encoding"):
        user = producer
    if not isinstance(user.operands[0].type.element_type, ir.FloatType | ir.IntegerType):
        raise DoesNotApply("its result is neither of floats nor of integers")
    if producer.name != "linalg.generic" or _reduces(producer) or len(producer.results) > 1:
        with ir.InsertionPoint(user):
            producer = _copy(user.operands[0])
        user.operands[0] = producer.result
    end = children(producer)[-1]
    with ir.InsertionPoint(end):
        end.operands[0] = change(end.operands[0], producer)


def _copy(tensor: Any) -> Any:
    type_, index = tensor.type, ir.IndexType.get()
    dims = [
        create("tensor.dim", [tensor, _number(index, axis)], index)
        for axis in range(type_.rank)
        if type_.is_dynamic_dim(axis)
    ]
    identity = ir.AffineMapAttr.get(ir.AffineMap.get_identity(type_.rank))
    parallel = ir.Attribute.parse("#linalg.iterator_type<parallel>")
    attributes = {
        "indexing_maps": ir.ArrayAttr.get([identity, identity]),
        "iterator_types": ir.ArrayAttr.get([parallel] * type_.rank),
        "operandSegmentSizes": segments(1, 1),
    }
    operands = [tensor, create("tensor.empty", dims, type_)]
    generic = ir.Operation.create("linalg.generic", [type_], operands, attributes, regions=1)
    block = generic.regions[0].blocks.append(type_.element_type, type_.element_type)
    with ir.InsertionPoint(block):
        create("linalg.yield", [block.arguments[0]])
    return generic.operation


def _in_the_middle(generic: Any, wrong: Any, right: Any) -> Any:
    """`wrong` at one element and `right` at all others. A dynamic axis has its middle at 0."""
    index, i1, i64 = ir.IndexType.get(), *map(ir.IntegerType.get_signless, (1, 64))
    axes = list(generic.attributes["indexing_maps"])[-1].value.results
    here = _number(i1, 1)
    for axis, size in zip(axes, generic.result.type.shape, strict=True):
        loop = ir.IntegerAttr.get(i64, ir.AffineDimExpr(axis).position)
        pair = create("linalg.index", [], index, dim=loop), _number(index, max(size, 0) // 2)
        equal = create("arith.cmpi", pair, i1, predicate=ir.IntegerAttr.get(i64, 0))
        here = create("arith.andi", [here, equal], i1)
    return create("arith.select", [here, wrong, right], right.type)
