"""Reports for exceptions that no check raised: a dead context, or a replayed error."""

import ast
import itertools
import os
import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from ipycudaguard.compat import pytorch
from ipycudaguard.diagnose import editor, exceptions, frames, health
from ipycudaguard.diagnose.advice import ask
from ipycudaguard.diagnose.context import MOST_OPERANDS, add_context, operand
from ipycudaguard.diagnose.frames import FrameCopy, cell_frame
from ipycudaguard.diagnose.names import Names, children
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.diagnose.syntax import around, evaluate, statement, tree
from ipycudaguard.introspection import MISSING, is_a, items
from ipycudaguard.report import Hint, Operand, Report
from ipycudaguard.report.messages import hint, note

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


def explain_device_error(error: BaseException, scope: Scope) -> Report:
    # Once the context is dead, clean-up code fails too. The earliest failure is the true one.
    links = exceptions.chain(error)
    first = next(
        (e for e in reversed(links) if exceptions.is_about_device(exceptions.plain_text(e))), error
    )
    trail = frames.of_traceback(first.__traceback__)
    if first is not error and trail:  # its traceback starts at the frame that caught it
        outer = frames.of_traceback(error.__traceback__)
        catcher = next((n for n, entry in enumerate(outer) if entry[0] is trail[0][0]), None)
        callers = frames.of_thread(trail[0][0].f_back) if catcher is None else outer[:catcher]
        trail = callers + trail
    stack = editor.renumbered(frames.places(trail, scope))

    sticky = exceptions.first_line(health.fatal_error() or first)
    headline = exceptions.sticky_meaning(sticky) or f"The GPU failed: {sticky}"
    report = Report("device", headline, message=sticky)
    with pytorch.no_torch_function():
        names = add_context(report, stack, scope)
        values = line_values(stack, scope, names, tensors_only=True)
        report.tensors = [operand(value.label, value.value) for value in values]
    cards = (t.device for t in report.tensors if t.device and t.device.startswith("cuda"))
    report.device = next(cards, "cuda")
    if stack and stack[-1].globals.get("__name__") == "torch.nn.functional":
        report.op = stack[-1].function
    if exceptions.first_line(first) != sticky:
        report.notes.append(note("symptom", said=exceptions.first_line(first)))
    if report.line is None:
        report.notes.append(note("after-last-line"))
    elif os.environ.get("CUDA_LAUNCH_BLOCKING") != "1":
        report.notes.append(note("not-blocking"))
    return report


def operands_of_line(file: str, line: int, variables: dict[str, Any]) -> list[Operand]:
    stack, scope = [FrameCopy(file, line, "<module>", True, variables)], Scope(variables, file)
    with pytorch.no_torch_function():
        values = line_values(stack, scope, Names(stack, scope), tensors_only=True)
        return [operand(value.label, value.value) for value in values]


def add_callers(report: Report, error: BaseException, scope: Scope) -> None:
    """Put the cell's frames above those of a report that another process has written."""
    beneath, inner_loops, module, report.loop = report.stack, report.loop, report.module, {}
    stack = frames.places(frames.of_traceback(error.__traceback__), scope)
    with pytorch.no_torch_function():
        add_context(report, editor.renumbered(stack), scope)
    report.loop |= inner_loops
    report.module = report.module or module
    report.stack += [frame for frame in beneath if frame not in report.stack]


def explain_error(error: BaseException, scope: Scope) -> Report:
    report = Report("error", exceptions.summary(error), message=exceptions.text(error) or None)
    stack = editor.renumbered(frames.places(frames.of_error(error), scope))
    with pytorch.no_torch_function():
        names = add_context(report, stack, scope)
        values = line_values(stack, scope, names, tensors_only=False)
        report.tensors = [operand(value.label, value.value) for value in values]
        said = exceptions.first_line(error)
        report.hints = list(ask([_tuple_for_tensor], report, values, said))
    places = sorted({t.device for t in report.tensors if t.device and t.type == "Tensor"})
    report.device = places[-1] if places else None
    return report


def _tuple_for_tensor(values: list[LineValue], said: str) -> Hint | None:
    for name, function, value in values if "tuple" in said else ():
        if type(value) is tuple and any(other.name.startswith(f"{name}[0]") for other in values):
            code = "tuple-for-tensor/saved" if function.endswith("backward") else "tuple-for-tensor"
            return hint(code, f"({name},) = {name}" if len(value) == 1 else None, name=name)
    return None


def line_values(
    stack: list[FrameCopy], scope: Scope, names: Names, tensors_only: bool
) -> list[LineValue]:
    """Those of the cell's line, then of the innermost line of the user's, then of the innermost."""
    main = cell_frame(stack, scope)
    inner = next((place for place in reversed(stack) if place.user), None)
    found: dict[str, LineValue] = {}
    listed: set[int] = set()
    for place in {id(p): p for p in (main, inner, *stack[-1:]) if p}.values():
        for name, value in itertools.chain.from_iterable(map(_opened, operands(place))):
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


def operands(place: FrameCopy) -> Iterator[tuple[str, Any]]:
    """The statement's variables, attributes and items that can be read without running code."""

    for part in statement(place):
        if isinstance(part, ast.Name) and _is_augmented(part, place):
            part = ast.Name(part.id, ast.Load())
        yield from operands_in(part, place)


def operands_in(node: ast.AST, place: FrameCopy) -> Iterator[tuple[str, Any]]:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        return
    value = evaluate(node, place)
    if value is not MISSING and not isinstance(node, ast.Constant):
        yield _QUOTED_KEY.sub(r'["\1"]', ast.unparse(node)), value
        return
    for child in ast.iter_child_nodes(node):
        yield from operands_in(child, place)


def _is_augmented(target: ast.Name, place: FrameCopy) -> bool:
    nodes = around(tree(place), place.line)
    return any(isinstance(node, ast.AugAssign) and node.target is target for node in nodes)
