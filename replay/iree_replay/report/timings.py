"""What `bench` prints: the devices side by side."""

from __future__ import annotations

from typing import TextIO

from iree_replay.drift.timings import Benchmark, Contender, Figure, KernelTimes
from iree_replay.report import phrases
from iree_replay.report.text import Screen, clipped, duration

_CALLS, _KERNELS, _PROBLEMS = 10, 25, 5
_WRONG = {
    None: "",
    "recorded": "; the recording is wrong",
    "replayed": "; this is wrong",
    "both": "; both are wrong",
}
_OVERHEAD = (
    "A time is that of one invocation, without copying its inputs or results. It includes the VM, "
    "allocating the results, submitting the work and waiting for it. A kernel alone pays all that "
    "each time, so small kernels look slower than they are in the program."
)


def write(found: Benchmark, stream: TextIO) -> None:
    screen = Screen(stream)
    method = f"median of {found.repetitions} (± half the interquartile range)"
    screen.heading("Devices", f"{method}, after {found.warmup} to warm up")
    screen.table([[each.device, _described(each)] for each in found.devices])
    usable = {at: each.device for at, each in enumerate(found.devices) if not each.problem}
    if not usable:
        return
    _calls(screen, found, usable)
    _kernels(screen, found, usable)
    screen.section("Not timed", _problems(found, usable), _PROBLEMS)
    screen.section("Notes", [_OVERHEAD, *found.notes])


def _described(device: Contender) -> str:
    if device.problem:
        return f"NOT RUN: {' '.join(device.problem.split())}"
    return device.name + ", a software driver" * device.software


def _calls(screen: Screen, found: Benchmark, usable: dict[int, str]) -> None:
    rows = [
        [
            f"{f'context {each.context} ' * bool(each.context)}call {each.call}",
            clipped(each.function, 40),
            *(_time(each.figures[at]) for at in usable),
        ]
        for each in found.calls[:_CALLS]
    ]
    if rows:
        screen.heading("Calls", "on the untraced build")
        screen.table(rows, ["", "function", *usable.values()])
        screen.more(len(found.calls) - _CALLS)


def _kernels(screen: Screen, found: Benchmark, usable: dict[int, str]) -> None:
    def weight(kernel: KernelTimes) -> tuple[bool, float]:
        wrong = any(kernel.figures[at].status in ("differs", "failed") for at in usable)
        return wrong, max(each.share or 0 for each in kernel.figures)

    rows = [
        [
            str(kernel.dispatch),
            clipped(kernel.name, 60),
            f"{kernel.executions:,}",
            *(cell for at in usable for cell in _cells(kernel, kernel.figures[at])),
        ]
        for kernel in sorted(found.kernels, key=weight, reverse=True)[:_KERNELS]
    ]
    if rows:
        screen.heading("Kernels", "each alone on its recorded inputs, against its recorded results")
        header = (cell for device in usable.values() for cell in (device, "share", "results"))
        screen.table(rows, ["id", "kernel", "runs", *header])
        screen.more(len(found.kernels) - _KERNELS)


def _cells(kernel: KernelTimes, figure: Figure) -> list[str]:
    results: str = figure.status or "-"
    if figure.status == "differs":
        results = f"DIFFERS by {phrases.number(figure.max_abs_error)}{_WRONG[figure.wrong_side]}"
    share = phrases.share(figure.share) if kernel.scope == "execute" else kernel.scope
    return [_time(figure), share, results]


def _time(figure: Figure) -> str:
    if figure.time is None:
        return "FAILED" if figure.status == "failed" else "-"
    return f"{duration(figure.time.median)} ±{figure.time.spread / 2 / figure.time.median:.0%}"


def _problems(found: Benchmark, usable: dict[int, str]) -> list[str]:
    named = [(f"call {each.call}", each.figures) for each in found.calls]
    named += [(each.name, each.figures) for each in found.kernels]
    grouped: dict[tuple[str, str], list[str]] = {}
    for at, device in usable.items():
        for name, figures in named:
            if problem := figures[at].problem:
                grouped.setdefault((device, " ".join(problem.split())), []).append(name)
    return [
        f"{names[0]}{f' and {len(names) - 1:,} more' * (len(names) > 1)} on {device}: {problem}"
        for (device, problem), names in grouped.items()
    ]
