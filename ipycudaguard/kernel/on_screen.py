"""Finds the failed run that a front end shows under its Replay button."""

from typing import NamedTuple

from ipycudaguard.kernel.history import Entry


class OnScreen(NamedTuple):
    """What a front end knows of the failure under its button. It may know none of it."""

    cell_id: str | None
    raw: str
    number: int | None = None
    error: str | None = None


def find_run(shown: OnScreen, entries: list[Entry], typed: list[str]) -> Entry | None:
    """The failed run that a cell's output shows, if it happened in this kernel.

    `typed` is IPython's own history, which also has the cells from before we were loaded.
    """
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
