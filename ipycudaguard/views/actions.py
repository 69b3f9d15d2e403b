"""What the widget's buttons ask of the session."""

from collections.abc import Callable
from typing import Literal, Protocol

from ipycudaguard.kernel.options import ReplayMode

Action = Literal["replay", "keep", "scan", "free"]


class Actions(Protocol):
    """The things that can still be done about one failure. All are called on the main thread."""

    @property
    def number(self) -> int:
        """The failed cell's, which a typed command needs once another cell has failed."""

    def held(self) -> list[str]:
        """A sentence for each failed cell whose work is held now."""

    def why_not(self, action: Action) -> str | None:
        """None if `action` can act now, else the reason to show."""

    def replay(self, mode: ReplayMode) -> None:
        """Run the replay, printing and displaying as a cell would."""

    def keep(self) -> str:
        """Adopt the work so far, or refuse. Returns a sentence to show."""

    def scan(self) -> str:
        """Read the dataset, and add the bad rows to the report. Returns a sentence, or ""."""

    def free(self) -> str:
        """Give back the GPU's memory that no variable holds. Returns what to show."""

    def watch(self, callback: Callable[[], None]) -> None:
        """Call back whenever the answers of `why_not` may have changed."""
