"""Running one dispatch by itself, on tensors from a bundle."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from iree_replay.bundle.reader import BundleReader, Execution
from iree_replay.bundle.records import Digest, Program, TensorRef
from iree_replay.compiler.build import Builder
from iree_replay.drift.plural import count
from iree_replay.errors import CompileError, DamagedBundleError, Error, UsageError
from iree_replay.runtime import transfer
from iree_replay.runtime.devices import Device
from iree_replay.runtime.machine import Loaded, Machine
from iree_replay.values.tensor import Scalar, Tensor, Value
from iree_replay.workflows import progress
from iree_replay.workflows.replayer import Experiment


class NotAloneError(Error):
    """This dispatch cannot be run alone here. The message is the reason, as a clause."""


class FailsAloneError(NotAloneError):
    """It was run, and failed on the device."""


@dataclass(frozen=True)
class Inputs:
    """The arguments of a function of `compiler/isolate.py`."""

    tensors: list[Tensor]
    numbers: list[int]


def can_run_alone(execution: Execution) -> bool:
    record = execution.record
    kept = all(ref.kept for ref in (*(record.operands or ()), *(record.results or ())))
    return execution.site is not None and record.operands is not None and kept


def inputs_of(
    bundle: BundleReader, execution: Execution, held: dict[Digest, Tensor] | None = None
) -> Inputs:
    """`held` shares tensors between calls, so that none is decoded twice."""
    site, record = execution.site, execution.record
    if site is None or record.operands is None or record.results is None:
        raise NotAloneError("its operands were not recorded")
    known = {} if held is None else held

    def tensor(ref: TensorRef) -> Tensor:
        if ref.digest not in known:
            known[ref.digest] = bundle.tensor(ref)
        return Tensor(ref.element, ref.shape, known[ref.digest].data)

    dims = [
        size
        for result, ref in zip(site.results, record.results, strict=False)
        for declared, size in zip(result.type.shape, ref.shape, strict=False)
        if declared is None
    ]
    try:
        return Inputs(list(map(tensor, record.operands)), [*record.scalars[: site.scalars], *dims])
    except UsageError as error:
        raise NotAloneError(f"an operand cannot be read: {error}") from None


def results_of(bundle: BundleReader, execution: Execution) -> list[Tensor]:
    return [bundle.tensor(ref) for ref in execution.record.results or ()]


@dataclass(frozen=True)
class _Function:
    machine: Machine
    module: str
    name: str


class Alone:
    """One bundle's kernels on one device. Each distinct kernel is compiled once."""

    def __init__(
        self,
        label: str,
        bundle: BundleReader,
        device: Device,
        builder: Callable[[Program], Builder],
        *,
        widen: str | None = None,
        fatal: Mapping[str, str] = MappingProxyType({}),
    ) -> None:
        """`fatal` holds the experiments that took an earlier process down."""
        self.label, self.device = label, device
        # How long the last run took on the device.
        self.seconds = 0.0
        self._bundle, self._builder, self._widen, self._fatal = bundle, builder, widen, fatal
        self._functions: dict[Hashable, _Function | str] = {}

    def prepare(self, executions: Iterable[Execution]) -> None:
        """Compiles the kernels together, which is quicker than one by one."""
        wanted: dict[int, dict[Hashable, int]] = collections.defaultdict(dict)
        for each in executions:
            if each.record.program is not None and _key(each) not in self._functions:
                wanted[each.record.program].setdefault(_key(each), each.record.position)
        for number, positions in wanted.items():
            progress.step(f"Building {count(len(positions), 'kernel')}: {self.label}")
            program = self._bundle.program(number)
            if program.flow is None:
                raise DamagedBundleError(f"the flow IR of {program.name} is missing")
            flow = self._bundle.blobs.read(program.flow).tobytes()
            self._build(program, flow, list(positions.items()))

    def run(self, execution: Execution, inputs: Inputs) -> list[Tensor]:
        """`execution` picks the kernel. The inputs may be another run's."""
        self.prepare([execution])
        function = self._functions.get(_key(execution), "its source is not in the bundle")
        experiment = f"{execution.name}, {self.label}"
        if isinstance(function, str):
            raise NotAloneError(function)
        if experiment in self._fatal:
            raise NotAloneError(f"when it was run alone, {self._fatal[experiment]}")
        progress.milestone(Experiment(experiment))
        try:
            with progress.on_device():
                values: list[Value] = [*inputs.tensors, *(Scalar("i64", n) for n in inputs.numbers)]
                arguments = [transfer.upload(self.device, each) for each in values]
                natives = function.machine.invoke(function.module, function.name, arguments)
                results = [transfer.download(self.device, each) for each in natives]
        except Error as error:
            raise FailsAloneError(f"it fails when run alone: {error}") from None
        finally:
            progress.milestone(Experiment())
        self.seconds = function.machine.seconds
        tensors = [each for each in results if isinstance(each, Tensor)]
        if self._widen or execution.site is None:
            return tensors
        declared = (each.type.element for each in execution.site.results)
        return list(map(Tensor.retyped, tensors, declared))

    def _build(self, program: Program, flow: bytes, wanted: list[tuple[Hashable, int]]) -> None:
        try:
            functions = {f"site_{position}": position for _, position in wanted}
            loaded = Loaded(self._builder(program).alone(flow, functions, self._widen))
            machine = Machine(self.device)
            machine.register([loaded])
        except Error as error:
            if len(wanted) > 1 and isinstance(error, CompileError):
                self._build(program, flow, wanted[: len(wanted) // 2])
                self._build(program, flow, wanted[len(wanted) // 2 :])
                return
            reason = " ".join(line.strip() for line in str(error).splitlines()[:2])[:200]
            self._functions |= {key: f"it does not build alone ({reason})" for key, _ in wanted}
            return
        for key, position in wanted:
            self._functions[key] = _Function(machine, loaded.name, f"site_{position}")


def _key(execution: Execution) -> Hashable:
    site = execution.site
    if site is None:
        return None
    types = tuple(each.type for each in site.operands + site.results)
    return execution.record.program, site.kernel, types, site.scalars
