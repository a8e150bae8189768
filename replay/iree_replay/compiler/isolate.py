"""A module that runs single dispatches, each in a function of its own.

A function takes the site's tensors, then its scalars' bits and its results' dynamic dimensions,
each as an i64. Constants in their place would specialise the kernel.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from iree.compiler import ir

from iree_replay.compiler import mlir
from iree_replay.compiler.sites import Sites
from iree_replay.compiler.widen import Widener
from iree_replay.errors import CompileError


def isolate(
    flow: bytes, functions: Mapping[str, int], device: str | None, widen: str | None = None
) -> bytes:
    """Each function wraps the site at a position. `widen` makes the module a referee.

    `device` is the attribute of the target; None leaves the target to the compiler's flags.
    """
    with mlir.parsed(flow) as module:
        found = Sites(module).found
        dispatches = {name: found[position].dispatch for name, position in functions.items()}
        wanted = {dispatch.entry_point[0] for dispatch in dispatches.values()}
        executables = [
            op
            for op in mlir.children(module.operation)
            if "executable" in op.name and mlir.symbol(op) in wanted
        ]
        widener = Widener(widen)
        if widen is not None:
            for executable in executables:
                widener.executable(executable)
        parts = [op.get_asm(use_local_scope=True) for op in executables]
        parts += [_function(name, dispatch, widener) for name, dispatch in dispatches.items()]
    head = "module {"
    if device is not None:
        head = "module attributes {stream.affinity.default = #hal.device.affinity<@device>} {"
        parts.insert(0, f"util.global private @device = {device} : !hal.device")
    return "\n".join([head, *parts, "}\n"]).encode()


def device_of(flow: bytes) -> str:
    with mlir.parsed(flow) as module:
        return str(_device_global(module).attributes["initial_value"]).removesuffix(
            " : !hal.device"
        )


def retarget(flow: bytes, device: str) -> bytes:
    """Flow IR keeps the device that it names, whatever flags follow."""
    with mlir.parsed(flow) as module:
        _device_global(module).attributes["initial_value"] = ir.Attribute.parse(
            f"{device} : !hal.device"
        )
        return mlir.printed(module.operation)


def _device_global(module: Any) -> Any:
    for variable in mlir.children(module.operation, "util.global"):
        if str(variable.attributes["type"]) == "!hal.device":
            return variable
    raise CompileError("the flow IR names no device")


class _Body:
    def __init__(self) -> None:
        self.arguments: list[str] = []
        self.lines: list[str] = []

    def argument(self, type_: str) -> str:
        self.arguments.append(f"%arg{len(self.arguments)}: {type_}")
        return self.arguments[-1].partition(":")[0]

    def add(self, operation: str) -> str:
        self.lines.append(f"  %{len(self.lines)} = {operation}")
        return f"%{len(self.lines) - 1}"

    def convert(self, value: str, dims: list[str], steps: list[Any]) -> str:
        """Takes a tensor through a list of types."""
        for before, after in itertools.pairwise(steps):
            if before != after:
                name = "encode" if before.element_type == after.element_type else "bitcast"
                types = f"{_shaped(before, dims)} -> {_shaped(after, dims)}"
                value = self.add(f"flow.tensor.{name} {value} : {types}")
        return value

    def scalar(self, type_: Any) -> str:
        value = self.argument("i64")
        if isinstance(type_, ir.IndexType):
            return self.add(f"arith.index_cast {value} : i64 to index")
        is_complex = isinstance(type_, ir.ComplexType)
        width = 2 * type_.element_type.width if is_complex else type_.width
        if width < 64:
            value = self.add(f"arith.trunci {value} : i64 to i{width}")
        if not isinstance(type_, ir.IntegerType):
            dialect = "complex" if is_complex else "arith"
            value = self.add(f"{dialect}.bitcast {value} : i{width} to {type_}")
        return value


def _function(name: str, dispatch: mlir.DispatchOp, widener: Widener) -> str:
    body = _Body()
    tensors = []
    for operand in dispatch.operands:
        view, type_ = body.argument("!hal.buffer_view"), widener.type(operand.value.type)
        dims = [
            body.add(f"hal.buffer_view.dim<{view} : !hal.buffer_view>[{axis}] : index")
            for axis in range(type_.rank)
            if type_.is_dynamic_dim(axis)
        ]
        outer = mlir.portable(type_)
        value = body.add(f"hal.tensor.import {view} : !hal.buffer_view -> {_shaped(outer, dims)}")
        value = body.convert(value, dims, [outer, mlir.plain(type_), type_])
        tensors.append((value, _shaped(type_, dims)))
    scalars = [(body.scalar(value.type), str(value.type)) for value in dispatch.scalars]
    workload = [scalars.pop(0)[0] for _ in dispatch.workload]
    arguments = [
        (tensors if mlir.is_tensor(v.type) else scalars).pop(0) for v in dispatch.arguments
    ]
    ties = mlir.attribute(dispatch.operation, "tied_operands")
    results = []
    for position, result in enumerate(dispatch.results):
        dims = [body.scalar(ir.IndexType.get()) for _ in result.dims]
        tied = ties[position].value if ties is not None and len(ties) else -1
        prefix = f"{arguments[tied][0]} as " if tied >= 0 else ""
        results.append((widener.type(result.value.type), dims, prefix))
    body.lines.append(
        f"  {f'%result:{len(results)} = ' if results else ''}flow.dispatch "
        f"{dispatch.operation.attributes['entry_points'][0]}"
        f"{f'[{_listed(workload)}]' if workload else ''}({_listed([v for v, _ in arguments])}) : "
        f"({_listed([type_ for _, type_ in arguments])}) -> "
        f"({_listed([prefix + _shaped(type_, dims) for type_, dims, prefix in results])})"
    )
    views = []
    for position, (type_, dims, _) in enumerate(results):
        outer = mlir.portable(type_)
        value = body.convert(f"%result#{position}", dims, [type_, mlir.plain(type_), outer])
        views.append(
            body.add(f"hal.tensor.export {value} : {_shaped(outer, dims)} -> !hal.buffer_view")
        )
    types = _listed(["!hal.buffer_view"] * len(views))
    returned = f"  util.return {_listed(views)} : {types}" if views else "  util.return"
    head = f"util.func public @{name}({_listed(body.arguments)}) -> ({types}) {{"
    return "\n".join([head, *body.lines, returned, "}"])


def _shaped(type_: Any, dims: list[str]) -> str:
    return f"{type_}{{{_listed(dims)}}}" if dims else str(type_)


def _listed(items: list[str]) -> str:
    return ", ".join(items)
