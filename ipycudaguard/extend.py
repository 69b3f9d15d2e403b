"""Add a rule, a hint or a reducer of your own. Each applies in the kernel and in the worker.

Registering again under the same op, name or class replaces the earlier one, so a cell can be rerun.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from ipycudaguard import extensions
from ipycudaguard.introspection import qualified
from ipycudaguard.report import Hint
from ipycudaguard.rules import launch
from ipycudaguard.rules import rule as rows
from ipycudaguard.rules.requirement import Requirement

__all__ = ["Hint", "hint", "indexes", "reducer", "rule", "within"]

F = TypeVar("F", bound=Callable[..., Any])


def rule(op: str) -> Callable[[F], F]:
    """Check each launch of `op`, which is written as "namespace::name".

    The function gets the op's arguments in order, and returns what `indexes` or `within` gives.
    Join several with `+`.
    """
    if not isinstance(op, str) or "::" not in op:
        raise TypeError(f'rule() takes the name of an op, as in "mylib::lookup", not {op!r}')
    op = op.strip().removesuffix(".default")
    if launch.find_op(op) is None:
        raise ValueError(f"PyTorch has no op {op!r}. Define or load it before its rule.")
    if any(target.name == op and target.rule.covers_inner for target in launch.targets()):
        raise ValueError(f"{op} has a rule of ipycudaguard's own.")
    return _registering("rule", op)


def indexes(argument: str, index: Tensor, table: Tensor, dim: int = 0) -> list[Requirement]:
    """Require that `index`, the op's `argument`, holds places along `dim` of `table`."""
    # PyTorch's own ops refuse narrow integers on the host, but the user's kernel may take them.
    wide = index if index.dtype in rows.INDEX_TYPES else index.long()
    return rows.indexes(argument, wide, table, dim)


def within(argument: str, values: Tensor, low: float, high: float) -> list[Requirement]:
    """Require that `values`, the op's `argument`, lie from `low` to `high`, ends included."""
    headline = f"Value {{value}} in {{name}} is outside the range of `{{op}}`, {low} to {high}"
    return [Requirement(argument, values, low, high, headline, "value")]


def hint(function: F) -> F:
    """Call `function(report, arguments)` when a check stops a launch. It returns a Hint or None.

    `arguments` holds the op's arguments by name.
    """
    return _registering("hint", getattr(function, "__qualname__", repr(function)))(function)


def reducer(cls: type) -> Callable[[F], F]:
    """Move objects of `cls` and its subclasses by what the function returns, as `__reduce__`."""
    if not isinstance(cls, type):
        raise TypeError(f"reducer() takes a class, not {cls!r}")
    return _registering("reducer", qualified(cls))


def _registering(kind: extensions.Kind, key: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        extensions.add(kind, key, function)
        return function

    return register
