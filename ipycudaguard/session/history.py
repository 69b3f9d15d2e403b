"""The cells that this kernel has run. Auto-load imports this, so it stays light."""

import re
import threading
import time
from typing import Any

_HEADER = re.compile(r"\s*%%cudaguard(?:[ \t]+(?P<flags>[^\n]*))?\r?(?:\n|$)")
_COMMAND = re.compile(r"^([ \t]*)%cudaguard\b.*", re.MULTILINE)


class Source:
    """A cell's text, split at its `%%cudaguard` line. `flags` is None if it has none."""

    def __init__(self, raw: str) -> None:
        header = _HEADER.match(raw)
        self.raw = raw
        self.flags = header and (header["flags"] or "")
        self.body = raw[header.end() :] if header else raw
        self.offset = raw[: len(raw) - len(self.body)].count("\n")
        # The body's leading blank lines, which IPython strips.
        self.blank = self.body[: len(self.body) - len(self.body.lstrip())].count("\n")

    @property
    def is_command(self) -> bool:
        """Whether the cell speaks to the guard, and so must not be put under it."""
        return bool(_COMMAND.search(self.raw))

    @property
    def has_code(self) -> bool:
        """Whether the cell holds anything but `%cudaguard` commands."""
        return bool(_COMMAND.sub("", self.body).strip())

    def without_commands(self) -> "Source":
        """The cell as a worker can run it, with every line in its place."""
        return Source(_COMMAND.sub(r"\1pass", self.raw))


class Entry:
    """One cell's run."""

    def __init__(self, raw: str, number: int, cell_id: str | None) -> None:
        self.source, self.number, self.cell_id = Source(raw), number, cell_id
        self.seconds = 0.0
        self.error: str | None = None
        # The failed line, counted from the start of the body.
        self.line: int | None = None
        self.rolled_back = False
        self._start = time.monotonic()

    def finish(self, error: BaseException | None) -> None:
        self.seconds = time.monotonic() - self._start
        if error is not None:
            self.error = type(error).__name__

    def locate(self, line: int) -> None:
        """Take the line from a traceback, where IPython has dropped a plain cell's blank lines."""
        source = self.source
        self.line = line + source.blank if source.flags is None else line - source.offset


class RunningCell:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        # These may be busy with an earlier cell's work, so their faults are not placed in this one.
        self.older_threads = set(threading.enumerate())


def failed_line(error: BaseException, namespace: dict[str, Any]) -> int | None:
    """The innermost line that an error passed through in the cell which it ended."""
    filename, line, entry = None, None, error.__traceback__
    while entry:
        code = entry.tb_frame.f_code
        if entry.tb_frame.f_globals is namespace and code.co_name == "<module>":
            filename = code.co_filename
        if code.co_filename == filename:
            line = entry.tb_lineno
        entry = entry.tb_next
    return line
