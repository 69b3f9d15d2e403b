"""What the code around a fault computes, as far as that can be told without running any of it."""

import ast
import operator
from typing import Any

from torch import Tensor

from ipycudaguard.compat import bare
from ipycudaguard.diagnose.frames import FrameCopy
from ipycudaguard.diagnose.syntax import around, evaluate, tree
from ipycudaguard.introspection import is_a, is_exactly

_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


def number(node: ast.AST, place: FrameCopy) -> float | None:
    """The value of simple arithmetic on numbers, of a tensor's size, or of a list's length."""
    match node:
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            one, other = number(left, place), number(right, place)
            return None if one is None or other is None else _ARITHMETIC[type(op)](one, other)
        case ast.UnaryOp(ast.USub(), inner):
            return None if (value := number(inner, place)) is None else -value
        case ast.Call(ast.Name("len"), [inner]):
            held = evaluate(inner, place)
            return (
                len(held)
                if is_exactly(held, list, tuple, dict, set)
                else (shape(inner, place) or [None])[0]
            )
        case ast.Call(ast.Attribute(inner, "size"), [axis]) | ast.Subscript(
            ast.Attribute(inner, "shape"), axis
        ):
            sizes, at = shape(inner, place), number(axis, place)
            return (
                sizes[int(at)]
                if sizes and at is not None and -len(sizes) <= at < len(sizes)
                else None
            )
    found = evaluate(node, place)
    return found if is_exactly(found, int, float) else None


def shape(node: ast.AST, place: FrameCopy) -> tuple[int, ...] | None:
    """The shape of a tensor that the code names, also under `unsqueeze` or `[:, None]`."""
    match node:
        case ast.Call(ast.Attribute(inner, "unsqueeze"), [axis]):
            sizes, at = shape(inner, place), number(axis, place)
            if sizes is None or at is None:
                return None
            return (*sizes[: (split := int(at) % (len(sizes) + 1))], 1, *sizes[split:])
        case ast.Subscript(inner, index) if (sizes := shape(inner, place)) is not None:
            steps = [
                ast.unparse(s) for s in (index.elts if isinstance(index, ast.Tuple) else [index])
            ]
            if not {*steps} <= {":", "None"} or steps.count(":") > len(sizes):
                return None
            rest = iter(sizes)
            return (*(1 if step == "None" else next(rest) for step in steps), *rest)
    value = evaluate(node, place)
    if not is_a(value, Tensor) or bare.attribute(value, "is_nested"):
        return None
    return tuple(bare.attribute(value, "shape"))


def subject(place: FrameCopy) -> str:
    """What the running statement assigns to, or else its text."""
    for node in around(tree(place), place.line):
        if isinstance(node, ast.Assign):
            return ast.unparse(node.targets[0])
    return place.text(place.line).strip()[:60]
