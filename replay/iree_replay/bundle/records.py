"""The records of format 1, named as in `formats/bundle.md`. Field names are the stored keys."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from iree_replay.options import Capture, Description
from iree_replay.values.elements import ElementType
from iree_replay.values.signature import Signature, TensorType
from iree_replay.values.tensor import MAX_RANK, Container, Opaque, Scalar, type_name

Digest: TypeAlias = bytes
Variant: TypeAlias = Literal["untraced", "traced", "poisoned"]
Stage: TypeAlias = Literal["init", "execute", "deinit"]
Status: TypeAlias = Literal["complete", "failed", "crashed", "timeout", "interrupted", "cut"]


class Pass(NamedTuple):
    """One execution of all calls: which build ran, and which repetition it was."""

    variant: Variant
    repeat: int = 0

    def __str__(self) -> str:
        return f"{self.variant}, run {self.repeat + 1}" if self.repeat else self.variant


UNTRACED, TRACED, POISONED = Pass("untraced"), Pass("traced"), Pass("poisoned")


@dataclass(frozen=True, slots=True)
class Unmasked:
    """A tensor in brief, without the huge values of a mask, which would drown the others."""

    minimum: float
    maximum: float
    rms: float
    sketch: bytes


@dataclass(frozen=True, slots=True)
class Statistics:
    """A tensor in brief. All but the counts describe its finite elements only."""

    minimum: float = 0.0
    maximum: float = 0.0
    nans: int = 0
    infinities: int = 0
    first_nan: int | None = None
    first_infinity: int | None = None
    mean: float | None = None
    rms: float | None = None
    sketch: bytes = b""
    unmasked: Unmasked | None = None


@dataclass(frozen=True, slots=True)
class TensorRef:
    """A tensor by the hash of its bytes. Unless `kept`, the bytes were never stored."""

    element: ElementType
    shape: tuple[int, ...]
    digest: Digest
    statistics: Statistics
    kept: bool = True
    container: Container = "view"

    def __post_init__(self) -> None:
        if len(self.shape) > MAX_RANK or min(self.shape, default=0) < 0:
            raise ValueError("a tensor's shape is past the limits")
        if math.prod(filter(None, self.shape)) >= 1 << 56 or not self.element.bits:
            raise ValueError("a tensor's size is past the limits")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> str:
        return type_name(self.element, self.shape)

    @property
    def all_zero(self) -> bool:
        stats = self.statistics
        return self.size > 0 and not (
            stats.minimum or stats.maximum or stats.nans or stats.infinities
        )


Stored: TypeAlias = "TensorRef | Scalar | Opaque | tuple[Stored, ...] | None"


def leaves(values: tuple[Stored, ...], path: str = "") -> Iterator[tuple[str, Stored]]:
    """Everything in nested lists, with its path, such as `1[0]`. An empty list is a leaf."""
    for position, value in enumerate(values):
        here = f"{path}[{position}]" if path else str(position)
        if isinstance(value, tuple) and value:
            yield from leaves(value, here)
        else:
            yield here, value


def tensors_in(values: tuple[Stored, ...]) -> Iterator[TensorRef]:
    return (value for _, value in leaves(values) if isinstance(value, TensorRef))


@dataclass(frozen=True)
class Environment:
    """The machine and software of a run. Holds no host name, user name or variable."""

    iree_replay: str = ""
    iree_runtime: str = ""
    python: str = ""
    system: str = ""
    machine: str = ""
    cpu: str = ""


@dataclass(frozen=True)
class DeviceInfo:
    uri: str
    name: str = ""
    driver_version: str = ""
    software: bool = False


@dataclass(frozen=True)
class Header:
    TAG: ClassVar[str] = "header"
    created: str
    environment: Environment
    capture: Capture = field(default_factory=Capture)
    description: Description = field(default_factory=Description)
    runtime_flags: tuple[str, ...] = ()
    unbuffered: bool = False
    prepared_for: str | None = None


@dataclass(frozen=True)
class Kernel:
    """One entry point of a `flow.executable`, with what bears on its rounding error."""

    name: str
    ir: str
    operations: tuple[str, ...] = ()
    # The narrowest float that it computes in, and the narrowest that it sums in.
    precision: ElementType | None = None
    accumulator: ElementType | None = None
    # The elements that one result element sums over, counting static dimensions only.
    reduction: int = 0
    dynamic_reduction: bool = False


@dataclass(frozen=True)
class Operand:
    """A tensor that a dispatch reads or writes. Equal `value`s hold the same bytes."""

    type: TensorType
    value: int
    constant: bool = False


@dataclass(frozen=True)
class Site:
    """One `flow.dispatch` in the program."""

    kernel: int
    location: str
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]
    # How many numbers it takes: its workload, then its scalar arguments.
    scalars: int = 0
    # Sites with the same block run equally often, in the order of the outline.
    block: int = 0
    # The function that it stands in. Empty in an initializer.
    function: str = ""
    # The argument of `function`, and its axis, behind each dynamic dimension that it sums over.
    summed: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class Function:
    signature: Signature
    # The arguments that the program declares it writes.
    writes: tuple[int, ...] = ()
    # For each result and then each of `writes`, a bit for each site's result that may feed it.
    lineage: tuple[bytes | None, ...] = ()


@dataclass(frozen=True)
class Outline:
    """What a program's flow IR says, for readers that have no compiler."""

    kernels: tuple[Kernel, ...] = ()
    sites: tuple[Site, ...] = ()
    functions: tuple[Function, ...] = ()
    # The scope and key of each parameter that it loads.
    parameters: tuple[tuple[str, ...], ...] = ()
    has_undefined: bool = False
    devices: int = 1

    def __post_init__(self) -> None:
        if not all(0 <= site.kernel < len(self.kernels) for site in self.sites):
            raise ValueError("a site names a kernel that does not exist")


@dataclass(frozen=True)
class Binary:
    variant: Variant
    digest: Digest


@dataclass(frozen=True)
class Program:
    """One VM module and all that is known of how it was made."""

    TAG: ClassVar[str] = "program"
    id: int
    name: str
    backend: str
    binaries: tuple[Binary, ...] = ()
    file_name: str = ""
    source: Digest | None = None
    flow: Digest | None = None
    outline: Digest | None = None
    # The user's flags, and those that were added to select the target.
    flags: tuple[str, ...] = ()
    target_flags: tuple[str, ...] = ()
    compiler: str = ""
    # Whether the user named the compiler, so that its version does not identify it.
    custom_compiler: bool = False
    # What a CPU must be and have to run the binaries.
    machine: str = ""
    cpu_features: tuple[str, ...] = ()


@dataclass(frozen=True)
class Parameter:
    """One named weight: the hash of its bytes, or the pattern that it repeats."""

    key: str
    length: int
    digest: Digest | None = None
    splat: bytes = b""
    offset: int = 0


@dataclass(frozen=True)
class Parameters:
    """The weights from one file, or from memory. Unless `embedded`, they stay at `path`."""

    TAG: ClassVar[str] = "parameters"
    id: int
    scope: str
    entries: tuple[Parameter, ...]
    path: str | None = None
    embedded: bool = True


@dataclass(frozen=True)
class Context:
    TAG: ClassVar[str] = "context"
    id: int
    device: DeviceInfo
    unreplayable: str | None = None


@dataclass(frozen=True)
class Threshold:
    element: ElementType
    atol: float


@dataclass(frozen=True)
class Expectation:
    """What a call should give: its results, then optionally its arguments afterwards."""

    TAG: ClassVar[str] = "expectation"
    context: int
    call: int
    values: tuple[Stored, ...]
    thresholds: tuple[Threshold, ...] = ()
    rtol: float = 1e-5


@dataclass(frozen=True)
class Note:
    """Something that was not recorded, and why. `incomplete` if calls may be missing."""

    TAG: ClassVar[str] = "note"
    text: str
    incomplete: bool = False


@dataclass(frozen=True)
class Ending:
    TAG: ClassVar[str] = "ending"
    status: Status
    message: str = ""


Metadata: TypeAlias = Header | Program | Parameters | Context | Expectation | Note | Ending


@dataclass(frozen=True)
class Begin:
    """Opens a scope: the modules that an `init` registers, or the call that is about to run."""

    programs: tuple[int, ...] = ()
    parameters: tuple[int, ...] = ()
    module: str = ""
    function: str = ""
    arguments: tuple[Stored, ...] = ()
    # For each argument, the first argument that shares its buffer. Empty if none do.
    aliases: tuple[int, ...] = ()
    label: str = ""


@dataclass(frozen=True)
class Change:
    argument: int
    value: Stored


@dataclass(frozen=True)
class End:
    """Closes a scope. A scope without one was in flight when the recording stopped."""

    seconds: float
    results: tuple[Stored, ...] = ()
    changes: tuple[Change, ...] = ()
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Dispatch:
    """One execution of a site. `operands` and `results` are None where they were not traced."""

    site: int
    program: int | None = None
    # The site's position in its program's outline. Without a program, `name` is all there is.
    position: int = 0
    name: str = ""
    operands: tuple[TensorRef, ...] | None = None
    results: tuple[TensorRef, ...] | None = None
    scalars: tuple[int, ...] = ()
    # Operands whose bytes here are not those that their producer left.
    altered: tuple[int, ...] = ()
