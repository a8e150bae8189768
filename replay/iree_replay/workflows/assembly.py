"""Putting the traces that reach the sink together into dispatches."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

from iree_replay.bundle import traces
from iree_replay.bundle.frames import digest_of
from iree_replay.bundle.records import Dispatch, Kernel, Operand, Outline, Site, TensorRef
from iree_replay.bundle.writer import BundleWriter
from iree_replay.errors import DamagedBundleError
from iree_replay.options import Capture, Level
from iree_replay.values.tensor import Tensor

_STOCK_KEY = re.compile(r"(?:.*::)?(.*) (inputs|outputs)(?: with .*)?")


@dataclass(frozen=True)
class Traced:
    """A finished dispatch, with its results while they are still in memory."""

    record: Dispatch
    name: str
    location: str | None
    results: Sequence[Tensor]
    kernel: Kernel | None = None


class _Value:
    """A tensor from the sink. Its bytes are held only until they are stored, or of no use."""

    __slots__ = ("arrivals", "ref", "tensor")

    def __init__(self, tensor: Tensor, arrivals: int = 1) -> None:
        self.tensor: Tensor | None = tensor
        self.ref: TensorRef | None = None
        self.arrivals = arrivals

    def stored(self, writer: BundleWriter, keep: bool) -> TensorRef:
        if self.tensor is not None and (self.ref is None or keep):
            self.ref = writer.tensor(self.tensor, keep=keep)
            self.tensor = None if keep else self.tensor
        assert self.ref is not None
        return self.ref


@dataclass
class _Program:
    id: int
    outline: Outline
    first_site: int
    constants: dict[int, _Value] = field(default_factory=dict)
    values: dict[int, _Value] = field(default_factory=dict)
    uses: dict[int, list[Tensor]] = field(default_factory=dict)
    # How often each site has been queued in this scope.
    runs: collections.Counter[int] = field(default_factory=collections.Counter)

    def __post_init__(self) -> None:
        self.types: dict[int, Operand] = {}
        self.last_use: dict[int, int] = {}
        self.previous: dict[int, int | None] = {}
        last_in_block: dict[int, int] = {}
        for position, site in enumerate(self.outline.sites):
            for operand in site.operands + site.results:
                self.types.setdefault(operand.value, operand)
                self.last_use[operand.value] = position
            self.previous[position] = last_in_block.get(site.block)
            last_in_block[site.block] = position


@dataclass
class _Pending:
    program: _Program
    position: int
    run: int
    kind: traces.TraceKind | None = None
    results: list[_Value] = field(default_factory=list)
    scalars: tuple[int, ...] = ()
    uses: list[Tensor] | None = None
    operands: list[_Value] | None = None

    @property
    def site(self) -> Site:
        return self.program.outline.sites[self.position]


class Assembler:
    """Serves one context. Dispatches come out in program order, however their traces arrive."""

    def __init__(self, writer: BundleWriter, capture: Capture) -> None:
        self._writer, self._capture = writer, capture
        self._programs: dict[str, _Program] = {}
        self._sites = 0
        self._queue: collections.deque[_Pending] = collections.deque()
        self._parts: dict[object, dict[int, list[Tensor]]] = {}
        self._stock_sites: dict[str, int] | None = None
        self._stock_inputs: dict[str, collections.deque[list[Tensor]]] = {}
        self._level_of: Callable[[str], Level] = lambda name: "io"
        self._emit: Callable[[Traced], None] = lambda traced: None

    def add(self, program: int, token: str, outline: Outline) -> None:
        self._programs[token] = _Program(program, outline, self._sites)
        self._sites += len(outline.sites)

    def accept_stock_traces(self) -> None:
        self._stock_sites = self._stock_sites or {}

    def start(self, level_of: Callable[[str], Level], emit: Callable[[Traced], None]) -> None:
        """Starts a scope. `level_of` says, by its name, what to keep of the next dispatch."""
        self._level_of, self._emit = level_of, emit

    def finish(self) -> None:
        """Ends a scope. Where it failed, gives up waiting for the traces that are missing."""
        try:
            while self._queue:
                if (pending := self._queue.popleft()).kind is not None:
                    self._complete(pending)
        finally:
            self._queue.clear()
            self._parts.clear()
            self._stock_inputs.clear()
            self.start(lambda name: "io", lambda traced: None)
            for program in self._programs.values():
                program.values.clear()
                program.uses.clear()
                program.runs.clear()

    def receive(self, text: str, tensors: list[Tensor]) -> None:
        key = traces.parse_key(text)
        if key is None:
            self._receive_stock(text, tensors)
        elif key.token in self._programs and (whole := self._joined(key, tensors)) is not None:
            try:
                self._receive(self._programs[key.token], key, whole)
            except (LookupError, ValueError):
                raise DamagedBundleError("a traced binary does not fit its outline") from None
            # Every waiting site must take its operands now: the next trace may replace them.
            ready = [self._gather(pending) for pending in self._queue]
            for _ in range([*ready, False].index(False)):
                self._complete(self._queue.popleft())

    def _joined(self, key: traces.TraceKey, tensors: list[Tensor]) -> list[Tensor] | None:
        """All the tensors of a trace, once its last part is here."""
        if key.parts == 1:
            return tensors
        parts = self._parts.setdefault(key[:3], {})
        parts[key.part] = tensors
        if len(parts) < key.parts:
            return None
        del self._parts[key[:3]]
        return [tensor for part in sorted(parts) for tensor in parts[part]]

    def _receive(self, program: _Program, key: traces.TraceKey, tensors: list[Tensor]) -> None:
        if key.kind == "constants":
            value = _Value(_typed(tensors[0], program.types[key.numbers[0]]))
            if self._capture.level == "full" or self._capture.filtered:
                value.stored(self._writer, keep=True)
            program.constants[key.numbers[0]] = value
        elif key.kind == "values":
            for number, tensor in zip(key.numbers, tensors, strict=True):
                _arrive(program, program.types[number], tensor)
        elif key.kind == "uses":
            program.uses[key.numbers[0]] = tensors
        else:
            rest = iter([] if key.kind == "skipped" else tensors)
            for position in key.numbers:
                pending = self._pending(program, position)
                pending.kind, pairs = key.kind, zip(pending.site.results, rest, strict=False)
                pending.results = [_arrive(program, *pair) for pair in pairs]
            dims = [dim for carrier in rest for dim in carrier.shape[1:]]
            pending.scalars = tuple(map(_signed, dims[::2], dims[1::2]))

    def _pending(self, program: _Program, position: int) -> _Pending:
        """The site's place in the queue, behind those that come before it in its block."""
        for pending in self._queue:
            if pending.program is program and pending.position == position and not pending.kind:
                return pending
        run, missing = program.runs[position] + 1, [position]
        while (earlier := program.previous[missing[-1]]) is not None and program.runs[
            earlier
        ] < run:
            missing.append(earlier)
        for each in reversed(missing):
            program.runs[each] = run
            self._queue.append(_Pending(program, each, run))
        return self._queue[-1]

    def _gather(self, pending: _Pending) -> bool:
        if pending.kind not in ("dispatch", "checked") or pending.operands is not None:
            return pending.kind is not None
        program, operands = pending.program, []
        for operand in pending.site.operands:
            value = (program.constants if operand.constant else program.values).get(operand.value)
            if value is None or not (operand.constant or value.arrivals == pending.run):
                return False
            operands.append(value)
        if pending.kind == "checked":
            pending.uses = program.uses.pop(pending.position, None)
            if pending.uses is None:
                return False
        pending.operands = operands
        return True

    def _complete(self, pending: _Pending) -> None:
        program, site = pending.program, pending.site
        name = program.outline.kernels[site.kernel].name
        level = "io" if pending.kind == "skipped" else self._level_of(name)
        full = level == "full" and pending.operands is not None
        tensors = [value.tensor for value in pending.results if value.tensor is not None]
        results = None
        if level != "io":
            results = tuple(value.stored(self._writer, full) for value in pending.results)
        operands, altered = self._operands(pending) if full else (None, ())
        place = program.first_site + pending.position, program.id, pending.position
        record = Dispatch(*place, "", operands, results, pending.scalars if full else (), altered)
        for operand in site.operands + site.results:
            last = program.last_use[operand.value] == pending.position
            value = program.values.get(operand.value)
            if value and value.arrivals == pending.run and (last or not self._capture.filtered):
                value.tensor = None
        self._emit(
            Traced(record, name, site.location, tensors, program.outline.kernels[site.kernel])
        )

    def _operands(self, pending: _Pending) -> tuple[tuple[TensorRef, ...], tuple[int, ...]]:
        refs, altered = [], []
        for at, (operand, value) in enumerate(
            zip(pending.site.operands, pending.operands or (), strict=True)
        ):
            ref = value.stored(self._writer, keep=True)
            if pending.uses and digest_of(pending.uses[at].data) != ref.digest:
                ref = self._writer.tensor(_typed(pending.uses[at], operand))
                altered.append(at)
            shape = operand.type.shape
            if shape != ref.shape and None not in shape:  # A reshape of the traced value.
                ref = TensorRef(
                    ref.element, cast("tuple[int, ...]", shape), ref.digest, ref.statistics
                )
            refs.append(ref)
        return tuple(refs), tuple(altered)

    def _receive_stock(self, key: str, tensors: list[Tensor]) -> None:
        """A trace of `--iree-flow-trace-dispatch-tensors`, or one that the program has itself."""
        if self._stock_sites is None:
            return
        match = _STOCK_KEY.fullmatch(key)
        name = match[1] if match else f"trace {key}"
        waiting = self._stock_inputs.setdefault(name, collections.deque())
        if match and match[2] == "inputs":
            waiting.append(tensors)
            return
        if name not in self._stock_sites:
            self._stock_sites[name], self._sites = self._sites, self._sites + 1
        inputs, level = waiting.popleft() if waiting else None, self._level_of(name)
        operands = results = None
        if level == "full" and inputs is not None:
            operands = tuple(map(self._writer.tensor, inputs))
        if level != "io":
            results = tuple(self._writer.tensor(each, keep=level == "full") for each in tensors)
        record = Dispatch(self._stock_sites[name], name=name, operands=operands, results=results)
        self._emit(Traced(record, name, None, tensors))


def _arrive(program: _Program, operand: Operand, tensor: Tensor) -> _Value:
    earlier = program.values.get(operand.value)
    value = _Value(_typed(tensor, operand), earlier.arrivals + 1 if earlier else 1)
    program.values[operand.value] = value
    return value


def _typed(tensor: Tensor, operand: Operand) -> Tensor:
    return tensor.retyped(operand.type.element)


def _signed(high: int, low: int) -> int:
    bits = (high & 0xFFFFFFFF) << 32 | low & 0xFFFFFFFF
    return bits - (bits >> 63 << 64)
