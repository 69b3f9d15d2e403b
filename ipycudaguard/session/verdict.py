"""Whether a replay has failed in the same way as the cell did."""

import re

from ipycudaguard.kernel.failure import Failure
from ipycudaguard.kernel.history import Entry, Source
from ipycudaguard.report import Report
from ipycudaguard.report.model import Verdict

_CHECKED = ("index", "value", "count")
# What PyTorch raises on the CPU for a launch that a check would stop.
_REFUSALS = ("IndexError", "RuntimeError")
_NUMBER = re.compile(r"(?<!\w)-?(?:0x[0-9a-f]+|\d+(?:\.\d+)?(?:e[-+]?\d+)?)\b")


def verdict(failure: Failure, replayed: Report, source: Source) -> Verdict:
    """How the failure of a replay, which ran `source`, compares with the first."""
    if failure.report:
        line, same = failure.report.line, _same_fault(failure.report, replayed)
    elif failure.entry and failure.entry.error:
        line, same = failure.entry.line, _same_error(failure.entry, replayed)
    else:
        return "failed"
    # An edit may have moved the line, so its text counts. Without one, so does its number.
    moved = source.raw == failure.source.raw and line != replayed.line
    elsewhere = moved or failure.source.line(line) != source.line(replayed.line)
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
