"""Small helpers over MLIR's Python bindings. Importing this loads the compiler's library."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from iree_replay.errors import CompileError, UsageError
from iree_replay.values.elements import BYTES, ElementType
from iree_replay.values.signature import TensorType


@contextlib.contextmanager
def parsed(text: bytes) -> Iterator[Any]:
    """The module, with its context current."""
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        try:
            yield ir.Module.parse(text)
        except ir.MLIRError as error:
            reason = " ".join(str(error).splitlines()[:2])[:300]
            raise CompileError(f"the installed compiler cannot work on this IR: {reason}") from None


def printed(operation: Any, *, generic: bool = True) -> bytes:
    # Some custom forms, such as that of a trace of two dynamic tensors, do not parse back.
    text: bytes = operation.get_asm(
        binary=True, print_generic_op_form=generic, enable_debug_info=generic
    )
    return text


def children(operation: Any, *names: str) -> list[Any]:
    found = (op.operation for r in operation.regions for b in r.blocks for op in b.operations)
    return [op for op in found if not names or op.name in names]


def descendants(operation: Any) -> Iterator[Any]:
    for child in children(operation):
        yield child
        yield from descendants(child)


def definition(value: Any) -> Any | None:
    """The operation that gives the value, or None for a block's argument."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def attribute(operation: Any, name: str) -> Any | None:
    return operation.attributes[name] if name in operation.attributes else None  # noqa: SIM401


def symbol(operation: Any) -> str:
    return str(operation.attributes["sym_name"].value)


def create(name: str, operands: Sequence[Any], result: Any = None, **attributes: Any) -> Any:
    """Adds an operation at the current insertion point, and returns its result if it has one."""
    results = [] if result is None else [result]
    made = ir.Operation.create(name, results, list(operands), attributes)
    return None if result is None else made.results[0]


def segments(*sizes: int) -> Any:
    return ir.DenseI32ArrayAttr.get(list(sizes))


def is_tensor(type_: Any) -> bool:
    return isinstance(type_, ir.RankedTensorType)


def dynamic_count(type_: Any) -> int:
    return sum(map(type_.is_dynamic_dim, range(type_.rank)))


def element_of(type_: Any) -> ElementType:
    """Types that the HAL has no name for, such as `index`, are opaque here."""
    try:
        return ElementType.parse(str(type_))
    except UsageError:
        return BYTES


def tensor_type(type_: Any) -> TensorType:
    shape = (None if type_.is_dynamic_dim(at) else size for at, size in enumerate(type_.shape))
    return TensorType(element_of(type_.element_type), tuple(shape))


def plain(type_: Any) -> Any:
    """The tensor type without its encoding."""
    return ir.RankedTensorType.get(type_.shape, type_.element_type)


def portable(type_: Any) -> Any:
    """The plain type, with integers standing in for floats that the HAL has no code for."""
    element = element_of(type_.element_type)
    if element.hal_code == element.code:
        return plain(type_)
    return ir.RankedTensorType.get(type_.shape, ir.IntegerType.get_signless(element.bits))


def location_of(operation: Any) -> str:
    """The innermost place in a file, as `model.mlir:12:7`."""
    match = re.search(r'"((?:[^"\\]|\\.)*)":(\d+):(\d+)', str(operation.location))
    return ":".join(match.groups()) if match else ""


@dataclass(frozen=True)
class Shaped:
    """A tensor value with its dynamic dimensions."""

    value: Any
    dims: Sequence[Any]


class DispatchOp:
    """A `flow.dispatch`, with its flat list of operands taken apart."""

    def __init__(self, operation: Any) -> None:
        self.operation = operation
        flat = iter(operation.operands)
        sizes = operation.attributes["operandSegmentSizes"]
        self.workload, self.arguments, *dims = ([next(flat) for _ in range(n)] for n in sizes)
        self.operands = _shaped(self.arguments, dims[0])
        self.results = _shaped(list(operation.results), dims[1])
        self.scalars = self.workload + [v for v in self.arguments if not is_tensor(v.type)]
        self.entry_point = tuple(operation.attributes["entry_points"][0].value)


def _shaped(values: list[Any], dims: list[Any]) -> list[Shaped]:
    rest = iter(dims)
    tensors = (value for value in values if is_tensor(value.type))
    return [Shaped(v, [next(rest) for _ in range(dynamic_count(v.type))]) for v in tensors]
