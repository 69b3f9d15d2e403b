"""A failure's identity and its state. Every replay, verdict and button refers to one of these."""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ipycudaguard.kernel.history import Entry, History, Source
from ipycudaguard.kernel.options import Options
from ipycudaguard.report import Report
from ipycudaguard.report.model import State, Verdict

# Older reports have turned into their static form, so nothing of them can change.
_MOST_WATCHERS = 64
_CHECKED = ("index", "value", "count")
# What PyTorch raises on the CPU for a launch that a check would stop.
_REFUSALS = ("IndexError", "RuntimeError")
_NUMBER = re.compile(r"(?<!\w)-?(?:0x[0-9a-f]+|\d+(?:\.\d+)?(?:e[-+]?\d+)?)\b")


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

    def verdict(self, replayed: Report, source: Source) -> Verdict:
        """How the failure of a replay, which ran `source`, compares with this one."""
        if self.report:
            line, same = self.report.line, _same_fault(self.report, replayed)
        elif self.entry and self.entry.error:
            line, same = self.entry.line, _same_error(self.entry, replayed)
        else:
            return "failed"
        # An edit may have moved the line, so its text counts. Without one, so does its number.
        moved = source.raw == self.source.raw and line != replayed.line
        elsewhere = moved or self.source.line(line) != source.line(replayed.line)
        return "reproduced" if same and not (line and elsewhere) else "a different failure"


def _gist(summary: str) -> str:
    """An error's first line, without the sizes and addresses that vary from run to run."""
    return _NUMBER.sub("#", summary.partition("\n")[0][:200]).strip(": ")


def _same_error(entry: Entry, replayed: Report) -> bool:
    if replayed.kind == "error" and entry.message is None:
        return replayed.headline.partition(":")[0] == entry.error
    if replayed.kind in ("mismatch", "setup"):
        return _gist(entry.message or "") == _gist(replayed.message or "")
    if replayed.kind == "error":
        return _gist(f"{entry.error}: {entry.message}") == _gist(replayed.headline)
    # A replay checks the CPU's ops too, so it stops the launch that PyTorch had refused.
    if replayed.kind not in _CHECKED or entry.error not in _REFUSALS or not replayed.stack:
        return False
    # A mode, as a replay on the CPU has, leaves PyTorch's function at another of its lines.
    if entry.raised_at is None:
        return replayed.stack[-1].user
    return entry.raised_at[0] in (frame.file for frame in replayed.stack[-2:])


def _same_fault(before: Report, after: Report) -> bool:
    if before.kind in ("crash", "device") and after.kind in _CHECKED:
        return True  # The first run had no checks, or its kernel was compiled.
    if before.kind != after.kind or before.signal != after.signal:
        return False
    if before.kind in ("device", "mismatch", "setup"):
        return _gist(before.message or "") == _gist(after.message or "")
    one, other = before.offender, after.offender
    values = not (one and other) or (one.seen, one.bad_count) == (other.seen, other.bad_count)
    return values and before.op == after.op


class OnScreen(NamedTuple):
    """What a front end knows of the failure under its button. It may know none of it."""

    cell_id: str | None
    raw: str
    number: int | None = None
    error: str | None = None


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

    def find_run(self, shown: OnScreen, typed: list[str]) -> Entry | None:
        """The failed run that a cell's output shows, if it happened in this kernel.

        `typed` is IPython's own history, which also has the cells from before we were loaded.
        """
        entries = self._history.entries
        if shown.number and shown.number < (entries[0].number if entries else len(typed)):
            if typed[shown.number : shown.number + 1] != [shown.raw.rstrip("\n")]:
                return None
            entry = Entry(shown.raw, shown.number, None)
            entry.error, _, entry.message = (shown.error or "").partition(": ")
            return entry
        for entry in reversed(entries):
            same_id = shown.cell_id is not None and entry.cell_id == shown.cell_id
            # Cutting and pasting a cell gives it a new id, and keeps its output.
            if shown.number in (None, entry.number) and (same_id or entry.source.raw == shown.raw):
                return entry if entry.error else None
        return None

    def watch(self, callback: Callable[[], None]) -> None:
        """Call back whenever the state of a failure may have changed."""
        self._watchers.append(callback)

    def notify(self) -> None:
        for callback in list(self._watchers):
            callback()
