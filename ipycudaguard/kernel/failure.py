"""A failure's identity and its state. Every replay, verdict and button refers to one of these."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ipycudaguard.kernel.history import Entry, History, Source
from ipycudaguard.kernel.options import Options
from ipycudaguard.report import Report
from ipycudaguard.report.model import State

# Older reports have turned into their static form, so nothing of them can change.
_MOST_WATCHERS = 64


@dataclass(eq=False)
class Failure:
    """One failed run of a cell. `entry` is None if this kernel has no record of that run."""

    source: Source
    number: int
    options: Options
    entry: Entry | None
    # The random streams that the cell started from, and a digest of its variables.
    random: dict[str, object] = field(default_factory=dict)
    digest: int | None = None
    # Each report that has been shown: the cell's own, if it had one, and then its replays'.
    reports: list[Report] = field(default_factory=list)
    # What its Keep button says whenever none of its work is held.
    why_no_work: str = "None of this cell's work is held."
    # What `keep` has adopted, in words.
    kept: str | None = None

    @property
    def report(self) -> Report | None:
        """The report that the cell itself ended with."""
        return next((report for report in self.reports[:1] if not report.replay), None)

    def settle(self, state: State, kept: str | None = None) -> None:
        """The variables' state has changed, and every report must say so."""
        self.kept = kept
        for report in self.reports:
            report.state, report.kept = state, kept


class FailureLog:
    """This kernel's failures. One that had no report gets its record when it is first asked for."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._by_entry: dict[Entry, Failure] = {}
        self._watchers: deque[Callable[[], None]] = deque(maxlen=_MOST_WATCHERS)

    def new(self, source: Source, options: Options) -> Failure:
        """The record that the running cell gets if it fails."""
        return Failure(source, self._history.number, options, self._history.entry)

    def add(self, failure: Failure, entry: Entry | None) -> None:
        if entry:
            self._by_entry.setdefault(entry, failure)

    def of(self, entry: Entry, options: Options) -> Failure:
        self.add(Failure(entry.source, entry.number, options, entry), entry)
        return self._by_entry[entry]

    def latest(self, options: Options, number: int | None = None) -> Failure | None:
        failed = (entry for entry in reversed(self._history.entries) if entry.is_failure)
        entry = next((entry for entry in failed if number in (None, entry.number)), None)
        return self.of(entry, options) if entry else None

    def has_run_again(self, failure: Failure) -> bool:
        cell_id = failure.entry and failure.entry.cell_id
        runs = (e for e in reversed(self._history.entries) if cell_id and e.cell_id == cell_id)
        return next(runs, failure.entry) is not failure.entry

    def watch(self, callback: Callable[[], None]) -> None:
        """Call back whenever the state of a failure may have changed."""
        self._watchers.append(callback)

    def notify(self) -> None:
        for callback in list(self._watchers):
            callback()
