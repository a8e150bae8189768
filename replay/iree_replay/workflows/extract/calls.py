"""The repro of the whole run: the untraced program, up to the first call that goes wrong."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeGuard

from iree_replay.bundle.reader import BundleReader, Scope
from iree_replay.bundle.records import Program, Stored
from iree_replay.compiler.caller import Call
from iree_replay.drift import calls, consistency
from iree_replay.drift.extraction import Extraction, Source
from iree_replay.drift.findings import SCHEMA, SideName, WrongSide
from iree_replay.drift.thresholds import Check
from iree_replay.drift.tolerance import rule_for
from iree_replay.drift.untraced import Chains
from iree_replay.errors import DamagedBundleError, UsageError
from iree_replay.runtime.machine import Loaded
from iree_replay.values.tensor import Scalar, Tensor, Value
from iree_replay.workflows import programs, weights
from iree_replay.workflows.extract.repro import Expected, Repro
from iree_replay.workflows.extract.suspects import OTHER, Sides, together


@dataclass(frozen=True)
class _Call:
    """One call, with its scope on each side where it succeeded."""

    scope: Scope
    done: dict[SideName, calls.View]

    @property
    def key(self) -> tuple[int, int]:
        return self.scope.key.context, self.scope.key.number


def extract_calls(sides: Sides, folder: Path) -> Extraction:
    recorded = sides.bundles["recorded"]
    call = _first_wrong(sides)
    wrong = _wrong_side(sides, call)
    side = sides.suspect(wrong)
    source = _source(sides, call, side, wrong)
    repro = Repro(folder, sides.bundles[side], call.key[0], sides.job.running)
    loaded = _add_programs(repro, sides, side, call.key[0])
    # Each side passes on its own results, so the right values go with the right side's arguments.
    giver = sides.bundles["replayed"] if source == "replayed" else recorded
    earliest = 0 if programs.may_keep_state(recorded) else call.key[1]
    made = [
        _call(giver, scope, loaded)
        for scope in giver.judged
        if scope.key.context == call.key[0] and scope.call in range(earliest, call.key[1] + 1)
        # An application may go on after a call has failed, and the script cannot.
        if scope.call == call.key[1] or calls.succeeded(scope)
    ]
    found = list(_expected(sides, call, side, source)) if source else []
    expected = [each for each in found if isinstance(each, Expected)]
    skipped = [each for each in found if isinstance(each, str)]
    if source and not expected:
        raise UsageError(
            f"iree-run-module can check no output of {call.scope}"
            f"{f' ({skipped[0]})' if skipped else ''}; extract one kernel with --dispatch"
        )
    warnings = sides.doubts(wrong) + [f"The repro does not check {each}." for each in skipped]
    warnings += repro.finish(made, expected, list(loaded)[-1])
    name = call.scope.begin.function
    return Extraction(
        SCHEMA, "", [], None, call.scope.call, name, wrong, side, repro.device, source, warnings
    )


def _first_wrong(sides: Sides) -> _Call:
    """The first call that fails or differs, or else the last."""
    report, recorded = sides.report, sides.bundles["recorded"]
    views: dict[object, dict[SideName, calls.View]] = {}
    for side, bundle in sides.bundles.items():
        outputs = calls.Outputs(bundle)
        for scope in filter(calls.succeeded, bundle.judged):
            views.setdefault(scope.identity, {})[side] = calls.View(outputs, scope)
    every = [
        _Call(scope, views.get(scope.identity, {}))
        for scope in recorded.judged
        if scope.call is not None and not recorded.context(scope.key.context).unreplayable
    ]
    if not every:
        raise UsageError(f"{recorded.path} holds no call; extract one kernel with --dispatch")
    differing = {
        (each.context, each.call)
        for each in report.outputs + report.expected
        if not each.difference.within_tolerance
    }
    failing = (each for each in every if len(each.done) < 2 and sides.failed)
    differs = (each for each in every if each.key in differing)
    return next(differs, None) or next(failing, None) or every[-1]


def _wrong_side(sides: Sides, call: _Call) -> WrongSide | None:
    """By the strongest evidence that there is."""
    report, recorded = sides.report, sides.bundles["recorded"]
    if len(call.done) < 2 and sides.failed:
        return together(side for side in OTHER if side not in call.done)
    expectation, missing = recorded.expectations.get(call.key), []
    for side, view in call.done.items():
        found = calls.check_expected(recorded, expectation, view) if expectation else ()
        missing += [side for each in found if not each.difference.within_tolerance]
    if together(missing) in OTHER:
        return together(missing)
    tolerance = sides.job.judging.tolerance
    culprits = (report.dispatches[at] for at in report.culprits)
    return (
        together(
            each.wrong_side
            for each in culprits
            if each.context == call.key[0] and (each.call or 0) <= call.key[1]
        )
        or together(
            side
            for side, view in call.done.items()
            if consistency.tracing_changes(view.outputs, tolerance)
        )
        or together(each.side for each in report.flaky if not each.within_tolerance)
        or together(missing)
    )


def _source(sides: Sides, call: _Call, side: SideName, wrong: WrongSide | None) -> Source | None:
    """Where the right values come from."""
    if not call.done:
        return None
    if wrong in (None, "both") and call.key in sides.bundles["recorded"].expectations:
        return "stored"
    if wrong == "both":
        advice = "replay with a --device and a compiler that are right"
        if sides.report.culprits:
            advice = f"give --dispatch {sides.report.culprits[0]} for the referee's, or {advice}"
        raise UsageError(f"both sides are wrong, so neither has the right outputs; {advice}")
    return OTHER[side] if OTHER[side] in call.done else side


def _add_programs(repro: Repro, sides: Sides, side: SideName, context: int) -> dict[str, Loaded]:
    """Returns the context's modules by name, in the order that they are linked."""
    recorded, replayed = sides.bundles["recorded"], sides.bundles["replayed"]
    inits = [s.begin for s in recorded.live if s.identity[:2] == (context, "init")]
    numbers = [number for begin in inits for number in begin.programs]
    if not numbers:
        raise DamagedBundleError(f"{recorded.path} has lost the records that start its run")
    loaded = {}
    for at, number in enumerate(numbers):
        program = sides.bundles[side].program(number)
        stem = f"program_{at}" if len(numbers) > 1 else "program"
        if program.source is None:
            repro.add_binary(stem, _binary(recorded, program))
        else:
            source = recorded.blobs.read(program.source).tobytes()
            repro.add_source(stem, source, repro.flags_of(program))
        # The replay's binary is sure to suit this runtime.
        loaded[program.name] = Loaded(_binary(replayed, replayed.program(number)))
    for number in (number for begin in inits for number in begin.parameters):
        repro.add_weights(number, weights.stored_weights(recorded, recorded.weights(number)))
    return loaded


def _binary(bundle: BundleReader, program: Program) -> bytes:
    chosen = max(program.binaries, key=lambda each: each.variant == "untraced")
    return bundle.blobs.read(chosen.digest).tobytes()


def _call(bundle: BundleReader, scope: Scope, loaded: dict[str, Loaded]) -> Call:
    begin = scope.begin
    if begin.module not in loaded:
        raise UsageError(f"{scope} is to {begin.module}, a module that the bundle does not hold")
    signature = loaded[begin.module].signature(begin.function)
    return Call(begin.module, signature, list(map(bundle.value, begin.arguments)), begin.aliases)


def _expected(
    sides: Sides, call: _Call, side: SideName, source: Source
) -> Iterator[Expected | str]:
    """Each output's check, or else the output and why it has none."""
    recorded, tolerance = sides.bundles["recorded"], sides.job.judging.tolerance
    own = call.done.get(side)
    like = own or call.done[OTHER[side]]
    compared = {
        o.name: o.difference for o in sides.report.outputs if (o.context, o.call) == call.key
    }
    holder, values = _right_values(sides, call, source, set(compared))
    chains = Chains(recorded)
    for name, stored in values.items():
        kind, _, position = name.partition(" ")
        right, found = (
            holder.value(stored),
            like.outputs.bundle.value(calls.named(like.scope).get(name)),
        )
        if not (_is_checkable(right) and _is_checkable(found) and position.isdigit()):
            yield f"{name}, which is no tensor or number"
            continue
        masks = (view.outputs.undefined(view.scope, name) for view in call.done.values())
        if any(mask is not None and mask.any() for mask in masks):
            yield f"{name}, part of which the program leaves undefined"
            continue
        right, wrong = (v.as_tensor() if isinstance(v, Scalar) else v for v in (right, found))
        if wrong.container != "view" and wrong.data.size == right.data.size:
            wrong = Tensor(right.element, right.shape, wrong.data)  # A buffer has no type.
        elif right.element.same_storage(wrong.element):
            right = Tensor(wrong.element, right.shape, right.data)  # The tool minds signedness.
        if source == "stored":
            rule = calls.expected_rule(recorded.expectations[call.key], right.element)
        else:
            allowance = compared[name].tolerance if name in compared else None
            allowance = allowance or chains.allowance(call.scope, name) or 0.0
            rule = rule_for(tolerance, right.element, allowance)
        check = Check(right, wrong if own else None, rule)
        yield Expected(int(position), kind == "argument", found, check)


def _right_values(
    sides: Sides, call: _Call, source: Source, compared: set[str]
) -> tuple[BundleReader, dict[str, Stored]]:
    recorded = sides.bundles["recorded"]
    if source in ("recorded", "replayed"):
        scope = call.done[source].scope
        written = {f"argument {at}" for at in consistency.written(recorded, scope)}
        return sides.bundles[source], {
            name: value
            for name, value in calls.named(scope).items()
            if name.startswith("result") or name in compared | written
        }
    end = next(iter(call.done.values())).scope.end
    results = len(end.results) if end else 0
    return recorded, {
        f"result {at}" if at < results else f"argument {at - results}": value
        for at, value in enumerate(recorded.expectations[call.key].values)
        if value is not None
    }


def _is_checkable(value: Value) -> TypeGuard[Tensor | Scalar]:
    return isinstance(value, Scalar) or (
        isinstance(value, Tensor) and value.container != "vm.buffer"
    )
