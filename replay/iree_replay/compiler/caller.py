"""A module that makes a program's calls, where `iree-run-module` cannot.

That tool makes one call, gives each argument a buffer of its own, and checks only results that
are buffer views. The `main` of this module takes the arguments of all the calls, makes the calls
in order, and returns chosen outputs of the last as buffer views.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from iree_replay.values.signature import Signature
from iree_replay.values.tensor import Scalar, Tensor, Value

FUNCTION = "main"
_VIEW, _BUFFER, _FENCE = "!hal.buffer_view", "!hal.buffer", "!hal.fence"


@dataclass(frozen=True)
class Call:
    module: str
    signature: Signature
    arguments: Sequence[Value]
    # For each argument, the first argument that shares its buffer. Empty if none do.
    aliases: Sequence[int] = ()


@dataclass(frozen=True)
class Output:
    """A result of the last call or, if `in_place`, an argument as that call leaves it."""

    position: int
    in_place: bool
    # What the program has there, and a tensor of the type to show it as.
    found: Tensor | Scalar
    shown: Tensor

    @property
    def is_plain(self) -> bool:
        return _mlir_type(self.found) == _VIEW and self.found.type == self.shown.type


def is_needed(calls: Sequence[Call], outputs: Sequence[Output], last_module: str) -> bool:
    call = calls[-1]
    return (
        len(calls) > 1
        or call.module != last_module
        or bool(call.aliases)
        # The tool supplies fences only where an attribute asks for them, and these have none.
        or call.signature.name.endswith("$async")
        # A number among the results fails its comparison, even as `(ignored)`.
        or (bool(outputs) and any(slot.type != "ref" for slot in call.signature.results))
        or any(each.in_place or not each.is_plain for each in outputs)
    )


def caller(calls: Sequence[Call], outputs: Sequence[Output]) -> str:
    body = _Body()
    buffers = {o.position for o in outputs if not o.in_place and _mlir_type(o.found) == _BUFFER}
    for call in calls:
        same = (call.module, call.signature) == (calls[-1].module, calls[-1].signature)
        arguments, results = body.call(call, buffers if same else set())
    views = [body.show((arguments if o.in_place else results)[o.position], o) for o in outputs]
    types = ", ".join([_VIEW] * len(views))
    lines = [
        *body.imports.values(),
        f"util.func public @{FUNCTION}({', '.join(body.parameters)}) -> ({types})",
        "    attributes {iree.abi.stub} {",
        *body.lines,
        f"  util.return {', '.join(views)}{f' : {types}' * bool(views)}",
        "}",
    ]
    return "module @repro_calls {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


class _Body:
    def __init__(self) -> None:
        self.imports: dict[str, str] = {}
        self.parameters: list[str] = []
        self.lines: list[str] = []

    def call(self, call: Call, buffers: set[int]) -> tuple[list[str], list[str]]:
        """`buffers` are the positions of the results that are bare buffers."""
        signature, arguments = call.signature, self._arguments(call)
        passed, types = list(arguments), list(map(_mlir_type, call.arguments))
        if signature.asynchronous:
            device = self._add(f"hal.devices.get {self._index(0)} : !hal.device")
            create = f'hal.fence.create device({device} : !hal.device) flags("None") : {_FENCE}'
            passed += [self._add(f"util.null : {_FENCE}"), self._add(create)]
            types += [_FENCE] * 2
        results = [
            slot.type if slot.type != "ref" else _BUFFER if at in buffers else _VIEW
            for at, slot in enumerate(signature.results)
        ]
        symbol = _symbol(f"{call.module}.{signature.name}")
        type_ = f"({', '.join(types)}) -> ({', '.join(results)})"
        self.imports[symbol] = f"util.func private {symbol}{type_}"
        name = f"%{len(self.lines)}"
        named = f"{name}:{len(results)} = " * bool(results)
        self.lines.append(f"  {named}util.call {symbol}({', '.join(passed)}) : {type_}")
        if signature.asynchronous:
            forever = self._add("arith.constant -1 : i32")
            wait = f"hal.fence.await until([{passed[-1]}]) timeout_millis({forever})"
            self._add(f'{wait} flags("None") : i32')
        return arguments, [f"{name}#{at}" for at in range(len(results))]

    def show(self, value: str, output: Output) -> str:
        if isinstance(output.found, Scalar):
            type_ = f"tensor<{output.found.type}>"
            tensor = self._add(f"flow.tensor.splat {value} : {type_}")
            return self._add(f"hal.tensor.export {tensor} : {type_} -> {_VIEW}")
        if output.is_plain:
            return value
        return self._view(self._buffer(value, output.found), output.shown)

    def _arguments(self, call: Call) -> list[str]:
        values: list[str] = []
        for at, given in enumerate(call.arguments):
            value = f"%arg{len(self.parameters)}"
            self.parameters.append(f"{value}: {_mlir_type(given)}")
            first = call.aliases[at] if at < len(call.aliases) else at
            if 0 <= first < at and isinstance(given, Tensor):
                value = self._buffer(values[first], call.arguments[first])
                value = self._view(value, given) if given.container == "view" else value
            values.append(value)
        return values

    def _buffer(self, value: str, given: Value) -> str:
        if _mlir_type(given) == _BUFFER:
            return value
        return self._add(f"hal.buffer_view.buffer<{value} : {_VIEW}> : {_BUFFER}")

    def _view(self, buffer: str, like: Tensor) -> str:
        span = f"{self._index(0)}, {self._index(like.element.byte_length(like.size))}"
        shape = ", ".join(map(self._index, like.shape))
        element = self._add(f"arith.constant {like.element.hal_code:#x} : i32")
        encoding = self._add("hal.encoding_type<dense_row_major> : i32")
        return self._add(
            f"hal.buffer_view.create buffer({buffer} : {_BUFFER})[{span}] shape([{shape}]) "
            f"type({element}) encoding({encoding}) : {_VIEW}"
        )

    def _index(self, number: int) -> str:
        return self._add(f"arith.constant {number} : index")

    def _add(self, operation: str) -> str:
        self.lines.append(f"  %{len(self.lines)} = {operation}")
        return f"%{len(self.lines) - 1}"


def _mlir_type(given: Value) -> str:
    if isinstance(given, Scalar):
        return given.type
    return _BUFFER if isinstance(given, Tensor) and given.container != "view" else _VIEW


def _symbol(name: str) -> str:
    spelled = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}"
        for byte in name.encode()
    )
    return f'@"{"".join(spelled)}"'
