"""Adding trace operations to flow IR. `bundle/traces.py` defines their keys."""

from __future__ import annotations

import math
import re
from typing import Any

from iree.compiler import ir

from iree_replay.bundle.traces import SCALARS_PER_CARRIER, TraceKey, TraceKind
from iree_replay.compiler import mlir
from iree_replay.compiler.mlir import Shaped
from iree_replay.compiler.sites import Found, Sites
from iree_replay.options import Capture

_POISON = 0x41  # An ordinary finite number in every float type.
_GROUP_SITES, _GROUP_BYTES = 32, 8 << 20
# Operations that neither fail, nor wait, nor run other sites.
_QUIET = re.compile(r"arith\..*|util\.global\.load|flow\.tensor\.(?!load|trace).*")


def instrument(flow: bytes, token: str, capture: Capture, *, linked: bool, poison: bool) -> bytes:
    """Tensors left undefined are filled with zeros or, to find out where they go, with poison.

    Unless other modules are `linked` and add dispatches, ids can be worked out here.
    """
    with mlir.parsed(flow) as module:
        _fill_empty_tensors(module, _POISON if poison else 0)
        sites = Sites(module)
        tracer = _Tracer(token, capture.trace_operands)
        ids = _possible_ids(module, sites) if capture.dispatches and not linked else {}
        for group in _groups(sites.found, _GROUP_SITES if capture.grouped else 1):
            if len(group) > 1:
                tracer.results(group)
                continue
            ((position, site),) = group.items()
            selected = capture.wants_kernel(site.dispatch.entry_point[-1]) and (
                position not in ids or _may_want(capture, *ids[position])
            )
            tracer.site(position, site, capture.level_of(selected))
        tracer.constants(module, sites)
        _separate_aliases(module)
        _keep_joined_values(module)
        return mlir.printed(module.operation)


def empty_tensors(module: Any) -> list[Any]:
    functions = mlir.children(module.operation, "util.func", "util.initializer")
    return [
        op
        for function in functions
        for op in mlir.descendants(function)
        if op.name == "flow.tensor.empty" and 0 not in op.result.type.shape
    ]


def _fill_empty_tensors(module: Any, byte: int) -> None:
    """Leftover memory would differ between any two runs, and look like drift."""
    for empty in empty_tensors(module):
        type_ = empty.result.type
        with ir.InsertionPoint(empty), empty.location:
            value = _repeated_byte(type_.element_type, byte)
            filled = mlir.create("flow.tensor.splat", [value, *empty.operands], type_)
        empty.result.replace_all_uses_with(filled)
        empty.erase()


def _separate_aliases(module: Any) -> None:
    """Works around a fault of IREE's that traces in a branch or a loop bring out.

    A result that is stored into an argument is copied there, unless the compiler sees that it
    is there already. Past control flow it does not see that, and the runtime refuses to copy a
    buffer onto itself. So the result goes through a spare buffer.
    """
    for function in mlir.children(module.operation, "util.func"):
        inside = list(mlir.descendants(function))
        branches = any(op.name.startswith(("scf.", "cf.", "util.call")) for op in inside)
        for alias in (op for op in inside if branches and op.name == "hal.tensor.alias"):
            with ir.InsertionPoint(alias), alias.location:
                alias.operands[0] = _copied(alias)


def _keep_joined_values(module: Any) -> None:
    """Works around another: where branches join, IREE frees the tensor that came through, even if
    its buffer is still in use under another name. It frees none that a barrier has seen.
    """
    for function in mlir.children(module.operation, "util.func", "util.initializer"):
        for op in [op for op in mlir.descendants(function) if op.name.startswith("scf.")]:
            for value in (result for result in op.results if mlir.is_tensor(result.type)):
                with ir.InsertionPoint.after(op), op.location:
                    mlir.create("util.optimization_barrier", [value], value.type)


def _copied(alias: Any) -> Any:
    """The alias's source in a buffer of its own. A clone would be elided."""
    source = alias.operands[0]
    dims = list(alias.operands)[1 : 1 + mlir.dynamic_count(source.type)]
    zero = _repeated_byte(source.type.element_type, 0)
    spare = mlir.create("flow.tensor.splat", [zero, *dims], source.type)
    view = ir.Type.parse("!hal.buffer_view")
    encoding = ir.TypeAttr.get(source.type)
    storage = mlir.create("hal.tensor.export", [spare, *dims], view, source_encoding=encoding)
    storage = mlir.create("util.optimization_barrier", [storage], view)
    sizes = mlir.segments(1, len(dims), 1, 0)
    operands = [source, *dims, storage]
    return mlir.create("hal.tensor.alias", operands, source.type, operandSegmentSizes=sizes)


def _repeated_byte(type_: Any, byte: int) -> Any:
    if isinstance(type_, ir.ComplexType):
        part = _repeated_byte(type_.element_type, byte)
        return mlir.create("complex.create", [part, part], type_)
    width = getattr(type_, "width", 32)
    bits = int.from_bytes(bytes([byte]) * 16) % (1 << width)
    return mlir.create(
        "arith.constant", [], type_, value=ir.Attribute.parse(f"{bits:#x} : {type_}")
    )


def _possible_ids(module: Any, sites: Sites) -> dict[int, tuple[int, int]]:
    """Each site's first id and the step to its next, where the program is one straight line."""
    initial: list[int] = []
    called: list[int] = []
    for position, site in enumerate(sites.found):
        parent = site.dispatch.operation.parent
        if (
            parent.name not in ("util.initializer", "util.func")
            or len(parent.regions[0].blocks) > 1
        ):
            return {}
        (initial if parent.name == "util.initializer" else called).append(position)
    calls = [
        op
        for function in mlir.children(module.operation, "util.func", "util.initializer")
        for op in mlir.descendants(function)
        if op.name == "util.call" and function.name == "util.initializer"
    ]
    if calls or len({sites.found[position].block for position in called}) > 1:
        return {}
    return {p: (p, 0) for p in initial} | {p: (p, len(called)) for p in called}


def _groups(sites: list[Found], most: int) -> list[dict[int, Found]]:
    """Runs of small dispatches that follow each other, by position. Each trace costs a wait."""
    groups: list[dict[int, Found]] = []
    held = math.inf
    for position, site in enumerate(sites):
        size = _result_bytes(site)
        room = held + size <= _GROUP_BYTES and len(groups[-1]) < most
        if not (room and _follows(sites[position - 1], site)):
            groups.append({})
            held = 0
        groups[-1][position] = site
        held += size
    return groups


def _result_bytes(site: Found) -> float:
    types = [result.type for result in site.results]
    if not types or any(None in each.shape for each in types):
        return math.inf
    return sum(each.element.byte_length(math.prod(filter(None, each.shape))) for each in types)


def _follows(first: Found, second: Found) -> bool:
    following = ir.InsertionPoint.after(first.dispatch.operation).ref_operation
    while following is not None and _QUIET.fullmatch(following.name):
        following = ir.InsertionPoint.after(following).ref_operation
    return bool(following is not None and following.operation == second.dispatch.operation)


def _may_want(capture: Capture, first: int, step: int) -> bool:
    starts = (max(first, span.first) for span in capture.dispatches)
    return any(capture.wants_dispatch(at + (first - at) % step if step else first) for at in starts)


class _Tracer:
    def __init__(self, token: str, every_use: bool) -> None:
        self._token, self._every_use = token, every_use
        self._traced: set[int] = set()
        self._constants: set[int] = set()

    def site(self, position: int, site: Found, level: str) -> None:
        dispatch = site.dispatch
        operation = dispatch.operation
        with operation.location:
            if level == "full":
                with ir.InsertionPoint(operation):
                    self._operands(position, site)
            with ir.InsertionPoint.after(operation):
                if level == "io":
                    self._trace("skipped", [position], [])
                    return
                self._traced.update(result.value for result in site.results)
                tensors = [_readable(result) for result in dispatch.results]
                if level == "stats":
                    self._trace("results", [position], tensors)
                else:
                    kind: TraceKind = "checked" if self._every_use else "dispatch"
                    self._trace(kind, [position], tensors + _carriers(dispatch.scalars))

    def results(self, group: dict[int, Found]) -> None:
        """Traces the results of all these sites at once, after the last."""
        last = group[max(group)].dispatch.operation
        with last.location, ir.InsertionPoint.after(last):
            results = (each for site in group.values() for each in site.dispatch.results)
            self._trace("results", list(group), list(map(_readable, results)))

    def constants(self, module: Any, sites: Sites) -> None:
        """Traces each weight once, in an initializer that runs after all others."""
        if not self._constants:
            return
        with ir.InsertionPoint(module.body):
            type_ = ir.TypeAttr.get(ir.FunctionType.get([], []))
            made = ir.Operation.create(
                "util.initializer", [], [], {"function_type": type_}, regions=1
            )
        with ir.InsertionPoint(made.regions[0].blocks.append()):
            for number in sorted(self._constants):
                variable = sites.constants[number]
                name = {"global": ir.FlatSymbolRefAttr.get(mlir.symbol(variable))}
                value = mlir.create(
                    "util.global.load", [], variable.attributes["type"].value, **name
                )
                self._trace("constants", [number], [_readable(_pinned(Shaped(value, [])))])
            mlir.create("util.return", [])

    def _operands(self, position: int, site: Found) -> None:
        new: dict[int, Shaped] = {}
        for operand, tensor in zip(site.operands, site.dispatch.operands, strict=True):
            if operand.constant:
                self._constants.add(operand.value)
            elif operand.value not in self._traced:
                self._traced.add(operand.value)
                new[operand.value] = tensor
        if new:
            self._trace("values", list(new), [_readable(_pinned(t)) for t in new.values()])
        if self._every_use:
            self._trace("uses", [position], [_readable(_pinned(t)) for t in site.dispatch.operands])

    def _trace(self, kind: TraceKind, numbers: list[int], tensors: list[Shaped]) -> None:
        # A trace of no tensor, or of two dynamic ones, prints as text that does not parse. That
        # would break every tool that stops the compiler at a phase and goes on from there.
        groups: list[list[Shaped]] = [[]]
        for tensor in tensors or [_carrier([])]:
            if tensor.dims and any(each.dims for each in groups[-1]):
                groups.append([])
            groups[-1].append(tensor)
        for part, group in enumerate(groups, 1):
            dims = [dim for tensor in group for dim in tensor.dims]
            key = TraceKey(self._token, kind, tuple(numbers), part, len(groups))
            mlir.create(
                "flow.tensor.trace",
                [*(tensor.value for tensor in group), *dims],
                key=ir.StringAttr.get(str(key)),
                operandSegmentSizes=mlir.segments(len(group), len(dims)),
            )


def _pinned(tensor: Shaped) -> Shaped:
    """Without the barrier, the scheduler moves traces out of program order."""
    if _is_carried(tensor.value):
        return tensor  # IREE would not wait for such a value before a barrier, and the trace races.
    value = mlir.create("util.optimization_barrier", [tensor.value], tensor.value.type)
    return Shaped(value, tensor.dims)


def _is_carried(value: Any) -> bool:
    """Whether it comes into, or out of, a loop or a branch."""
    source = mlir.definition(value)
    if source is None:
        return True
    if source.name in ("flow.tensor.reshape", "flow.tensor.bitcast"):
        return _is_carried(source.operands[0])
    return bool(source.name.startswith("scf."))


def _readable(tensor: Shaped) -> Shaped:
    """The tensor in row-major layout, in a type that a buffer view can carry."""
    value, dims = tensor.value, list(tensor.dims)
    for name, type_ in (("encode", mlir.plain(value.type)), ("bitcast", mlir.portable(value.type))):
        if type_ != value.type:
            sizes = mlir.segments(1, len(dims), len(dims))
            operands = [value, *dims, *dims]
            value = mlir.create(f"flow.tensor.{name}", operands, type_, operandSegmentSizes=sizes)
    return Shaped(value, dims)


def _carriers(scalars: list[Any]) -> list[Shaped]:
    """Scalars ride as the dimensions of empty tensors, which costs the device nothing."""
    carriers = []
    for start in range(0, len(scalars), SCALARS_PER_CARRIER):
        dims = [
            d for scalar in scalars[start : start + SCALARS_PER_CARRIER] for d in _halves(scalar)
        ]
        carriers.append(_carrier(dims))
    return carriers


def _carrier(dims: list[Any]) -> Shaped:
    type_ = ir.Type.parse(f"tensor<0x{'?x' * len(dims)}i8>")
    return Shaped(mlir.create("flow.tensor.empty", dims, type_), dims)


def _halves(value: Any) -> list[Any]:
    """A scalar's bits as two dimensions, neither of which can be negative."""
    i64, index = ir.IntegerType.get_signless(64), ir.IndexType.get()
    if isinstance(value.type, ir.ComplexType):
        value = mlir.create(
            "complex.bitcast",
            [value],
            ir.IntegerType.get_signless(2 * value.type.element_type.width),
        )
    elif isinstance(value.type, ir.FloatType):
        value = mlir.create("arith.bitcast", [value], ir.IntegerType.get_signless(value.type.width))
    if value.type == index:
        value = mlir.create("arith.index_cast", [value], i64)
    elif value.type != i64:
        value = mlir.create("arith.extui", [value], i64)
    shift, mask = (
        mlir.create("arith.constant", [], i64, value=ir.IntegerAttr.get(i64, number))
        for number in (32, 0xFFFFFFFF)
    )
    halves = (
        mlir.create("arith.shrui", [value, shift], i64),
        mlir.create("arith.andi", [value, mask], i64),
    )
    return [mlir.create("arith.index_castui", [half], index) for half in halves]
