"""`devices`: listing them, and checking each element type. All of it runs in child processes."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from iree_replay.drift.findings import SCHEMA
from iree_replay.drift.inventory import DeviceEntry, Inventory, TypeCheck
from iree_replay.errors import Error, UsageError, WriteError
from iree_replay.options import Description, Keeping, Running
from iree_replay.workflows import jobs
from iree_replay.workflows.batch import run_each
from iree_replay.workflows.child import ChildDiedError, OnStep, Supervisor

# Every type that a buffer view can have. Those of a group are compiled together.
GROUPS = (
    ("i1", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "cf64"),
    ("f8E5M2", "f8E4M3FN", "f8E5M2FNUZ", "f8E4M3FNUZ", "f8E8M0FNU"),
    ("i2", "i4"),
    ("f64", "cf128"),
)
TYPES = tuple(name for group in GROUPS for name in group)


@dataclass(frozen=True)
class Keep:
    folder: Path
    force: bool

    def path(self, device: str, type_: str) -> Path:
        name = re.sub(r"[^\w-]+", "-", device, flags=re.ASCII)
        return self.folder / f"{name}-{type_}.ireebundle"


def list_devices(uris: Sequence[str], running: Running) -> Inventory:
    """All devices, or only `uris`, each of which must then be usable."""
    with Supervisor(running.timeout) as supervisor:
        if uris:
            wanted = list(dict.fromkeys(uris))
            return Inventory(SCHEMA, supervisor.run("device_job:describe", wanted, running))
        drivers = supervisor.run("device_job:drivers")
        found = run_each(supervisor, "device_job:prober", drivers, running)
    devices: list[DeviceEntry] = []
    for driver, entries in zip(drivers, found, strict=True):
        if isinstance(entries, ChildDiedError):
            entries = [DeviceEntry(driver, driver, problem=f"when it was probed, {entries}")]
        devices += entries
    return Inventory(SCHEMA, sorted(devices, key=lambda each: each.problem is not None))


def check_devices(
    listed: Inventory, running: Running, keep: Keep | None = None, on_step: OnStep | None = None
) -> Inventory:
    uris = [each.device for each in listed.devices if each.problem is None]
    if keep is not None:
        _check_keep(keep, uris)
    checks: list[TypeCheck] = []
    with Supervisor(running.timeout, on_step) as supervisor:
        for uri in uris:
            own = dataclasses.replace(running, device=uri)
            for check, seed in _check_types(supervisor, own):
                if keep is not None and check.status in ("wrong", "failed"):
                    check = _kept(supervisor, check, seed, own, keep, on_step)
                checks.append(check)
    return Inventory(SCHEMA, listed.devices, checks)


def _check_types(supervisor: Supervisor, running: Running) -> list[tuple[TypeCheck, int]]:
    """Each type's check, with the seed of the inputs that it went wrong on."""
    # If it dies as a group is built, the type that causes it shows when they are built one by one.
    for groups in (GROUPS, ()):
        try:
            found = run_each(supervisor, "device_job:type_checker", TYPES, running, groups)
            break
        except ChildDiedError as died:
            found = [died] * len(TYPES)
    return [
        (TypeCheck(running.device, name, "failed", str(each)), 0)
        if isinstance(each, ChildDiedError)
        else each
        for name, each in zip(TYPES, found, strict=True)
    ]


def _check_keep(keep: Keep, uris: Sequence[str]) -> None:
    if os.path.lexists(keep.folder) and not keep.folder.is_dir():
        raise UsageError(f"{keep.folder} is not a folder; give --keep a folder")
    if not keep.folder.absolute().parent.is_dir():
        raise UsageError(f"cannot write {keep.folder}: there is no folder {keep.folder.parent}")
    for path in (keep.path(uri, name) for uri in uris for name in TYPES):
        if os.path.lexists(path) and not keep.force:
            raise UsageError(f"{path} already exists; give --force to overwrite it")


def _kept(
    supervisor: Supervisor,
    check: TypeCheck,
    seed: int,
    running: Running,
    keep: Keep,
    on_step: OnStep | None,
) -> TypeCheck:
    path = keep.path(check.device, check.type)
    try:
        keep.folder.mkdir(exist_ok=True)
    except OSError as error:
        raise WriteError(f"cannot create {keep.folder}: {error.strerror}") from None
    keeping = Keeping(
        description=Description(f"{check.type} on {check.device}", check.detail or ""),
        unbuffered=True,
        force=keep.force,
    )
    try:
        invocation, running = supervisor.run("device_job:invocation", check.type, seed, running)
        again = jobs.record(path, invocation, running, keeping, on_step).contents.exit_code
    except Error as error:
        return dataclasses.replace(check, detail=f"{check.detail}; it is not kept: {error}")
    detail = f"{check.detail}{'; it did not happen again as it was recorded' * (not again)}"
    return dataclasses.replace(check, detail=detail, bundle=str(path))
