"""What protection says about itself, unasked. Each remark is made once in a kernel."""

from __future__ import annotations

from ipycudaguard.rules.counters import RuleErrors

LONG_CELL_SECONDS = 10.0
_LARGE_SHARE = 0.1


def slow_cell(seconds: float, in_checks: float, waiting: float, inline: bool) -> str | None:
    """`waiting` is the part of `in_checks` that was spent waiting for the GPU."""
    if seconds <= LONG_CELL_SECONDS or in_checks <= seconds * _LARGE_SHARE:
        return None
    # Threads add their times up, which can then exceed the cell's.
    in_checks, waiting = min(in_checks, seconds), min(waiting, seconds)
    way_out = "`--no-checks`" if inline else "`%cudaguard off`"
    return (
        f"ipycudaguard's checks took up to {in_checks:.1f} s of this cell's {seconds:.1f} s. Of "
        f"that, {waiting:.1f} s was waiting for GPU work that the cell may have had to wait for "
        f"anyway. {way_out} turns the checks off."
    )


def rule_off(errors: RuleErrors) -> str:
    return (
        f"ipycudaguard no longer checks `{errors.op}`, because its check failed {errors.count} "
        f"times ({errors.text}). The launches themselves ran as usual."
    )
