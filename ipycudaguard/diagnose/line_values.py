"""The variables, attributes and items that a failed line uses."""

import ast
import itertools
import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from ipycudaguard.compat import pytorch
from ipycudaguard.diagnose.context import MOST_OPERANDS, add_context, operand
from ipycudaguard.diagnose.frames import FrameCopy, cell_frame
from ipycudaguard.diagnose.names import Names, children
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.diagnose.syntax import around, evaluate, statement, tree
from ipycudaguard.introspection import MISSING, is_a, items
from ipycudaguard.report import Report

_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_QUOTED_KEY = re.compile(r"""\['([^'"]*)'\]""")


class LineValue(NamedTuple):
    """A value that a failed line uses. `function` is empty where the name alone finds it."""

    name: str
    function: str
    value: Any

    @property
    def label(self) -> str:
        return f"{self.name} in {self.function}" if self.function else self.name


def line_values(
    stack: list[FrameCopy], scope: Scope, names: Names, tensors_only: bool
) -> list[LineValue]:
    """Those of the cell's line, then of the innermost line of the user's, then of the innermost."""
    main = cell_frame(stack, scope)
    inner = next((place for place in reversed(stack) if place.user), None)
    found: dict[str, LineValue] = {}
    listed: set[int] = set()
    for place in {id(p): p for p in (main, inner, *stack[-1:]) if p}.values():
        for name, value in itertools.chain.from_iterable(map(_opened, _operands(place))):
            tensor = is_a(value, Tensor)
            if not tensor and (tensors_only or not place.user or is_a(value, (Module, *_CODE))):
                continue
            entry = LineValue(name, "", value)
            if place is not main:
                if tensor and id(value) in listed and not name.endswith("]"):
                    continue
                known = (tensor and names.of(value)) or ""
                function = "" if "." in known else place.function
                entry = LineValue(name if function else known, function, value)
            listed.add(id(value))
            found.setdefault(entry.label, entry)
    return list(found.values())[:MOST_OPERANDS]


def _opened(pair: tuple[str, Any]) -> Iterator[tuple[str, Any]]:
    """A value, and the tensors directly inside it if it is a batch or a layer."""
    name, value = pair
    yield name, value
    if is_a(items(value), (dict, list, tuple, Module)):
        inside = ((name + step, child) for step, child in children(value) if is_a(child, Tensor))
        yield from itertools.islice(inside, 8)


def _operands(place: FrameCopy) -> Iterator[tuple[str, Any]]:
    """The statement's variables, attributes and items that can be read without running code."""

    for part in statement(place):
        if isinstance(part, ast.Name) and _is_augmented(part, place):
            part = ast.Name(part.id, ast.Load())
        yield from _operands_in(part, place)


def _operands_in(node: ast.AST, place: FrameCopy) -> Iterator[tuple[str, Any]]:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        return
    value = evaluate(node, place)
    if value is not MISSING and not isinstance(node, ast.Constant):
        yield _QUOTED_KEY.sub(r'["\1"]', ast.unparse(node)), value
        return
    for child in ast.iter_child_nodes(node):
        yield from _operands_in(child, place)


def _is_augmented(target: ast.Name, place: FrameCopy) -> bool:
    nodes = around(tree(place), place.line)
    return any(isinstance(node, ast.AugAssign) and node.target is target for node in nodes)


def add_line(
    report: Report, stack: list[FrameCopy], scope: Scope, tensors_only: bool = True
) -> list[LineValue]:
    """Fill in where an error happened, and the operands of that line."""
    with pytorch.no_torch_function():
        used = line_values(stack, scope, add_context(report, stack, scope), tensors_only)
        report.tensors = [operand(one.label, one.value) for one in used]
    return used
