"""The keys of the trace operations in a traced binary: what the compiler tells the sink."""

from __future__ import annotations

import functools
import re
from typing import Literal, NamedTuple, TypeAlias, cast, get_args

from iree_replay.bundle.records import Digest

TraceKind: TypeAlias = Literal[
    # The numbers are those of values; there is one tensor for each.
    "constants",
    "values",
    # The number is a site's position. `uses` brings its operands as it is about to read them.
    "uses",
    # These follow a site's dispatch: with nothing, with its results, or with its results and
    # then its scalars. `checked` is `dispatch` at a site that also has `uses`. `results` may
    # stand for several sites.
    "skipped",
    "results",
    "dispatch",
    "checked",
]

PREFIX = "iree-replay/"
SCALARS_PER_CARRIER = 8
_KEY = re.compile(
    rf"{PREFIX}(\w+)/({'|'.join(get_args(TraceKind))})/(\d{{1,9}}(?:,\d{{1,9}})*)"
    r"(?:/(\d{1,4})of(\d{1,4}))?"
)


class TraceKey(NamedTuple):
    # Tells linked modules apart.
    token: str
    kind: TraceKind
    numbers: tuple[int, ...]
    # Its tensors may be split over several trace operations, which count from 1.
    part: int = 1
    parts: int = 1

    def __str__(self) -> str:
        part = f"/{self.part}of{self.parts}" * (self.parts > 1)
        return f"{PREFIX}{self.token}/{self.kind}/{','.join(map(str, self.numbers))}{part}"


def token_of(flow: Digest) -> str:
    return flow.hex()[:12]


@functools.lru_cache(maxsize=1 << 16)
def parse_key(key: str) -> TraceKey | None:
    """None for a trace of IREE's or of the program's own."""
    match = _KEY.fullmatch(key)
    if match is None:
        return None
    numbers, part = tuple(map(int, match[3].split(","))), (int(match[4] or 1), int(match[5] or 1))
    return TraceKey(match[1], cast(TraceKind, match[2]), numbers, *part)
