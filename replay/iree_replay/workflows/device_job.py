"""The work of `devices`, in child processes."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from iree_replay.bundle.records import DeviceInfo
from iree_replay.compiler import conversions, flags, targets
from iree_replay.compiler.tool import Compiler
from iree_replay.drift.inventory import DeviceEntry, TypeCheck
from iree_replay.drift.metrics import measure
from iree_replay.drift.tolerance import Rule
from iree_replay.errors import CompileError, DeviceError, ProgramError
from iree_replay.options import Build, Invocation, Running
from iree_replay.runtime import devices, transfer
from iree_replay.runtime.machine import Loaded, Machine
from iree_replay.values.tensor import Tensor
from iree_replay.workflows import progress

# A fault may show only when memory holds the leftovers of other values.
_SEEDS = 4


def drivers() -> list[str]:
    return devices.driver_names()


def describe(uris: Sequence[str], running: Running) -> list[DeviceEntry]:
    devices.apply_flags(running.runtime_flags)
    with progress.on_device():
        return [_entry(devices.open_device(uri).info) for uri in uris]


def prober(names: Sequence[str], running: Running) -> Callable[[str], list[DeviceEntry]]:
    """A job for `run_each`."""
    devices.apply_flags(running.runtime_flags)

    def opened(info: DeviceInfo) -> DeviceEntry:
        try:
            targets.backends_of(info.uri)
            devices.open_device(info.uri)
        except DeviceError as error:
            return dataclasses.replace(_entry(info), problem=str(error))
        return _entry(info)

    def probe(name: str) -> list[DeviceEntry]:
        with progress.on_device():
            try:
                found = devices.list_devices(name)
            except DeviceError as error:
                return [DeviceEntry(name, name, problem=str(error))]
            # A driver's name alone means its first device, and is what users type.
            return list(map(opened, [dataclasses.replace(found[0], uri=name), *found[1:]]))

    return probe


def type_checker(
    names: Sequence[str], running: Running, groups: Sequence[Sequence[str]]
) -> Callable[[str], tuple[TypeCheck, int]]:
    """A job for `run_each`. A type in none of the `groups` is built when its turn comes."""
    devices.apply_flags(running.runtime_flags)
    checker = _Checker(running)
    for group in groups:
        if set(group) & set(names):
            checker.build(group)
    return checker.check


def invocation(name: str, seed: int, running: Running) -> tuple[Invocation, Running]:
    """How `record` makes the same call."""
    folder, sample = Path(tempfile.mkdtemp()), conversions.sample(name, seed)
    program = folder / f"{conversions.function_of(name)}.mlir"
    program.write_text(conversions.program(name))
    spelled = []
    for number, tensor in enumerate(sample.inputs + sample.results):
        tensor.data.tofile(path := folder / f"{number}.bin")
        spelled.append(f"{tensor.type}=@{path}")
    made = Invocation(
        (str(program),),
        inputs=tuple(spelled[: len(sample.inputs)]),
        expected=tuple(spelled[len(sample.inputs) :]),
        thresholds=tuple((each, 0.0) for each in ("f16", "bf16", "f32", "f64")),
        rtol=0.0,
    )
    return made, dataclasses.replace(running, build=_build(running))


class _Checker:
    def __init__(self, running: Running) -> None:
        self._uri, self._compiler = running.device, Compiler(running.build.compiler)
        self._flags = targets.choose(self._uri, _build(running).flags).flags
        # Flags that suit no program at all are the user's mistake, and not every type's.
        self._load(["i32"])
        self._built: dict[str, Machine | str] = {}

    def build(self, names: Sequence[str]) -> None:
        progress.step(f"Compiling {', '.join(names)} for {self._uri}")
        try:
            self._built |= dict.fromkeys(names, self._load(names))
        except (CompileError, DeviceError, ProgramError) as error:
            if len(names) == 1:
                self._built[names[0]] = _reason(error)
            else:
                for name in names:
                    self.build([name])

    def check(self, name: str) -> tuple[TypeCheck, int]:
        if name not in self._built:
            self.build([name])
        machine = self._built[name]
        if isinstance(machine, str):
            return TypeCheck(self._uri, name, "unsupported", machine), 0
        progress.step(f"Checking {name} on {self._uri}")
        for seed in range(_SEEDS):
            try:
                with progress.on_device():
                    wrong = _first_wrong(machine, name, conversions.sample(name, seed))
            except ProgramError as error:
                return TypeCheck(self._uri, name, "failed", str(error)), seed
            if wrong:
                return TypeCheck(self._uri, name, "wrong", wrong), seed
        return TypeCheck(self._uri, name, "exact"), 0

    def _load(self, names: Sequence[str]) -> Machine:
        text = "".join(map(conversions.program, names)).encode()
        with progress.on_device():
            loaded = Loaded(self._compiler.compile(text, "check.mlir", self._flags))
        with progress.on_device():
            machine = Machine(devices.open_device(self._uri))
            machine.register([loaded])
        return machine


def _first_wrong(machine: Machine, name: str, sample: conversions.Sample) -> str | None:
    arguments = [transfer.upload(machine.device, each) for each in sample.inputs]
    natives = machine.invoke("module", conversions.function_of(name), arguments)
    for native, right, step in zip(natives, sample.results, sample.steps, strict=True):
        found = transfer.download(machine.device, native)
        assert isinstance(found, Tensor)
        difference = measure(right, found, Rule())
        if difference.problem:
            return f"{step}: {difference.problem}"
        if not difference.within_tolerance:
            return f"{step}: {difference.mismatched} wrong, such as at {difference.position}"
    return None


def _build(running: Running) -> Build:
    return dataclasses.replace(running.build, flags=flags.merge(conversions.FLAGS, running.build))


def _entry(info: DeviceInfo) -> DeviceEntry:
    driver = targets.driver_of(info.uri)
    return DeviceEntry(info.uri, driver, info.name, info.driver_version, info.software)


def _reason(error: Exception) -> str:
    if not isinstance(error, CompileError):
        return f"it does not load: {error}"
    first, second, *_ = str(error).splitlines()
    return f"it does not compile: {second.partition('error: ')[2] or first}"
