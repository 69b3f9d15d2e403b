"""What the kernel asks of the template and of a worker, and their replies."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ipycudaguard.cell_files import RanCell
from ipycudaguard.diagnose.exceptions import Shortage
from ipycudaguard.kernel.cells import Cell
from ipycudaguard.protocol.inquiry import Packed
from ipycudaguard.protocol.request import Request
from ipycudaguard.protocol.to_kernel import Bindings, Output
from ipycudaguard.report import Report
from ipycudaguard.state.graph.payload import Payload
from ipycudaguard.state.modules.comparison import Question, Summaries
from ipycudaguard.state.modules.places import Path

# A first run, or one of the replays.
Mode = Literal["run", "plain", "trace", "cpu", "sanitizer", "nan"]
# The label of a cell's exception in a payload. No variable can have this name.
ERROR_LABEL = "the error"
# A worker that has no memory left even for a reply writes this to its crash file, and exits.
NO_MEMORY = "out of host memory"


class ShellIdentity(NamedTuple):
    """What libraries see of the kernel's shell at import, when they choose their kind of output."""

    class_name: str
    config_sections: list[str]
    has_kernel: bool


class Descriptors(NamedTuple):
    """A worker's files. They follow `StartWorker` on the template's socket."""

    channel: int
    stdout: int
    stderr: int
    crash: int
    # The bytes of tensors and arrays: those that leave the kernel, and those that enter it.
    outbound: int
    inbound: int


@dataclass
class StartWorker(Request[None]):
    early: dict[str, Any]
    modules: list[str]
    environment: dict[str, str]
    shell: ShellIdentity
    # A command to start a fresh interpreter under, which may be empty. None means fork.
    launcher: list[str] | None


class Reap(Request[int | None]):
    """The template kills its worker, and replies with the exit status if it has one."""


class Hello(Request[int]):
    """A new worker replies with its process id."""


@dataclass
class WarmUp(Request[None]):
    modules: list[str]
    # The cards on which the kernel has a context.
    devices: list[int]


@dataclass
class CompareModules(Request[Summaries]):
    early: dict[str, Any]
    question: Question


@dataclass
class UseCards(Request[None]):
    """The worker starts the driver on these cards, whatever its environment says."""

    visible: str


class ShellOptions(NamedTuple):
    traits: dict[str, Any]
    xmode: str
    future_flags: int
    cell_numbers: dict[str, int]
    formats: list[str]
    finished: list[RanCell]


class Restore(NamedTuple):
    """Variables to take from a recovery file, whose index the kernel has read and checked."""

    path: str
    payload: Payload
    facts: dict[str, Any]
    names: list[str]


@dataclass
class PastCell(Cell):
    """A cell of the kernel's history, with what a worker needs to run it as it ran."""

    directory: str | None = None
    restores: list[Restore] = field(default_factory=list)
    # The class of the exception that ended the cell before, and so may end it again.
    raised: str | None = None
    # False if the GPU was seen to work after this cell.
    is_suspect: bool = True
    # Whether a bad launch was stopped the first time too, so that catching its error did no harm.
    was_checked: bool = False
    ended: float = math.inf
    random: dict[str, Any] = field(default_factory=dict)
    random_after: dict[str, Any] = field(default_factory=dict)
    keeps_going: bool = False


@dataclass
class Outcome:
    """How a cell ended, and all that it changed."""

    ending: Literal["ok", "error", "fault", "unloaded"]
    report: Report | None = None
    payload: Payload | None = None
    bindings: Bindings = field(default_factory=Bindings)
    early: dict[str, Any] = field(default_factory=dict)
    imports: list[str] = field(default_factory=list)
    # Positions in the payload's values.
    results: list[int] = field(default_factory=list)
    error: int | None = None
    traceback: list[str] = field(default_factory=list)
    # Output that a plain cell shows after its traceback, such as figures.
    epilogue: list[Output] = field(default_factory=list)
    replaced: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # What could not come back, which matters only if the work is committed.
    losses: list[str] = field(default_factory=list)
    # Why the state could not be loaded, or the changes could not be packed.
    problem: str | None = None
    shortage: Shortage | None = None
    # The features that the worker had to do without, each with the reason.
    unavailable: dict[str, str] = field(default_factory=dict)
    failed_launch: int | None = None
    interrupted: bool = False
    inquiry: Packed | None = None
    # The report of an error that PyTorch has raised, after which the cell's work is committed.
    error_report: Report | None = None
    # In a replay of the history: the statements that raised, how the cells have departed from
    # their first runs, and what a recovery file lacked.
    passed_over: list[str] = field(default_factory=list)
    drift: list[str] = field(default_factory=list)
    not_restored: dict[str, str] = field(default_factory=dict)
    # The device storages that the cell has let go of.
    freed: list[int] = field(default_factory=list)
    # Whether the payload leaves out all that is on the GPU.
    host_only: bool = False
    used_cuda: bool = False
    reusable: bool = True


@dataclass
class Snapshot(Request[None]):
    """The worker sends the cell's work so far. Its new objects have indexes below `next_index`."""

    outcome: Outcome
    steps: int
    next_index: int


@dataclass
class SnapshotFailed(Request[None]):
    reason: str


@dataclass
class DeviceFailed(Request[None]):
    """The worker sends this before it packs anything in a dead context, which may crash it."""

    outcome: Outcome


class CachedBlock(NamedTuple):
    """`digest` is that of the kernel's bytes, if the worker may have them from an earlier cell."""

    key: int
    digest: int | None


@dataclass
class KeepBlocks(Request[None]):
    """The worker frees every block of its cache but these."""

    keys: list[int]


@dataclass
class Job(Request[Outcome]):
    cells: list[Cell]
    mode: Mode
    checks: bool
    shell: ShellOptions
    log_level: int
    payload: Payload = field(default_factory=Payload)
    bindings: Bindings = field(default_factory=Bindings)
    differing: set[Path] = field(default_factory=set)
    # The libraries' modules whose state the cell may change.
    reached: list[str] = field(default_factory=list)
    # The tokens of the worker's objects that the kernel still has stand-ins for.
    residents: list[str] = field(default_factory=list)
    # By index, the host blocks that the worker may keep, and the keys of all that it should have.
    cached: dict[int, CachedBlock] = field(default_factory=dict)
    cache_keys: list[int] = field(default_factory=list)
    # The objects that nothing else in the kernel holds, so that the cell may free its copies.
    exclusive: list[int] = field(default_factory=list)
    save_every: float | None = None
    # What the kernel holds on the cards, and how much of that only the guard makes it hold.
    kernels_bytes: int = 0
    overhead: int = 0
    # Whether the kernel has freed its own copies on the cards for this cell.
    lent: bool = False
    nan: bool = False
    stop_before: int | None = None
    # Whether the cells start from an empty namespace, as the kernel's history did.
    from_nothing: bool = False
    # Whether the cell's work comes back. Otherwise the user's files must stay as they are too.
    commits: bool = True
    # A private folder, which goes when the job ends. Child processes leave their reports in it.
    folder: str = ""

    @property
    def running_op(self) -> str:
        """The file in which a trace notes the running op, for the kernel to read after a crash."""
        return f"{self.folder}/running-op"


class Piece(NamedTuple):
    """The bytes from `start` to `end` of a storage of this `size`."""

    key: int
    size: int
    start: int
    end: int


@dataclass
class Refill(Request[None]):
    """The pieces lie one after another at the start of the outbound file."""

    pieces: list[Piece]
