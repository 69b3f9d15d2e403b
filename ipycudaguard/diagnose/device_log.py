"""The worker's raw output: what to show live, and what to fold into the report."""

import functools
import re
from collections import Counter, deque

from ipycudaguard.diagnose import asserts
from ipycudaguard.diagnose.exceptions import sticky_meaning
from ipycudaguard.report import Assert, Report
from ipycudaguard.report.messages import REPLAY_CPU, REPLAY_TRACE, hint, note

_MOST_ASSERTS = 20
_MOST_LINES = 60
_MOST_COLUMNS = 500
_MAP_LINE = re.compile(
    r"[0-9a-f]{8,16}-[0-9a-f]{8,16} [r-][w-][x-][ps] [0-9a-f]{8,} |=+ Memory map: =+"
)
_FOLDED = re.compile(r"ssertion|[r-][w-][x-][ps] [0-9a-f]{8}|= Memory map")
# How a driver's line can begin. Only such a beginning waits for the rest of its line.
_OPENING = re.compile(r"(/|\.\./|[A-Za-z]:[/\\])\S*(:\d+:.*)?|(unknown:|<frozen |\[CUDA_KERNEL).*")
_FATAL_MESSAGE = re.compile(
    r"double free|free\(\): |malloc\(\): |realloc\(\): |munmap_chunk|malloc_consolidate|corrupted "
    r"|\*\*\* .* \*\*\*|terminate called|what\(\): |Assertion .* failed|Fatal |HSA_STATUS_ERROR"
    r"|Memory access fault by GPU|LLVM ERROR|OMP: Error|Check failed|panicked at|Cuda failure"
)
# How C++ tells of an exception that nothing caught, as in a destructor or in NCCL's watchdog.
_UNCAUGHT = re.compile(r"what\(\): .{0,500}?((?:CUDA|HIP) error: [\w -]{1,200})")
_parse = functools.lru_cache(maxsize=64)(asserts.parse)


class DeviceLog:
    def __init__(self) -> None:
        self._asserts: Counter[tuple[str, str, str]] = Counter()
        self._other_asserts = 0
        self._details: dict[str, str] = {}
        self._map_lines = 0
        self._uncaught = ""
        self._tail: deque[str] = deque(maxlen=_MOST_LINES)
        self._lines = 0
        self._partial: dict[str, str] = {}  # each stream's unfinished line
        self._shown: dict[str, int] = {}  # and how much of it has been shown

    def feed(self, text: str, stream: str) -> str:
        """Take the next piece of "stdout" or "stderr", and return what to show of it now."""
        shown = self._shown.get(stream, 0)
        whole, newline, partial = (self._partial.get(stream, "") + text).rpartition("\n")
        live = ""
        if newline:
            live, shown = self._lines_of(whole, stream)[shown:], 0
        hold = len(partial) < asserts.LONGEST_LINE and _OPENING.fullmatch(partial, shown)
        if not hold:
            live += partial[shown:]
            partial = partial[-asserts.LONGEST_LINE :]
            shown = len(partial)
        self._partial[stream], self._shown[stream] = partial, shown
        return live

    def close(self) -> str:
        """Whatever was still held back."""
        rest = ""
        for stream, partial in self._partial.items():
            if partial:
                rest += self._lines_of(partial, stream)[self._shown[stream] :].removesuffix("\n")
        self._partial.clear()
        self._shown.clear()
        return rest

    def _lines_of(self, text: str, stream: str) -> str:
        if uncaught := _UNCAUGHT.search(text):
            self._uncaught = uncaught[1]
        if _FOLDED.search(text):
            text = "".join(map(self._fold, text.split("\n")))
        else:
            text += "\n"
        if stream == "stderr":
            self._lines += text.count("\n")
            lines = text.rsplit("\n", _MOST_LINES + 1)[-_MOST_LINES - 1 : -1]
            self._tail.extend(line.rstrip().rpartition("\r")[2][-_MOST_COLUMNS:] for line in lines)
        return text

    def _fold(self, line: str) -> str:
        if _MAP_LINE.match(line):
            self._map_lines += 1
            return ""
        head, end = line[: -asserts.LONGEST_LINE], line[-asserts.LONGEST_LINE :]
        found = _parse(asserts.without_thread(end)) if "ssertion" in end else None
        if found is None:
            return line + "\n"
        key = (found.file[-_MOST_COLUMNS:], found.function, found.condition)
        if key in self._asserts or len(self._asserts) < _MOST_ASSERTS:
            # A detail line comes on stdout, beside the same thread's ordinary line on stderr.
            self._asserts[key] += found.detail is None
            if found.detail:
                self._details[found.condition] = found.detail
        else:
            self._other_asserts += 1
        return head + found.before + "\n" if head or found.before else ""

    @property
    def asserts(self) -> list[Assert]:
        found = []
        for (file, function, condition), count in self._asserts.items():
            said = (asserts.meaning(condition), self._details.get(condition))
            meaning = ": ".join(filter(None, said)) or None
            found.append(Assert(file, function, condition, max(count, 1), meaning))
        return found

    @property
    def fatal_message(self) -> str | None:
        """What the C library or a native library said as it gave up."""
        lines = [*self._tail, self._partial.get("stderr", "")[-_MOST_COLUMNS:]]
        said = [line.strip() for line in lines[-20:] if _FATAL_MESSAGE.search(line)]
        return "\n".join(list(dict.fromkeys(said))[-3:]) or None

    def annotate(self, report: Report) -> None:
        report.asserts = self.asserts or report.asserts
        lines = list(self._tail)
        if self._lines > len(lines):
            lines.insert(0, f"[{self._lines - len(lines)} earlier lines left out]")
        if self._map_lines:
            lines.append(f"[{self._map_lines} lines of a memory map left out]")
        if self._other_asserts:
            lines.append(f"[{self._other_asserts} lines of further asserts left out]")
        report.log = "\n".join(lines)
        aborted = (report.kind, report.signal) == ("crash", "SIGABRT")
        if aborted and (meaning := sticky_meaning(self._uncaught)):
            report.kind, report.headline, report.message = "device", meaning, self._uncaught
            report.notes.append(note("aborted-by-context"))
        if report.kind in ("device", "crash"):
            report.message = report.message or self.fatal_message
        if report.kind == "device":
            _explain_assert(report)


def _explain_assert(report: Report) -> None:
    first = next(iter(report.asserts), None)
    if first and first.meaning:
        report.headline = first.meaning
    elif first:
        kernel = "A kernel" if first.function in ("", "unknown") else f"`{first.function[:80]}`"
        report.headline = f"{kernel} failed its assert `{first.condition[:200]}` on the GPU"
    beyond_replay = report.state == "elsewhere" or report.rank is not None
    if report.hints or report.replay or report.trace or beyond_replay:
        return
    if first and asserts.is_compiled(first.condition):
        report.hints.append(hint("compiled", REPLAY_CPU))
    elif first is None or first.meaning is None:
        report.hints.append(hint("unknown-kernel", REPLAY_TRACE))
