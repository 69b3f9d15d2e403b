"""What protection says about itself, unasked. Each remark is made once in a kernel."""

from ipycudaguard.report.messages import note
from ipycudaguard.rules.counters import RuleErrors

LONG_CELL_SECONDS = 10.0
_LARGE_SHARE = 0.1


def slow_cell(seconds: float, in_checks: float, waiting: float, inline: bool) -> str | None:
    """`waiting` is the part of `in_checks` that was spent waiting for the GPU."""
    if seconds <= LONG_CELL_SECONDS or in_checks <= seconds * _LARGE_SHARE:
        return None
    # Threads add their times up, which can then exceed the cell's.
    in_checks, waiting = min(in_checks, seconds), min(waiting, seconds)
    way_out = "--no-checks" if inline else "%cudaguard off"
    return note("slow-cell", in_checks=in_checks, seconds=seconds, waiting=waiting, way_out=way_out)


def rule_off(errors: RuleErrors) -> str:
    return note("rule-off", op=errors.op, count=errors.count, reason=errors.text)
