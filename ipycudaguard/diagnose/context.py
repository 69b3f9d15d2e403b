"""What surrounds a fault: its line, module, loop variables and operands. Reads no values."""

import itertools
import os
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from ipycudaguard.diagnose import syntax
from ipycudaguard.diagnose.frames import FrameCopy, cell_frame, locate
from ipycudaguard.diagnose.names import Names, children, innermost_module
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.introspection import MISSING, is_a
from ipycudaguard.report import Operand, Report

MOST_OPERANDS = 24
_MOST_TEXT = 60
_SCALARS = (bool, int, float, str, type(None))
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType)


def add_context(report: Report, stack: list[FrameCopy], scope: Scope) -> Names:
    """Fill in where the fault happened, and return the names that were in reach."""
    locate(report, stack, scope)
    names = Names(stack, scope)
    report.module, module = innermost_module(stack, names)
    if report.module and module is not None:
        names.prefer(report.module, module)
    for place in (place for place in stack if place.user):
        for name in syntax.loop_names(place):
            value = place.locals.get(name, MISSING)
            if name != "_" and (text := _scalar(value)) and len(report.loop) < MOST_OPERANDS:
                report.loop[name] = text
    return names


def _scalar(value: Any) -> str | None:
    if is_a(value, np.number):
        value = value.item()
    elif is_a(value, os.PathLike):
        value = os.fspath(value)
    if type(value) not in _SCALARS or (type(value) is int and value.bit_length() > 128):
        return None
    text = repr(value[: _MOST_TEXT + 1] if type(value) is str else value)
    return text if len(text) <= _MOST_TEXT else text[: _MOST_TEXT - 1] + "…"


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def operand(name: str, value: Any) -> Operand:
    kind = type(value).__name__
    if is_a(value, Tensor):
        shapeless = value.is_nested or is_lazy(value)
        shape = None if shapeless else [n for n in value.shape if isinstance(n, int)]
        return Operand(name, shape, dtype_name(value), str(value.device))
    if is_a(value, np.ndarray):
        return Operand(name, list(value.shape), str(value.dtype), "cpu", type=kind)
    summary = _scalar(value)
    if is_a(value, (list, tuple, dict)):
        length = len(value)
        summary = f"{length} item{'' if length == 1 else 's'}"
    return Operand(name, type=kind, summary=summary)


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
        for name, value in itertools.chain.from_iterable(map(_opened, syntax.operands(place))):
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
    if is_a(syntax.items(value), (dict, list, tuple, Module)):
        inside = ((name + step, child) for step, child in children(value) if is_a(child, Tensor))
        yield from itertools.islice(inside, 8)
