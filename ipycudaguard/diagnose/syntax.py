"""What the source says about a frame: the expressions on its line, and the loops around it."""

import ast
import contextlib
import functools
import re
import types
import warnings
from collections.abc import Iterator
from typing import Any

from ipycudaguard.diagnose.frames import FrameCopy
from ipycudaguard.introspection import (
    MISSING,
    attributes,
    class_member,
    is_a,
    is_exactly,
    items,
)

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MAGIC_LINE = re.compile(r"^([ \t]*)(?:\w+ *= *)?(?:%%?[A-Za-z]|![^=]).*$", re.MULTILINE)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@functools.lru_cache(maxsize=8)
def parse(source: str) -> ast.Module:
    for text in (source, _MAGIC_LINE.sub(r"\1pass", source)):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the compiler has already shown them
                return ast.parse(text)
        except (SyntaxError, ValueError, RecursionError):
            continue
    return ast.Module([], [])


def tree(place: FrameCopy) -> ast.Module:
    return parse("\n".join(place.code()))


def has_literal(place: FrameCopy, text: str) -> bool:
    return any(isinstance(n, ast.Constant) and n.value == text for n in ast.walk(tree(place)))


def covers(node: Any, line: int) -> bool:
    return bool(node.lineno <= line <= node.end_lineno)


def around(node: ast.AST, line: int) -> Iterator[ast.AST]:
    """The nodes that cover `line`, outermost first."""
    for child in ast.iter_child_nodes(node):
        if not hasattr(child, "lineno") or covers(child, line):
            yield child
            yield from around(child, line)


def statement(place: FrameCopy) -> list[ast.AST]:
    """The parts of the statement that the frame is running, without any block beneath it."""
    found = [node for node in around(tree(place), place.line) if isinstance(node, ast.stmt)]
    if place.span:  # several may share the line
        start = (place.span[0], place.span[2])
        found = [node for node in found if (node.lineno, node.col_offset) <= start]
    if not found:
        return []
    return [part for part in ast.iter_child_nodes(found[-1]) if not isinstance(part, ast.stmt)]


def running(place: FrameCopy, within: ast.Module | None = None) -> ast.AST | None:
    """The expression that the frame is in the middle of, or else its statement."""
    first, last, left, right = place.span or (place.line, place.line, -1, -1)
    nodes = around(within or tree(place), place.line)
    covering = [node for node in nodes if isinstance(node, (ast.expr, ast.stmt))]
    # The span of a method's call may start at its name, but it ends where the call does.
    ending = (node for node in covering if (node.end_lineno, node.end_col_offset) == (last, right))
    exact = [node for node in ending if (node.lineno, node.col_offset) <= (first, left)]
    statements = [node for node in covering if isinstance(node, ast.stmt)]
    if exact or not statements:
        return next(reversed(exact), None)
    inner = getattr(statements[-1], "value", None)
    return inner if isinstance(inner, ast.Call) else statements[-1]


def mentioned(place: FrameCopy) -> list[str]:
    """The variables that the statement reads, those of the running expression first."""
    walked = (node for part in statement(place) for node in ast.walk(part))
    nodes = [n for n in walked if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]
    first, last, start, end = place.span or (0, 0, 0, 0)
    nodes.sort(key=lambda n: not (first, start) <= (n.lineno, n.col_offset) <= (last, end))
    return list(dict.fromkeys(node.id for node in nodes))


def evaluate(node: ast.AST, place: FrameCopy) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return place.locals.get(node.id, place.globals.get(node.id, MISSING))
    if isinstance(node, ast.Attribute):
        return attribute(evaluate(node.value, place), node.attr)
    if isinstance(node, ast.Subscript):
        return item(evaluate(node.value, place), evaluate(node.slice, place))
    return MISSING


def item(owner: Any, key: Any) -> Any:
    if is_exactly(key, int, str) and is_a(items(owner), dict):
        return dict.get(items(owner), key, MISSING)
    if type(key) is int and is_exactly(owner, list, tuple) and -len(owner) <= key < len(owner):
        return owner[key]
    return MISSING


def attribute(owner: Any, name: str) -> Any:
    if owner is MISSING:
        return MISSING
    own = attributes(owner)
    tables: list[Any] = [own, *map(own.get, ("_modules", "_parameters", "_buffers"))]
    for table in tables:
        if is_a(table, dict) and (found := dict.get(table, name, MISSING)) is not MISSING:
            return found
    member = class_member(owner, name)
    if is_a(items(owner), dict) and member is MISSING:
        return dict.get(items(owner), name, MISSING)
    if type(member) is types.MemberDescriptorType:
        with contextlib.suppress(AttributeError):  # The slot is empty.
            return member.__get__(owner)
    return MISSING


def loop_names(place: FrameCopy) -> list[str]:
    """The variables of the loops that the frame is in, outermost first."""
    targets: list[ast.AST] = []
    own = place.function.rpartition(".")[2]
    for node in around(tree(place), place.line):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) and node.name == own:
            targets.clear()
        elif isinstance(node, (ast.For, ast.AsyncFor)):
            # In the header, the variables still hold the last round's values.
            if place.line > (node.iter.end_lineno or 0) or _in_body(node, place):
                targets.append(node.target)
        elif isinstance(node, ast.While):
            counters = (step.target for step in node.body if isinstance(step, ast.AugAssign))
            tested = {name.id for name in ast.walk(node.test) if isinstance(name, ast.Name)}
            targets += [name for name in counters if getattr(name, "id", None) in tested]
        elif isinstance(node, _COMPREHENSIONS) and _in_comprehension(node, place):
            targets += [generator.target for generator in node.generators]
    return [n.id for target in targets for n in ast.walk(target) if isinstance(n, ast.Name)]


def _in_body(loop: ast.For | ast.AsyncFor, place: FrameCopy) -> bool:
    body = loop.body[0]
    return bool(place.span and (place.span[0], place.span[2]) >= (body.lineno, body.col_offset))


def _in_comprehension(node: Any, place: FrameCopy) -> bool:
    if place.span is None:
        return False
    start, end = (place.span[0], place.span[2]), (place.span[1], place.span[3])
    return (node.lineno, node.col_offset) < start and end < (node.end_lineno, node.end_col_offset)


def _function(place: FrameCopy) -> ast.AST:
    found = [node for node in around(tree(place), place.line) if isinstance(node, _FUNCTIONS)]
    return found[-1] if found and place.function != "<module>" else tree(place)


def leading_to(place: FrameCopy) -> list[ast.AST]:
    """The running statement, and the earlier ones of its function that wrote what it reads."""
    found, wanted = statement(place), set(mentioned(place)) - {"self"}
    pending, earlier = list(ast.iter_child_nodes(_function(place))), []
    while pending:
        node = pending.pop()
        if isinstance(node, (ast.Assign, ast.AugAssign, ast.Expr)) and node.lineno <= place.line:
            earlier.append(node)
        elif not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            pending += ast.iter_child_nodes(node)
    for node in sorted(earlier, key=lambda n: (n.lineno, n.col_offset), reverse=True):
        if written := wanted & _written_by(node):
            found.append(node)
            replaces = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
            wanted -= written if replaces else set()
            wanted |= {n.id for n in ast.walk(node.value) if isinstance(n, ast.Name)} - {"self"}
    return found


def _written_by(node: ast.Assign | ast.AugAssign | ast.Expr) -> set[str]:
    targets: list[Any] = []
    match node:
        case ast.Assign():
            targets = [p for t in node.targets for p in getattr(t, "elts", [t])]
        case ast.AugAssign(target):
            targets = [target]
        case ast.Expr(ast.Call(ast.Attribute(target, method))) if method.endswith("_"):
            targets = [target]
    names = (t.value if isinstance(t, ast.Subscript) else t for t in targets)
    return {name.id for name in names if isinstance(name, ast.Name)}
