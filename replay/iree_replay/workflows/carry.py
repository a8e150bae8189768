"""Giving a repeated call its arguments.

Where the recording passed one call's result to the next, the repetition passes its own result,
so that state such as a KV cache drifts as it would in the application. The link is found by
content, which also follows a value that went through the host.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from iree_replay.bundle.frames import digest_of
from iree_replay.bundle.reader import BundleReader, Scope
from iree_replay.bundle.records import Begin, Digest, End, Stored, TensorRef, tensors_in
from iree_replay.runtime import transfer
from iree_replay.runtime.devices import Device
from iree_replay.runtime.transfer import Native
from iree_replay.values.tensor import Tensor


@dataclass(frozen=True)
class _Held:
    device: Device
    native: Native
    # Its contents when it was put aside. The program may have changed them since.
    digest: Digest


class Carry:
    def __init__(self, source: BundleReader, scopes: Iterable[Scope]) -> None:
        self._source = source
        self._uses = collections.Counter(
            ref.digest for scope in scopes for ref in tensors_in(scope.begin.arguments)
        )
        self._fresh: set[Digest] = set()
        self._held: dict[Digest, _Held] = {}

    def arguments(self, device: Device, begin: Begin) -> list[Native]:
        natives: list[Native] = []
        taken: set[Digest] = set()
        for position, stored in enumerate(begin.arguments):
            first = begin.aliases[position] if position < len(begin.aliases) else position
            if 0 <= first < position and isinstance(stored, TensorRef):
                self._uses[stored.digest] -= 1
                natives.append(transfer.upload(device, self._source.value(stored), natives[first]))
            else:
                natives.append(self._argument(device, stored, taken))
        return natives

    def note(
        self,
        device: Device,
        recorded: Scope,
        arguments: Sequence[Native],
        before: Sequence[Stored],
        results: Sequence[Native],
        end: End,
    ) -> None:
        """Puts aside what a later call is recorded as taking."""
        if recorded.end is None:
            return
        theirs = {change.argument: change.value for change in recorded.end.changes}
        ours = {change.argument: change.value for change in end.changes}
        for at, (native, stored) in enumerate(
            zip(arguments, recorded.begin.arguments, strict=True)
        ):
            if at in theirs and at in ours:
                self._hold(device, native, theirs[at], ours[at], produced=True)
            elif at not in theirs and at not in ours:
                self._hold(device, native, stored, before[at], produced=False)
        for native, stored, own in zip(results, recorded.end.results, end.results, strict=False):
            self._hold(device, native, stored, own, produced=True)

    def _hold(
        self, device: Device, native: Native, stored: Stored, own: Stored, produced: bool
    ) -> None:
        if isinstance(stored, tuple) and isinstance(own, tuple):
            for items in zip(transfer.unpack(native), stored, own, strict=False):
                self._hold(device, *items, produced)
        elif isinstance(stored, TensorRef) and isinstance(own, TensorRef):
            # Zeros, and bytes that came from outside before, are no evidence of a link.
            unlinked = produced and (stored.all_zero or stored.digest in self._fresh)
            if self._uses[stored.digest] > 0 and not (unlinked and own.digest != stored.digest):
                self._held[stored.digest] = _Held(device, native, own.digest)

    def _argument(self, device: Device, stored: Stored, taken: set[Digest]) -> Native:
        if isinstance(stored, tuple):
            return transfer.pack([self._argument(device, item, taken) for item in stored])
        if not isinstance(stored, TensorRef):
            return transfer.upload(device, stored)
        self._uses[stored.digest] -= 1
        take = self._held.get if self._uses[stored.digest] > 0 else self._held.pop
        held = take(stored.digest, None)
        own = transfer.download(held.device, held.native) if held else None
        if (
            held is None
            or not isinstance(own, Tensor)
            or own.data.size != stored.element.byte_length(stored.size)
            or digest_of(own.data) != held.digest
        ):
            self._fresh.add(stored.digest)
            return transfer.upload(device, self._source.tensor(stored))
        # Two arguments share a buffer only if they did when they were recorded.
        reuse = held.device is device and stored.digest not in taken
        reuse = reuse and "vm.buffer" not in (own.container, stored.container)
        taken.add(stored.digest)
        tensor = Tensor(stored.element, stored.shape, own.data, stored.container)
        return transfer.upload(device, tensor, held.native if reuse else None)
