"""A third computation of a dispatch, by code that neither side's compiler or flags made."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from iree_replay.bundle.reader import BundleReader, Execution
from iree_replay.compiler.build import Builder
from iree_replay.compiler.tool import Compiler
from iree_replay.drift import ruling
from iree_replay.options import Tolerance
from iree_replay.runtime.devices import open_device
from iree_replay.values.elements import ElementType
from iree_replay.values.tensor import Tensor
from iree_replay.workflows.blame.alone import Alone, Inputs, NotAloneError

_DEVICE = "local-task"
_PLAIN = (
    "--iree-input-demote-f64-to-f32=false",
    "--iree-llvmcpu-target-cpu=generic",
    "--iree-llvmcpu-loop-vectorization=false",
    "--iree-llvmcpu-slp-vectorization=false",
)
# VMVX is an interpreter. It takes some seconds for this many steps.
_MAX_VMVX_STEPS = 20_000_000


@dataclass(frozen=True)
class _Method:
    name: str
    flags: tuple[str, ...]
    widen: str | None = None


_F64 = _Method("f64 on the CPU", _PLAIN, "f64")
_F32 = _Method("f32 on a generic CPU", _PLAIN, "f32")
_VMVX = _Method("the VMVX interpreter", (_PLAIN[0], "--iree-hal-local-target-device-backends=vmvx"))
_GENERIC = _Method("a generic CPU", _PLAIN)


@dataclass(frozen=True)
class Answer:
    method: str
    results: list[Tensor]


class Referee:
    """Serves the dispatches of one bundle."""

    def __init__(
        self, name: str, bundle: BundleReader, backends: Collection[str], fatal: Mapping[str, str]
    ) -> None:
        """`backends` are those under test."""
        self._name, self._bundle, self._backends, self._fatal = name, bundle, backends, fatal
        self._runners: dict[_Method, Alone] = {}

    def prepare(self, executions: Iterable[Execution]) -> None:
        groups: dict[_Method, list[Execution]] = {}
        for each in executions:
            groups.setdefault(self._methods(each)[0], []).append(each)
        for method, group in groups.items():
            self._runner(method).prepare(group)

    def answers(self, execution: Execution, inputs: Inputs) -> Iterator[Answer]:
        """The best method's answer, then any second opinion. Raises if there is none at all."""
        problems, answered = [], False
        for method in self._methods(execution):
            try:
                results = self._runner(method).run(execution, _widened(inputs, method))
            except NotAloneError as error:
                problems.append(error)
                continue
            answered = True
            yield Answer(method.name, results)
            if method.widen:
                return
        if not answered:
            raise problems[0]

    def allowance(self, execution: Execution, inputs: Inputs, answer: Answer, own: float) -> float:
        """`own`, or more where the kernel's terms cancel on these inputs."""
        kernel = execution.kernel
        if kernel is None or kernel.precision is None or not ruling.may_cancel(kernel):
            return own
        method = next((each for each in (_F64, _F32) if each.name == answer.method), None)
        if method is None:
            return own
        tensors = ruling.jittered(_widened(inputs, method).tensors, kernel.precision.epsilon)
        try:
            moved = self._runner(method).run(execution, Inputs(tensors, inputs.numbers))
        except NotAloneError:
            return own
        return ruling.conditioned(
            own, ruling.compare(answer.results, moved, Tolerance(), 0), kernel
        )

    def _methods(self, execution: Execution) -> list[_Method]:
        kernel = execution.kernel
        if kernel is not None and kernel.precision is not None:
            narrow = kernel.precision.bits < 32
            return [_F64, _F32 if narrow else _GENERIC]
        # Widening changes nothing here, so the code must be generated another way.
        refs = (execution.record.operands or ()) + (execution.record.results or ())
        longest = max((size for ref in refs for size in ref.shape), default=1)
        steps = max((ref.size for ref in refs), default=0)
        steps *= longest if "matmul" in execution.name or "conv" in execution.name else 1
        usable = "vmvx" not in self._backends and steps <= _MAX_VMVX_STEPS
        return [_VMVX, _GENERIC] if usable else [_GENERIC]

    def _runner(self, method: _Method) -> Alone:
        if method not in self._runners:
            builder = functools.cache(lambda _: Builder(Compiler(), _DEVICE, method.flags))
            self._runners[method] = Alone(
                f"the {self._name} side's referee, {method.name}",
                self._bundle,
                open_device(_DEVICE),
                builder,
                widen=method.widen,
                fatal=self._fatal,
            )
        return self._runners[method]


def _widened(inputs: Inputs, method: _Method) -> Inputs:
    def widen(tensor: Tensor) -> Tensor:
        if method.widen is None or not tensor.element.is_float:
            return tensor
        name = f"complex<{method.widen}>" if tensor.element.is_complex else method.widen
        with np.errstate(all="ignore"):
            return Tensor.from_array(tensor.array, ElementType.parse(name))

    return Inputs(list(map(widen, inputs.tensors)), inputs.numbers)
