"""Whose code and variables a report speaks of."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Scope:
    """`filename` is the failed cell's. For a script it is None, and any user's file serves."""

    namespace: dict[str, Any]
    filename: str | None
