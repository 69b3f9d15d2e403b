"""The cells that this kernel has run. Auto-load imports this, so it stays light."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
import sys
import threading
import time
import weakref
from typing import IO, Any, NamedTuple

from ipycudaguard.cell_files import FINISHED, RanCell
from ipycudaguard.compat import random_streams
from ipycudaguard.kernel.options import Options

# A guarded cell is compiled with this in place of its first line.
HEADER = "# %%cudaguard"
_HEADER = re.compile(r"\s*%%cudaguard(?:[ \t\xa0]+(?P<flags>[^\n]*))?\r?(?:\n|$)")
_COMMAND = re.compile(r"^([ \t]*)%(?:cudaguard|(?:re|un)load_ext\s+ipycudaguard)\b.*", re.MULTILINE)
_ABOVE_CODE = re.compile(r"(?:[ \t]*(?:%%.*)?\r?\n)*")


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

    @property
    def lacks_a_sign(self) -> bool:
        """Whether `%cudaguard` stands alone above Python code, where `%%cudaguard` was meant."""
        first, *rest = [line.partition("#")[0].strip() for line in self.raw.strip().split("\n")]
        return first == "%cudaguard" and any(line and line[0] not in "%!" for line in rest)

    @property
    def has_magic(self) -> bool:
        """Whether a cell magic such as `%%time` runs the code, as a file of its own."""
        return self.body.lstrip().startswith("%%")

    @property
    def lines_above_code(self) -> int:
        above = _ABOVE_CODE.match(self.raw)
        return above[0].count("\n") if above else 0

    def line(self, number: int | None) -> str:
        return "".join(self.raw.splitlines()[number - 1 : number]).strip() if number else ""

    def without_commands(self) -> Source:
        """The cell as a worker can run it, with every line in its place."""
        return Source(_COMMAND.sub(r"\1pass", self.raw))


class Restored(NamedTuple):
    """What a cell took from a recovery file. The file stays open, in case it is replaced."""

    file: IO[bytes]
    names: list[str]


class Entry:
    """One cell's run. `number` is the one beside the cell on screen."""

    def __init__(self, raw: str, number: int, cell_id: str | None) -> None:
        self.source, self.number, self.cell_id = Source(raw), number, cell_id
        self.seconds = 0.0
        self.directory: str | None = None
        with contextlib.suppress(FileNotFoundError):  # It was deleted under the kernel.
            self.directory = os.getcwd()
        # The exception's class, its text if that can be had without running its code, and the
        # cell's failed line as the editor numbers it.
        self.error: str | None = None
        self.message: str | None = None
        self.line: int | None = None
        # The file and line that raised it, unless that is in a cell.
        self.raised_at: tuple[str, int] | None = None
        self.rolled_back = False
        # What a replay of the history can be held against: the time at which the cell ended, the
        # random streams at its start and its end, whether its launches were checked, and whether
        # the GPU was seen to have done all its work without a fault.
        self.ended = math.inf
        self.random: dict[str, Any] = {}
        self.random_after: dict[str, Any] = {}
        self.was_checked = self.gpu_was_sound = False
        self.restored: list[Restored] = []
        self._start = time.monotonic()

    @property
    def is_failure(self) -> bool:
        """Whether the user's code failed, and not a `%cudaguard` command."""
        in_command = _COMMAND.match(self.source.line(self.line))
        return self.error is not None and self.source.has_code and not in_command

    def as_it_ran(self) -> RanCell:
        failed_at = 0 if self.rolled_back else (self.line or 0) if self.error else None
        return RanCell(self.number, self.source.raw, failed_at, self.cell_id)

    def roll_back(self) -> None:
        # The code beside a `%cudaguard replay` has run in the kernel, whatever the replay did.
        self.rolled_back = self.source.flags is not None or not self.source.is_command

    def finish(self, error: BaseException | None, namespace: dict[str, Any]) -> None:
        self.seconds, self.ended = time.monotonic() - self._start, time.time()
        if error is None:
            return
        from ipycudaguard.diagnose import exceptions, frames

        self.error, self.message = type(error).__name__, exceptions.plain_text(error)
        trail = [(frame, line) for frame, line, _ in frames.of_error(error)]
        if trail and trail[-1][0].f_globals is not namespace:
            self.raised_at = trail[-1][0].f_code.co_filename, trail[-1][1]
        own = [(frame.f_code, line) for frame, line in trail if frame.f_globals is namespace]
        files = [code.co_filename for code, _ in own if code.co_qualname == "<module>"]
        # Under a cell magic the last of these is the code's. Elsewhere it may be a `%time` line.
        for file in files[-1:] if self.source.has_magic else files[:1]:
            line = [line for code, line in own if code.co_filename == file][-1]
            self.line = _as_in_editor(self.source, file, line)


def _as_in_editor(source: Source, file: str, line: int) -> int | None:
    import linecache

    from ipycudaguard.diagnose import editor

    code = [text.rstrip("\n") for text in linecache.getlines(file)]
    if source.has_magic:
        magic_itself = "run_cell_magic" in "".join(code[line - 1 : line])
        return None if magic_itself else source.lines_above_code + line
    # A guarded cell is compiled with the editor's numbers, and so matches no typed text.
    numbers = editor.typed_lines(code, source.raw.splitlines())
    return numbers[line - 1] if numbers and line <= len(numbers) else line


class Inline(NamedTuple):
    """Code that a cell runs inline. Under another magic it is only a part of the cell."""

    source: Source
    options: Options
    filename: str


class RunningCell:
    """A cell that a front end has sent, for as long as it runs. Each subshell has its own."""

    def __init__(self, entry: Entry, info: object, request: str | None) -> None:
        # IPython's record of the cell, and the id of the message that has asked for it.
        self.entry, self.info, self.request = entry, info, request
        self.thread = threading.get_ident()
        self.inline: Inline | None = None
        # The id of the error that IPython had shown last before this cell could show one.
        self.earlier_error = id(getattr(sys, "last_value", None))
        self.cleanup = contextlib.ExitStack()
        self._older_threads = [weakref.ref(thread) for thread in threading.enumerate()]

    def predates(self, thread: threading.Thread) -> bool:
        """An older thread may be busy with another cell's work."""
        return not any(older() is thread for older in self._older_threads)


class History:
    """The cells that have run, and those that are running."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self.entries: list[Entry] = []
        self.running: dict[int, RunningCell] = {}  # by thread
        # The cell after which the kernel's own CUDA context was found dead.
        self.death: Entry | None = None
        self._streams: dict[str, Any] = {}
        shell.meta[FINISHED] = self.finished

    def note_state(self, ended: Entry | None, begun: Entry | None) -> None:
        """Read what can be known between two cells without waiting for the GPU."""
        streams = random_streams.read()
        # Most cells draw nothing, and then share the last one's record.
        self._streams = {
            n: old if (old := self._streams.get(n)) == s else s for n, s in streams.items()
        }
        if begun:
            begun.random = self._streams
        if ended:
            ended.random_after = self._streams
        if "torch.cuda" in sys.modules and not self.death and len(self.running) == 1:
            from ipycudaguard.diagnose import health

            earlier = (entry for entry in reversed(self.entries) if entry is not begun)
            unknown = list(itertools.takewhile(lambda entry: not entry.gpu_was_sound, earlier))
            for entry in unknown if unknown and health.is_idle() else ():
                entry.gpu_was_sound = True

    def finished(self) -> list[RanCell]:
        running = [cell.entry for cell in list(self.running.values())]
        return [entry.as_it_ran() for entry in self.entries if entry not in running]

    @property
    def cell(self) -> RunningCell | None:
        """The cell that this thread is running. A button's work belongs to none."""
        return self.running.get(threading.get_ident())

    @property
    def entry(self) -> Entry | None:
        return self.cell.entry if self.cell else None

    @property
    def number(self) -> int:
        return self.entry.number if self.entry else int(self._shell.execution_count)
