"""Puts the user's frames back in the stack of a fault in compiled code, which ran none of them."""

import ast
import re
from dataclasses import replace
from typing import Any

from torch.nn import Module

from ipycudaguard.diagnose import frames, syntax
from ipycudaguard.diagnose.frames import FrameCopy
from ipycudaguard.diagnose.names import members
from ipycudaguard.introspection import is_a
from ipycudaguard.rules.launch import Fault

# The variables that Dynamo adds to the function that it rewrites.
_TEMPORARY = re.compile(r"(tmp|graph_out)_\d+$|___stack")


def with_source_frames(stack: list[FrameCopy], fault: Fault) -> list[FrameCopy]:
    """Only the outermost of them has variables, since the compiler has inlined the others."""
    last = max((n for n, place in enumerate(stack) if place.user), default=-1)
    (file, _, function), found = fault.frames[0], stack[: last + 1]
    outermost = None
    for number, place in enumerate(stack):
        if place.file == file and place.function.rpartition(".")[2].endswith(function):
            own = {n: v for n, v in place.locals.items() if not _TEMPORARY.match(n)}
            outermost, found = replace(place, locals=own), stack[:number]
    for file, line, function in fault.frames:
        is_user = not frames.is_library(file)
        place = outermost or FrameCopy(file, line, function, is_user)
        place, outermost = replace(place, line=line, span=None), None
        found.append(replace(place, span=_span(place, fault) if is_user else None))
    return found


def _span(place: FrameCopy, fault: Fault) -> frames.Span | None:
    """The compiler keeps no columns. The call is known if it is alone, or has the table."""
    nodes = (node for part in syntax.statement(place) for node in ast.walk(part))
    calls: list[Any] = [node for node in nodes if isinstance(node, (ast.Call, ast.Subscript))]
    having = [call for call in calls if _has_table(call, place, fault.requirement.table)]
    if len(chosen := having or calls) != 1:
        return None
    return chosen[0].lineno, chosen[0].end_lineno, chosen[0].col_offset, chosen[0].end_col_offset


def _has_table(call: ast.AST, place: FrameCopy, table: Any) -> bool:
    parts = [syntax.evaluate(part, place) for part in ast.iter_child_nodes(call)]
    parts += [w for p in parts if is_a(p, Module) for w in members(p, "_parameters").values()]
    return any(part is table for part in parts)
