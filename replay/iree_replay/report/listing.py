"""A bundle's contents for the terminal: what `show` prints, and `record` when it is done."""

from __future__ import annotations

from typing import TextIO

from iree_replay.drift.contents import (
    Contents,
    DispatchDetail,
    DispatchEntry,
    ScopeEntry,
    ValueEntry,
)
from iree_replay.drift.plural import count
from iree_replay.report import phrases, terminal
from iree_replay.report.text import Screen, clipped, duration, size

_STATISTICS = "type", "min", "max", "mean", "rms", "NaN", "Inf"


def write(contents: Contents, stream: TextIO) -> None:
    screen, side = Screen(stream), contents.environment
    screen.heading(str(side.bundle), _extent(contents), None if not contents.exit_code else "red")
    facts = [("title", contents.title)]
    facts += [("notes" * (not at), line) for at, line in enumerate(contents.notes.splitlines())]
    facts += [
        ("labels", ", ".join(contents.labels)),
        ("made", f"{side.created}, on {side.cpu}, {side.system}"),
        ("device", terminal.describe(side)),
        ("driver", side.driver_version),
        ("runtime", " ".join(["IREE", side.runtime, *side.runtime_flags])),
        ("capture", "; passes: ".join(filter(None, (side.capture, ", ".join(contents.passes))))),
    ]
    for each in contents.programs:
        inside = f": {each.kernels} kernels at {each.sites} sites" * (each.sites is not None)
        facts.append(("program", f"{each.file_name}{inside}"))
    for weights in contents.parameters:
        where = "embedded" if weights.embedded else f"by reference to {weights.path}"
        held = f"{count(weights.count, 'tensor')}, {size(weights.bytes)}"
        facts.append(("weights", f"scope {weights.scope!r}: {held}, {where}"))
    screen.table([fact for fact in facts if fact[1]])
    if contents.scopes:
        screen.heading("Scopes")
        screen.table(list(map(_scope, contents.scopes)), ("", "dispatches", "time", ""))
        screen.more(contents.scope_count - len(contents.scopes), "--all lists all")
    if contents.dispatches:
        screen.heading("Dispatches", "with the statistics of their results")
        rows = [row for each in contents.dispatches for row in _dispatch(each)]
        header = ["id", "in", "kernel", "source", *_STATISTICS]
        used = [at for at in range(len(header)) if any(row[at] for row in rows)]
        screen.table([[row[at] for at in used] for row in rows], [header[at] for at in used])
        screen.more(contents.dispatch_count - len(contents.dispatches), "--all lists all")
    _findings(screen, contents)


def write_brief(contents: Contents, stream: TextIO) -> None:
    screen, side = Screen(stream), contents.environment
    verb = "Prepared" if contents.status == "prepared" else "Recorded"
    screen.heading(
        verb, f"{side.bundle}: {_extent(contents)}", "red" if contents.exit_code else "green"
    )
    screen.line(terminal.describe(side))
    _findings(screen, contents)


def write_detail(detail: DispatchDetail, stream: TextIO) -> None:
    screen, entry = Screen(stream), detail.dispatch
    screen.heading(f"Dispatch {entry.id}", entry.name)
    screen.line(f"{_place(entry)}, site {entry.site}, occurrence {entry.occurrence}")
    if entry.location:
        screen.line(f"{entry.location}  {detail.source_line or ''}", "cyan")
    rows = [
        [f"{role} {at}", *_statistics(value)]
        for role, values in (("operand", entry.operands), ("result", entry.results))
        for at, value in enumerate(values or ())
    ]
    screen.table(rows, ("", *_STATISTICS)) if rows else screen.line("Its tensors were not traced.")
    if entry.scalars:
        screen.line(f"the bits of its scalars: {', '.join(map(str, entry.scalars))}")
    screen.section("Kernel", (detail.ir or "").splitlines())


def _findings(screen: Screen, contents: Contents) -> None:
    if failure := contents.failure:
        screen.heading(failure.status.capitalize(), colour="red")
        screen.line(phrases.failure(failure))
    screen.section("Damage", contents.damage, 5)
    met = "met" if contents.expected_match else "NOT MET"
    terminal.outputs(screen, "Expected outputs", met, contents.expected)
    lines = list(map(phrases.flaky, contents.flaky))
    if contents.tracing_changed_result:
        lines.append("Tracing changes the result; `iree-replay run` looks for the cause.")
    screen.section("Findings", lines)
    terminal.health(screen, contents.health, sides=False)
    screen.section("Limits", contents.limits)


def _extent(contents: Contents) -> str:
    if contents.status == "prepared":
        return f"for {contents.environment.device}, {size(contents.size)}"
    dispatches = count(contents.dispatch_count, "dispatch")
    calls = count(contents.call_count, "call")
    return f"{contents.status}, {calls}, {dispatches}, {size(contents.size)}"


def _place(entry: ScopeEntry | DispatchEntry) -> str:
    what = entry.scope if entry.call is None else f"call {entry.call}"
    return f"context {entry.context} " * bool(entry.context) + what


def _scope(scope: ScopeEntry) -> list[str]:
    text = f"{scope.label}: " * bool(scope.label)
    if scope.call is not None:
        arguments, results = (
            ", ".join(map(_value, each)) for each in (scope.arguments, scope.results)
        )
        text += clipped(f"{scope.function}({arguments})", 100)
        text += f" -> {clipped(results, 60)}" * bool(results)
    if scope.changed_arguments:
        text += f", changes argument {phrases.ids(scope.changed_arguments)}"
    took = "in flight" if scope.seconds is None else duration(scope.seconds)
    return [_place(scope), str(scope.dispatches), "failed" if scope.error else took, text]


def _value(value: ValueEntry) -> str:
    if value.items is not None:
        return f"[{', '.join(map(_value, value.items))}]"
    return value.type if value.value is None else f"{value.type}={value.value}"


def _dispatch(entry: DispatchEntry) -> list[list[str]]:
    start = [str(entry.id), _place(entry), entry.name, entry.location or ""]
    results = entry.results or [ValueEntry("not traced" if entry.results is None else "")]
    return [
        [*(start if not at else [""] * 4), *_statistics(each)] for at, each in enumerate(results)
    ]


def _statistics(value: ValueEntry) -> list[str]:
    s = value.statistics
    if s is None:
        return [value.type] + [""] * 6
    moments = (
        "" if each is None else f"{each:.4g}" for each in (s.minimum, s.maximum, s.mean, s.rms)
    )
    return [value.type, *moments, str(s.nans or ""), str(s.infinities or "")]
