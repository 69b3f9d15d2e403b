"""Tells the user where a cell depends on what no copy can carry, since each process has its own.

That is the `hash()` of a string and with it the order of a set, the addresses of objects, and the
functions that are registered with the interpreter.
"""

import functools
import os
import re
import sys
import types
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import psutil

from ipycudaguard.introspection import defining_module, is_a
from ipycudaguard.report.messages import note
from ipycudaguard.state import callees, order
from ipycudaguard.state.graph.table import ObjectTable
from ipycudaguard.state.reach import mentions

# Each module, and the names of which code must use one to register a function with it.
_REGISTRIES = {
    "atexit": {"register"},
    "codecs": {"register", "register_error"},
    "signal": {"SIGUSR1"},
}
_SETS, _WEAK_MODULES = (set, frozenset), ("weakref", "_weakrefset")
_LOWEST_ADDRESS = 1 << 22
_MOST_SETS, _MOST_ITEMS = 2000, 20


@functools.cache
def fixed_seed() -> str | None:
    """The seed that this process started with. Many notebooks set it later, to no effect."""
    seed = psutil.Process().environ().get("PYTHONHASHSEED", "")
    return seed if seed.isdigit() else None


def of_code(table: ObjectTable, cell: types.CodeType, source: str) -> list[str]:
    """Looks at the cell and the functions that it can call. `table` has what it reaches."""
    classes = [cls for cls, _ in table.reducers.values()]
    functions = (value for value in table.objects.values() if type(value) is types.FunctionType)
    starts = [*classes, *functions, *table.variables.values()]
    own, libraries = callees.of_cell(starts, mentions(cell).attributes)
    said: list[str] = []
    for outer, scope in [(cell, table.namespace), *((f.__code__, f.__globals__) for f in own)]:
        for code in callees.codes(outer):
            names, who = set(code.co_names), code.co_qualname.partition(".<")[0]
            who = "The cell" if who[0] == "<" else f"`{who}`"
            if "hash" in names & mentions(code).read and not ("hash" in scope or fixed_seed()):
                said.append(note("string-hash", who=who))
            if names & {"_base", "_is_view"} and _has_views(table):
                said.append(note("view-base", who=who))
            if outer is cell:
                modules = (m for m, calls in _REGISTRIES.items() if m in names and calls & names)
                said += [note("own-registry", module=module) for module in modules]
            elif "getpid" in names:  # Only a function can give both processes' answers.
                said.append(note("own-pid", who=who))
    if not fixed_seed():
        said += _of_hashing(own, libraries, source, table.resolver.specials["shell"])
    said += [note("set-order", path=path) for path in _sets_in_order(table, 0, source, own)]
    return list(dict.fromkeys(said + _of_deletions(table, cell)))


def of_new_sets(table: ObjectTable, first: int, source: str) -> list[str]:
    """A set that the cell has gone through will have another order in the next cell."""
    return [note("set-order/made", path=p) for p in _sets_in_order(table, first, source, [])[:1]]


def _of_hashing(own: list[Any], libraries: list[Any], source: str, shell: Any) -> Iterator[str]:
    """Code that both processes may run, and that would give a string two different numbers."""
    for function in own:
        for made in _uses(function).new_sets[:1]:
            yield note("set-order/new", who=f"`{function.__qualname__}`", made=made)
    typed = getattr(shell.history_manager, "input_hist_parsed", [])
    for made in order.uses(source).new_sets:
        # In one cell alone, the order is one that a restart could have given as well.
        if any(made in text for text in typed if "cudaguard" not in text and text not in source):
            yield note("set-order/new", who="The cell", made=made)
    for start in libraries:
        for function in callees.in_library(start, "hash"):
            if _uses(function).has_buckets:
                yield note("string-hash", who=f"`{function.__module__}.{function.__qualname__}`")
        # Libraries often drop duplicates through a set. They rely on its order only to number it.
        for function in callees.in_library(start, "enumerate"):
            found = _uses(function) if "set" in function.__code__.co_names else order.uses("")
            for made in filter(found.numbered.__contains__, found.new_sets):
                who = f"`{function.__module__}.{function.__qualname__}`"
                yield note("set-order/new", who=who, made=made)


def _of_deletions(table: ObjectTable, cell: types.CodeType) -> list[str]:
    """The table holds each copy until the cell ends, and a weak reference would show that."""
    held = table.variables.values()
    if not any(value is weakref or defining_module(value) in _WEAK_MODULES for value in held):
        return []
    found, namespace = mentions(cell), table.namespace
    rebound = {name for name in found.stored if weakref.getweakrefcount(namespace.get(name))}
    names = (found.deleted & namespace.keys()) | rebound
    return [note("stays-alive", name=name) for name in sorted(names)]


def _has_views(table: ObjectTable) -> bool:
    if not (torch := sys.modules.get("torch")):
        return False
    from ipycudaguard.compat.references import base_of

    return any(is_a(v, torch.Tensor) and base_of(v) is not None for v in table.objects.values())


def of_numbers(table: ObjectTable, variables: Mapping[str, Any]) -> list[str]:
    """Call it once `table` has the objects that leave this process with the variables."""
    said: list[str] = []
    for name, value in variables.items():
        if type(value) is dict and len(value) <= _MOST_ITEMS:
            value = list(value.values())
        items = value[:_MOST_ITEMS] if type(value) in (list, tuple) else [value]
        meanings = (_meaning(table, name, item) for item in items if type(item) is int)
        if what := next(filter(None, meanings), None):
            said.append(note("own-number", name=name, what=what))
    return said


def _meaning(table: ObjectTable, name: str, number: int) -> str | None:
    # A process id is small enough to equal a count by chance.
    if "pid" in name.lower() and number == os.getpid():
        return "`os.getpid()`"
    if number < _LOWEST_ADDRESS or number % 8:
        return None
    if number in table.indexes or number in map(id, table.namespace.values()):
        return "the `id()` of an object"
    blocks = map(table.memory, table.owners)
    is_inside = any(0 <= number - block.address < block.size for block in blocks)
    return "the address of a tensor or an array" if is_inside else None


def _sets_in_order(table: ObjectTable, first: int, source: str, own: list[Any]) -> list[str]:
    """For each variable, a set from this index on that code goes through in an order of its own."""
    sets = (i for i, value in table.objects.items() if type(value) in _SETS and len(value) > 1)
    found, used = dict[str, str](), set[str | None]()
    seen = Counter[str]()
    for index in (i for i in sets if i >= first):
        # The limit is for each variable, so that one with many sets hides no other's.
        seen[root := table.root(index)] += 1
        if root in found or seen[root] > _MOST_SETS:
            continue
        used = used or {None}.union(order.uses(source).names, *(_uses(f).names for f in own))
        # The last attribute and the keys after it are the names by which code would take the set.
        path = table.path(index)
        names = set(re.findall(r"\w+", re.split(r"\.(?=\w+(?:\[|$))", path)[-1]))
        # An attribute's parent is a `__dict__`, and that one's parent is the instance.
        parents: dict[Any, Any] = table.parents
        owner = type(table.objects.get(parents.get(parents[index], -1)))
        methods = (method for name in names for method in callees.in_library(owner, name))
        is_used = names & used or any(names & _uses(method).numbered for method in methods)
        if is_used and _order_differs(table.objects[index]):
            found[root] = f"`{path}`"
    return sorted(found.values())


def _order_differs(members: Any) -> bool:
    """With equal hashes, the order still depends on how the set came to be."""
    return _hash_differs(next(iter(members))) or list(set(list(members))) != list(members)  # noqa: C414


def _hash_differs(member: Any) -> bool:
    if type(member) is tuple:
        return any(map(_hash_differs, member))
    cls: Any = type(member)
    if cls.__hash__ is object.__hash__:  # It goes by its address.
        return member is not None
    return not (isinstance(member, (int, float)) or fixed_seed())


def _uses(function: types.FunctionType) -> order.Uses:
    return order.uses(callees.source_of(function.__code__))
