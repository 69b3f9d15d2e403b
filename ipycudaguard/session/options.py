"""How to run one cell."""

from typing import Literal, NamedTuple

ReplayMode = Literal["plain", "trace", "cpu", "sanitizer"]


class Options(NamedTuple):
    inline: bool = False
    checks: bool = True
    blocking: bool = True
    timeout: float | None = None
    lend: bool = False
    fork: bool = True
    memfd: bool = True
