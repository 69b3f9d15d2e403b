"""Puts back what running a step again has changed in Python's objects and random streams."""

import contextlib
import io
import operator
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from ipycudaguard.compat import random_streams
from ipycudaguard.diagnose.names import Names
from ipycudaguard.introspection import attributes, is_a

_CONTAINERS = (list, dict, set, deque)


@contextlib.contextmanager
def unchanged(names: Names, namespace: dict[str, Any]) -> Iterator[None]:
    """It covers what the variables reach. The search itself undoes the writes to tensors."""
    with contextlib.ExitStack() as stack:
        reached = {id(one): one for one in (namespace, *_reached(names))}.values()
        stack.enter_context(random_streams.kept(reached))
        for held in reached:
            if kind := next((kind for kind in _CONTAINERS if is_a(held, kind)), None):
                stack.callback(_put_back, kind, held, _contents(kind, held))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield


def _reached(names: Names) -> Iterator[Any]:
    for named in names.all:
        own = attributes(named.value)
        yield from (named.value, own)
        if is_a(named.value, Module):  # Its buffers, and its private lists, have no names.
            yield from own.values()


def _contents(kind: Any, held: Any) -> list[Any]:
    return [*dict.keys(held), *dict.values(held)] if kind is dict else [*kind.__iter__(held)]


def _put_back(kind: Any, held: Any, before: list[Any]) -> None:
    now = _contents(kind, held)
    if len(now) == len(before) and all(map(operator.is_, now, before)):
        return
    if kind is dict:
        entries = dict(zip(before[: len(before) // 2], before[len(before) // 2 :], strict=True))
        for key in held.keys() - entries.keys():
            del held[key]
        held.update(entries)
    else:
        kind.clear(held)
        (set.update if kind is set else kind.extend)(held, before)
