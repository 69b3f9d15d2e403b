"""What the kernel asks of a worker, and what it gets back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from ipycudaguard.report import Report
from ipycudaguard.state.decode import Parcel
from ipycudaguard.state.settings import thaw
from ipycudaguard.state.watch import MISSING, Path

# A first run, or one of the replays.
Mode = Literal["run", "plain", "trace", "cpu", "sanitizer"]


@dataclass
class Cell:
    """Python source, padded so that its line numbers are the editor's."""

    source: str
    filename: str
    number: int
    interactivity: str
    awaits: bool
    # In a replay of the history, a cell that raised before may raise again.
    may_raise: bool = False


@dataclass
class Bindings:
    """Where a parcel's values belong. Each field holds positions in `Parcel.values`."""

    variables: dict[str, int] = field(default_factory=dict)
    # None deletes.
    slots: dict[Path, int | None] = field(default_factory=dict)
    settings: dict[str, int] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)

    def slot_values(self, values: list[Any]) -> dict[Path, Any]:
        return {path: MISSING if at is None else values[at] for path, at in self.slots.items()}

    def setting_values(self, values: list[Any]) -> dict[str, Any]:
        return {name: thaw(values[at]) for name, at in self.settings.items()}


@dataclass
class Job:
    cells: list[Cell]
    mode: Mode
    checks: bool
    # The kernel shell's traits and traceback style.
    shell: dict[str, Any]
    parcel: Parcel = field(default_factory=Parcel)
    bindings: Bindings = field(default_factory=Bindings)
    differing: set[Path] = field(default_factory=set)
    stop_before: int | None = None
    # Whether the cells start from an empty namespace, as the kernel's history did.
    from_nothing: bool = False

    @property
    def commits(self) -> bool:
        """The other replays only look, so nothing comes back from them."""
        return self.mode in ("run", "plain") and not self.from_nothing


@dataclass
class Outcome:
    """How a cell ended, and all that it changed."""

    ending: Literal["ok", "error", "fault", "unloaded"]
    report: Report | None = None
    parcel: Parcel | None = None
    bindings: Bindings = field(default_factory=Bindings)
    early: dict[str, Any] = field(default_factory=dict)
    imports: list[str] = field(default_factory=list)
    # Positions in the parcel's values.
    results: list[int] = field(default_factory=list)
    error: int | None = None
    traceback: list[str] = field(default_factory=list)
    # Output that a plain cell shows after its traceback, such as figures.
    epilogue: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    replaced: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # What could not come back, which matters only if the work is committed.
    losses: list[str] = field(default_factory=list)
    # Why the state could not be loaded, or the changes could not be packed.
    problem: str | None = None
    failed_launch: int | None = None
    used_cuda: bool = False
    reusable: bool = True
