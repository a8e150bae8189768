"""Opening a file as a bundle: its preamble, and its index, read or rebuilt by a scan."""

from __future__ import annotations

import os
import stat
import struct
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from iree_replay.bundle import frames
from iree_replay.bundle.frames import FrameFile, Head, Kind
from iree_replay.errors import DamagedBundleError, UsageError

_ROW = struct.Struct("<QB32s")
TRAILER_KEY = struct.Struct("<QQ16x")

_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the bundle with `git lfs pull`",
    b"IRRP": "a capture of IREE's own --device_replay_output; play it with iree-run-replay",
    b"PK\x03\x04": "a zip archive or a compiled .vmfb; unzip it, or use `iree-replay record`",
    b"ML\xefR": "MLIR bytecode; make a bundle of it with `iree-replay record`",
    b"\x93NUMPY": "a NumPy array; give it to `iree-replay record` with --input=@FILE",
    b"IRPA": "a parameter archive; give it with --parameters",
    b"\x1f\x8b": "compressed with gzip; decompress it first",
}
_OTHER_SUFFIXES = {
    ".vmfb": "a compiled IREE module (.vmfb); make a bundle of it with `iree-replay record`",
    ".mlir": "an MLIR program; make a bundle of it with `iree-replay record`",
    ".ireereplay": _OTHER_FILES[b"IRRP"],
}


@dataclass
class Index:
    """Where the frames are. `end` is where a writer could go on."""

    rows: bytearray = field(default_factory=bytearray)
    end: int = frames.PREAMBLE_SIZE
    sealed: bool = False
    gaps: list[range] = field(default_factory=list)

    @property
    def holes(self) -> list[range]:
        """The gaps that frames follow. Unlike a torn tail, they may hide any record."""
        return [gap for gap in self.gaps if gap.start < self.end]

    def add(self, offset: int, kind: int, key: bytes) -> None:
        self.rows += _ROW.pack(offset, kind, key)


def is_bundle(start: bytes) -> bool:
    return start.startswith(frames.MAGIC)


def open_frames(path: Path, *, salvage: bool = False) -> FrameFile:
    """With `salvage`, takes a damaged preamble if its version or its checksum is format 1's."""
    try:
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise UsageError(f"cannot read the bundle {path}: {error.strerror}") from None
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise UsageError(f"{path} is not a regular file; give one .ireebundle file")
        _check_preamble(path, os.pread(descriptor, 512, 0), salvage)
    except OSError as error:
        os.close(descriptor)
        raise UsageError(f"cannot read the bundle {path}: {error.strerror}") from None
    except BaseException:
        os.close(descriptor)
        raise
    return FrameFile(descriptor)


def _check_preamble(path: Path, start: bytes, salvage: bool) -> None:
    found = start[: frames.PREAMBLE_SIZE]
    if found == frames.preamble():
        return
    version = int.from_bytes(found[len(frames.MAGIC) :][:4], "little")
    if found == frames.preamble(version):
        raise UsageError(
            f"{path} is in bundle format {version}, and this iree-replay reads format "
            f"{frames.FORMAT_VERSION}; upgrade iree-replay"
        )
    if not start:
        raise UsageError(f"{path} is an empty file, not a bundle")
    if b"IREEBUNDLE" in found or frames.preamble().startswith(found) or start[24:28] == b"\xf7IRF":
        if salvage and (version == frames.FORMAT_VERSION or found[-4:] == frames.preamble()[-4:]):
            return
        raise DamagedBundleError(
            f"the start of {path} is cut off or damaged; copy it again, in binary mode"
        )
    known = [what for magic, what in _OTHER_FILES.items() if start.startswith(magic)]
    if b"module.fb" in start or start[8:12] == b"IREE":
        known.insert(0, _OTHER_SUFFIXES[".vmfb"])
    what = known[0] if known else _OTHER_SUFFIXES.get(path.suffix.lower())
    raise UsageError(f"{path} is not a bundle" + (f": it is {what}" if what else ""))


def read_index(file: FrameFile) -> Index:
    try:
        return stored_index(file)
    except DamagedBundleError:
        return scan_index(file)


def stored_index(file: FrameFile) -> Index:
    trailer = file.head(file.size - frames.HEAD_SIZE)
    start, count = TRAILER_KEY.unpack(trailer.key)
    if trailer.kind != Kind.TRAILER or count * frames.HEAD_SIZE > file.size:
        raise DamagedBundleError("the file has no index")
    index, offset = Index(end=start, sealed=True), start
    while offset < trailer.offset and len(index.rows) < count * _ROW.size:
        head = file.head(offset)
        if head.kind != Kind.INDEX:
            break
        index.rows += file.payload(head).data
        offset = head.end
    if offset != trailer.offset or len(index.rows) != count * _ROW.size:
        raise DamagedBundleError("the index has another length than it declares")
    offsets = np.frombuffer(index.rows, frames.ROW)["offset"]
    if np.any(offsets[1:] <= offsets[:-1]) or np.any(offsets >= start):
        raise DamagedBundleError("the index is out of order")
    return index


def scan_index(file: FrameFile) -> Index:
    """Rebuilds the index from the frames' heads. A blob counts once its last chunk is seen."""
    index, first = Index(), None
    for head in file.scan():
        if not isinstance(head, Head):
            index.gaps.append(head)
            first = None
        elif head.kind == Kind.BLOB:
            _, total, start = frames.BLOB_KEY.unpack(head.key)
            first = head if start == 0 else first
            if first is not None and start + head.length == total:
                index.add(first.offset, first.kind, first.key)
                index.end, first = head.end, None
        elif head.kind not in (Kind.INDEX, Kind.TRAILER):
            index.add(head.offset, head.kind, head.key)
            index.end, first = head.end, None
    return index
