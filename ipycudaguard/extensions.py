"""What the user has registered through `extend`. It travels to the worker as a setting."""

from collections.abc import Callable
from typing import Any, Literal

Kind = Literal["rule", "hint", "reducer"]
Table = dict[str, Callable[..., Any]]

_tables: dict[Kind, Table] = {}
# The code that wraps kernels listens here, since a new rule means another kernel to wrap.
on_new_rules: list[Callable[[], None]] = []


def registered(kind: Kind) -> Table:
    """Rules are keyed by their op, reducers by their class, and hints by their own name."""
    return _tables.get(kind, {})


def everything() -> dict[Kind, Table]:
    return {kind: dict(table) for kind, table in _tables.items()}


def replace(tables: dict[Kind, Table]) -> None:
    rules = registered("rule")
    _tables.clear()
    _tables.update({kind: dict(table) for kind, table in tables.items()})
    for listener in on_new_rules if registered("rule") != rules else ():
        listener()


def add(kind: Kind, key: str, function: Callable[..., Any]) -> None:
    if not callable(function):
        raise TypeError(f"a {kind} is a function, not {type(function).__name__}")
    replace({**_tables, kind: {**registered(kind), key: function}})
