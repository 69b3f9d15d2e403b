"""The origins of a stopped launch's two numbers."""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ipycudaguard.compat import bare
from ipycudaguard.diagnose import values
from ipycudaguard.diagnose.frames import FrameCopy
from ipycudaguard.diagnose.names import Names, members, modules_on, submodules
from ipycudaguard.diagnose.origins import live
from ipycudaguard.diagnose.origins.program import Ref
from ipycudaguard.diagnose.origins.ranking import Goal, Slice, has_size
from ipycudaguard.diagnose.origins.seeds import Stack, holding
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.introspection import MISSING, attributes, is_a, items, name_of
from ipycudaguard.report import Origin, Report
from ipycudaguard.rules.launch import Fault

_LIMIT_LINES, VALUE_LINES = 4, 5


class Found(NamedTuple):
    """`value` is the whole slice of the bad value, for hints to look through."""

    origins: list[Origin]
    value: Slice | None = None


def of_launch(
    report: Report, fault: Fault, frames: list[FrameCopy], scope: Scope, names: Names
) -> Found:
    stack, wanted = Stack(frames, scope), fault.requirement
    if not stack.runs:
        return Found([])
    s, failed = stack.slicer, Ref(stack.runs[-1].running, stack.runs[-1])
    given = stack.operands(failed, fault.arguments)
    of_value, of_limit = _sides(stack, failed, given, fault)
    histogram = report.offender and report.offender.histogram
    if histogram and {"nan", "inf", "-inf"} & set(histogram.bad_values):
        of_value += filter(None, map(stack.named, _optimizers(names, frames)))
    is_whole = not live.is_real(wanted.tensor)
    value = Slice(s, Goal("value", _bad_numbers(report), VALUE_LINES, is_whole), of_value)
    if wanted.kind == "value" and not wanted.size:  # No line sets the limits of a probability.
        # But a loss that has them was chosen somewhere.
        of_limit = [ref for ref, held in given if name_of(type(held)).endswith("Loss")]
    limit = Slice(s, Goal("limit", {wanted.size}, _LIMIT_LINES), of_limit)
    return Found([*limit.origins(failed), *value.origins(failed)], value)


def _sides(
    stack: Stack, failed: Ref, given: list[tuple[Ref, Any]], fault: Fault
) -> tuple[list[Ref], list[Ref]]:
    """Which operands of the user's failed expression brought the bad value, and which the limit."""
    s, wanted = stack.slicer, fault.requirement
    if isinstance(failed.node, ast.Subscript) and not stack.beneath:
        named = holding(s, given[1:], lambda held: _shares_memory(held, wanted.tensor))
        return list(named)[:1] or [ref for ref, _ in given[1:]], [given[0][0]]
    of_value = list(holding(s, given, lambda held: _shares_memory(held, wanted.tensor)))[:1]
    of_limit = list(holding(s, given, lambda held: _shares_memory(held, wanted.table)))[:1]
    # Otherwise a library has computed them: the value from data, and the limit from the rest.
    taken = [ref.node for ref in (*of_value, *of_limit)]
    rest = [(ref, held) for ref, held in given if ref.node not in taken]
    if not of_value:
        data = [(ref, held) for ref, held in rest if _may_be_data(held)]
        whole = [(ref, held) for ref, held in data if not live.is_real(held)]
        data = whole if whole and not live.is_real(wanted.tensor) else data
        of_value = [ref for ref, _ in data or rest or given]
    taken = [ref.node for ref in of_value]
    others = [(ref, held) for ref, held in rest if ref.node not in taken] or given
    sized = [ref for ref, held in others if has_size(held, [wanted.size])]
    return of_value, of_limit or sized or [ref for ref, _ in others]


def _shares_memory(held: Any, tensor: Tensor | None) -> bool:
    if tensor is None or not is_a(held, Tensor):
        return False
    pair = bare.plain(held), bare.plain(tensor)
    places = {one.untyped_storage().data_ptr() for one in pair if values.has_values(one)}
    return held is tensor or (all(map(values.has_values, pair)) and len(places) == 1)


def _may_be_data(held: Any) -> bool:
    return held is MISSING or not is_a(held, Module) or is_a(items(held), dict)


def _bad_numbers(report: Report) -> set[float]:
    """The bad values. The greatest also stands for the length or the bound that is one more."""
    offender = report.offender
    if not (offender and offender.histogram and offender.seen):
        return set()
    bad = [live.number(value) for value in offender.histogram.bad_values]
    high, valid = live.number(offender.seen[1]), offender.valid or [None, None]
    is_beyond = type(high) is int and valid[1] is not None and high > float(valid[1])
    found = {*(bad if len(bad) <= 2 else ()), *((high, high + 1) if high and is_beyond else ())}
    return {number for number in found if number is not None}


def _optimizers(names: Names, frames: list[FrameCopy]) -> Iterator[str]:
    """Those that train a module in use. No source shows that they write to its weights."""
    used = [*modules_on(frames), *(n.value for n in names.instances(Module) if n.on_line)]
    parts = (part for module in used for part in submodules(module))
    weights = {id(weight) for part in parts for weight in members(part, "_parameters").values()}
    for named in names.instances(Optimizer):
        groups = attributes(named.value).get("param_groups", ())
        if any(id(weight) in weights for group in groups for weight in group["params"]):
            yield named.name
