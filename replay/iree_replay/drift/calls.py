"""Comparing what calls give: between runs, between passes, and against expected values."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from iree_replay.bundle.reader import BundleReader, Scope
from iree_replay.bundle.records import (
    POISONED,
    TRACED,
    UNTRACED,
    Expectation,
    Pass,
    Stored,
    TensorRef,
    leaves,
)
from iree_replay.drift.findings import Difference, OutputReport, Skipped
from iree_replay.drift.metrics import Mask, incomparable, measure, measure_stored
from iree_replay.drift.tolerance import Rule, rule_for
from iree_replay.options import Tolerance
from iree_replay.values.elements import ElementType
from iree_replay.values.tensor import Opaque, Scalar, Tensor

# The relative error that is explained for a named output of a scope.
Allowance: TypeAlias = Callable[[Scope, str], float]
_IREE = Tolerance("iree")


class View(NamedTuple):
    """One finished call in one bundle."""

    outputs: Outputs
    scope: Scope


class Outputs:
    """A bundle's outputs by name: a call's results, and its arguments as it left them."""

    def __init__(self, bundle: BundleReader) -> None:
        self.bundle = bundle
        self._scopes = {
            run: {scope.identity: scope for scope in scopes}
            for run, scopes in bundle.passes.items()
        }

    def scope(self, run: Pass, like: Scope) -> Scope | None:
        """The same call in another pass, if it finished there."""
        scope = self._scopes.get(run, {}).get(like.identity)
        return scope if scope is not None and succeeded(scope) else None

    def undefined(self, like: Scope, name: str) -> Mask | None:
        """The elements that changed when what the program leaves undefined was poisoned."""
        scopes = [self.scope(run, like) for run in (POISONED, TRACED, UNTRACED)]
        refs = [named(scope).get(name) for scope in scopes if scope is not None]
        tensors = [ref for ref in refs if isinstance(ref, TensorRef)]
        if (
            scopes[0] is None
            or len(tensors) < max(2, len(refs))
            or len({r.type for r in tensors}) > 1
        ):
            return None
        if any(ref.digest == tensors[0].digest for ref in tensors[1:]):
            return None
        poisoned, *others = (self._element_bytes(ref) for ref in tensors)
        mask: Mask = np.logical_and.reduce([(poisoned != other).any(axis=1) for other in others])
        return mask

    def _element_bytes(self, ref: TensorRef) -> np.typing.NDArray[np.uint8]:
        return self.bundle.tensor(ref).array.reshape(-1).view(np.uint8).reshape(ref.size, -1)


def succeeded(scope: Scope) -> bool:
    return scope.end is not None and scope.end.error is None


@functools.lru_cache(maxsize=8)
def named(scope: Scope) -> dict[str, Stored]:
    assert scope.end is not None
    after = list(scope.begin.arguments)
    for change in scope.end.changes:
        if 0 <= change.argument < len(after):
            after[change.argument] = change.value
    values = {f"result {path}": value for path, value in leaves(scope.end.results)}
    return values | {f"argument {path}": value for path, value in leaves(tuple(after))}


def changed(scope: Scope) -> set[int]:
    return {change.argument for change in scope.end.changes} if scope.end else set()


def compare_call(
    first: View, second: View, arguments: set[int], tolerance: Tolerance, allowance: Allowance
) -> Iterator[OutputReport | Skipped]:
    """The results, and the `arguments` at these positions."""
    ours, theirs = named(first.scope), named(second.scope)
    for name in ours | theirs:
        kind, _, path = name.partition(" ")
        if kind == "argument" and int(path.partition("[")[0]) not in arguments:
            continue
        a, b = ours.get(name), theirs.get(name)
        if name not in ours or name not in theirs:
            difference = incomparable(_type(a or b), "only one side has it")
        elif isinstance(a, Opaque) or isinstance(b, Opaque):
            reason = f"it is {_type(a if isinstance(a, Opaque) else b)}, which cannot be read"
            yield Skipped(f"{name} of {first.scope}", reason, blocking=True)
            continue
        else:
            rule = functools.partial(rule_for, tolerance, allowance=allowance(first.scope, name))
            difference = _difference(first, a, second, b, name, rule)
            if isinstance(a, TensorRef) and isinstance(b, TensorRef) and a.shape != b.shape:
                difference = incomparable(a.type, f"one side is {a.type}, the other {b.type}")
        yield _report(first.scope, name, difference)


def expected_rule(expectation: Expectation, element: ElementType) -> Rule:
    atols = {threshold.element: threshold.atol for threshold in expectation.thresholds}
    usual = rule_for(_IREE, element)
    return Rule(atols.get(element, usual.atol), expectation.rtol) if usual.rtol else usual


def check_expected(
    holder: BundleReader, expectation: Expectation, actual: View
) -> Iterator[OutputReport]:
    """By `iree-run-module`'s rule, with the thresholds that the recording was given."""
    rule = functools.partial(expected_rule, expectation)
    assert actual.scope.end is not None
    values, results = named(actual.scope), len(actual.scope.end.results)
    for position, expected in enumerate(expectation.values):
        name = f"result {position}" if position < results else f"argument {position - results}"
        found = values.get(name)
        if expected is None:
            continue
        difference = _difference(
            View(Outputs(holder), actual.scope), expected, actual, found, name, rule, False
        )
        typed = [v for v in (expected, found) if isinstance(v, TensorRef) and v.container == "view"]
        if len(typed) == 2 and typed[0].shape != typed[1].shape:
            difference = incomparable(
                typed[1].type, f"expected {typed[0].type}, got {typed[1].type}"
            )
        yield _report(actual.scope, name, difference)


def _difference(
    first: View,
    a: Stored,
    second: View,
    b: Stored,
    name: str,
    rule: Callable[[ElementType], Rule],
    first_ran: bool = True,
) -> Difference:
    if isinstance(a, TensorRef) and isinstance(b, TensorRef):
        if b.container != "view" and a.element.byte_length(a.size) == b.size:
            b = dataclasses.replace(b, element=a.element, shape=a.shape)  # A buffer has no type.
        mask = None
        if a.digest != b.digest:
            views = (first, second) if first_ran else (second,)
            found = [view.outputs.undefined(view.scope, name) for view in views]
            masks = [each for each in found if each is not None and each.size == a.size]
            mask = np.logical_or.reduce(masks) if masks else None
        return measure_stored(
            (first.outputs.bundle, a), (second.outputs.bundle, b), rule(a.element), mask
        )
    ours, theirs = _as_tensor(first, a), _as_tensor(second, b)
    if ours is not None and theirs is not None:
        return measure(ours, theirs, rule(ours.element))
    if a == b:
        return Difference(_type(a))
    return incomparable(_type(a), f"one side is {_type(a)}, the other {_type(b)}")


def _as_tensor(view: View, stored: Stored) -> Tensor | None:
    if isinstance(stored, TensorRef):
        return view.outputs.bundle.tensor(stored)
    return stored.as_tensor() if isinstance(stored, Scalar) else None


def _type(stored: Stored) -> str:
    if isinstance(stored, TensorRef | Scalar):
        return stored.type
    if isinstance(stored, Opaque):
        return stored.description
    return "null" if stored is None else "a list"


def _report(scope: Scope, name: str, difference: Difference) -> OutputReport:
    return OutputReport(scope.key.context, scope.key.number, scope.begin.function, name, difference)
