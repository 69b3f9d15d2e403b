"""Reads source code for the places where the order of a set, or a string's hash, can show."""

import ast
import functools
from typing import NamedTuple

# What these give does not depend on the order of a set that they are given, or are a method of.
_ORDER_FREE_CALLS = frozenset("all any bool frozenset isinstance len max min set sorted".split())
_ORDER_FREE_METHODS = frozenset(
    """add clear copy difference difference_update discard intersection intersection_update
    isdisjoint issubset issuperset keys remove symmetric_difference union update""".split()
)
# These give what lies in a container, and so lead on to its sets.
_OPENING_METHODS = frozenset({"get", "setdefault"})


class Uses(NamedTuple):
    # The variables, attributes and keys that are used in any way in which order can show.
    names: frozenset[str | None]
    # The text of each expression that makes a set and lists its items at once.
    new_sets: list[str]
    # The names and the new sets whose items get numbers, as from `enumerate` or `list(x).index`.
    numbered: frozenset[str | None]
    # Whether the code cuts a hash down to a range, as one does to choose a bucket or a seed.
    has_buckets: bool


@functools.lru_cache(maxsize=1024)
def uses(source: str) -> Uses:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        nodes = []
    # What an attribute or an item is taken from is not gone through, unless it is a new list.
    owners = (node.value for node in nodes if isinstance(node, (ast.Attribute, ast.Subscript)))
    indexed = [owner for owner in owners if _listed_parts(owner)]
    harmless = {part for node in nodes for part in _order_free_parts(node)}.difference(indexed)
    nodes = [node for node in nodes if node not in harmless]
    loads = (node for node in nodes if not isinstance(getattr(node, "ctx", None), ast.Store))
    listed = (part for node in nodes for part in _listed_parts(node) if part not in harmless)
    assigned = {ast.unparse(n.targets[0]): n.value for n in nodes if isinstance(n, ast.Assign)}
    numbered: list[ast.AST] = [*indexed, *(node for node in nodes if _calls(node, "enumerate"))]
    for node in numbered:  # The list grows by what each of its items is made from.
        parts = [*_listed_parts(node), assigned.pop(ast.unparse(node), None)]
        numbered += filter(None, parts)
    cut = (n.left for n in nodes if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Mod))
    return Uses(
        frozenset(map(_last_name, loads)),
        [ast.unparse(p) for p in listed if isinstance(p, ast.SetComp) or _calls(p, "set")],
        frozenset(_last_name(node) or ast.unparse(node) for node in numbered),
        any(_calls(part, "hash") for left in cut for part in ast.walk(left)),
    )


def _calls(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == name


def _listed_parts(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Call(func=ast.Name("enumerate" | "list" | "tuple" | "zip")):
            return node.args
        case ast.ListComp():
            return [loop.iter for loop in node.generators]
    return []


def _order_free_parts(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.Call(func=ast.Name(name)) if name in _ORDER_FREE_CALLS:
            made = (arg for arg in node.args if isinstance(arg, (ast.GeneratorExp, ast.ListComp)))
            return [*node.args, *(loop.iter for arg in made for loop in arg.generators)]
        case ast.Call(func=ast.Attribute(value, name)) if name in _ORDER_FREE_METHODS:
            return [value, *node.args]
        case ast.SetComp():
            return [loop.iter for loop in node.generators]
        case ast.AugAssign(value=value) | ast.Subscript(value=value) | ast.If(test=value):
            return [value]
        case ast.Attribute(value, name) if name not in ("items", "values", "pop"):
            return [value]
    return []


def _last_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(slice=ast.Constant(str(key))):
            return key
        case ast.Call(ast.Attribute(attr=name), [ast.Constant(str(key)), *_]):
            return key if name in _OPENING_METHODS else None
        case ast.Call(ast.Attribute(value, name)) if name in _OPENING_METHODS:
            return _last_name(value)
        case ast.Subscript(value=value):
            return _last_name(value)
    return None
