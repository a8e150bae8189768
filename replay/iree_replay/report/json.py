"""Any result as strict JSON."""

from __future__ import annotations

import json
from typing import TextIO

from iree_replay.drift.findings import plain


def write(result: object, stream: TextIO) -> None:
    stream.write(json.dumps(plain(result), allow_nan=False) + "\n")
