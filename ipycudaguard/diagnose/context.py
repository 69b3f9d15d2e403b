"""What surrounds a fault: its line, module, loop variables and operands. Reads no values."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from ipycudaguard.compat import bare
from ipycudaguard.diagnose import syntax
from ipycudaguard.diagnose.frames import FrameCopy, locate
from ipycudaguard.diagnose.names import Names, innermost_module
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.introspection import (
    MISSING,
    defining_module,
    existing_file,
    is_a,
    is_exactly,
    name_of,
)
from ipycudaguard.report import Operand, Report
from ipycudaguard.report.wording import count

MOST_OPERANDS = 24
_MOST_TEXT = 60
_SCALARS = (bool, int, float, str, type(None))
_LAZY = (UninitializedParameter, UninitializedBuffer)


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
            if name != "_" and (text := _scalar(value, place)) and len(report.loop) < MOST_OPERANDS:
                report.loop[name] = text
    return names


def _scalar(value: Any, place: FrameCopy | None = None) -> str | None:
    """Text may be a record's, so it is shown only if it is a path, or stands in the code."""
    if is_a(value, np.number) and defining_module(value) == "numpy":
        value = value.item()
    elif file := existing_file(value):
        value = file
    elif type(value) is str and not (place and syntax.has_literal(place, value)):
        return None
    if not is_exactly(value, *_SCALARS) or (type(value) is int and value.bit_length() > 128):
        return None
    text = repr(value[: _MOST_TEXT + 1] if type(value) is str else value)
    return text if len(text) <= _MOST_TEXT else text[: _MOST_TEXT - 1] + "…"


def dtype_name(tensor: Tensor) -> str:
    return str(bare.attribute(tensor, "dtype")).removeprefix("torch.")


def operand(name: str, value: Any) -> Operand:
    kind = name_of(type(value))
    if is_a(value, Tensor):
        shapeless = bare.attribute(value, "is_nested") or is_a(value, _LAZY)
        shape = None if shapeless else [n for n in bare.attribute(value, "shape") if type(n) is int]
        return Operand(name, shape, dtype_name(value), str(bare.attribute(value, "device")))
    if is_a(value, np.ndarray):
        array = bare.array(value)
        return Operand(name, list(array.shape), str(array.dtype), "cpu", type=kind)
    summary = _scalar(value)
    for base in (list, tuple, dict, str) if summary is None else ():
        if is_a(value, base):
            summary = count(base.__len__(value), "character" if base is str else "item")
    return Operand(name, type=kind, summary=summary)
