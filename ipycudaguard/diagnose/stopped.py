"""The report for a launch that a check stopped."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ipycudaguard.checks.demand import Demand
from ipycudaguard.checks.launch import Fault
from ipycudaguard.diagnose import editor, holder, values
from ipycudaguard.diagnose.context import MOST_OPERANDS, operand, surround
from ipycudaguard.diagnose.frames import Place, culprit
from ipycudaguard.diagnose.hints import Evidence, hints_for
from ipycudaguard.diagnose.names import Names
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.report import Number, Offender, Operand, Report


@dataclass
class Scene:
    """What is kept of a fault until someone asks for its report."""

    fault: Fault
    values: Tensor  # the offending tensor, as it was
    stack: list[Place]
    scope: Scope
    backward: str | None = None  # the autograd node that was running
    sequence_nr: int | None = None  # and its number, by which a trace finds the forward line
    thread: str | None = None  # its name, unless it is the one that runs the cell


def explain(scene: Scene) -> Report:
    scene = dataclasses.replace(scene, stack=editor.renumbered(scene.stack))
    fault, original = scene.fault, scene.fault.demand.tensor
    demand = dataclasses.replace(fault.demand, tensor=scene.values)
    report = Report(demand.kind, "", op=fault.op)
    tensors = _tensors(fault)
    devices = [tensor.device for _, tensor in tensors if tensor.is_cuda]
    report.device = str(devices[0] if devices else original.device)
    report.gpu = "usable" if devices or torch.cuda.is_initialized() else "unused"
    names = surround(report, scene.stack, scene.scope)

    held = None
    with _optional(report, "the tensor's name"):
        held = holder.find(original, scene.values, names)
    name = held.name if held else _library_name(original, scene.stack, report)
    if demand.total is None:
        demand = _as_held(demand, held) if held else demand
        report.offender = values.describe(demand, name, str(original.device))
    report.tensors = [
        _operand(argument, tensor, names, report, name if tensor is original else None)
        for argument, tensor in tensors[:MOST_OPERANDS]
    ]
    report.headline = demand.headline.format(
        op=fault.op,
        name=f"`{name}`" if name else f"its {demand.argument.replace('self', 'input')}",
        value=values.spell(_worst(report.offender, demand)) if report.offender else None,
        total=None if demand.total is None else demand.total.item(),
        table=_table_name(demand.table, names, report),
        dim=demand.dim,
        size=demand.size,
        s="" if demand.size == 1 else "s",
        es="" if demand.size == 1 else "es",
    )
    report.notes += _whereabouts(scene)
    if demand.exempt is not None and demand.role == "class":
        report.notes.append(f"The label {demand.exempt} is also allowed: the loss skips it.")
    with _optional(report, "hints"):
        evidence = Evidence(report, fault, demand, names, scene.stack, scene.backward)
        report.hints = hints_for(evidence)
    return report


def _whereabouts(scene: Scene) -> Iterator[str]:
    """What the marked line alone does not tell."""
    place = culprit(scene.stack, scene.scope)
    if scene.backward:
        yield f"It happened during backward, in `{scene.backward}`."
    if scene.thread:
        yield f"It happened in the thread `{scene.thread}`."
    if place and place.elsewhere:
        yield f"Line {place.line} is only where the thread that started it was at that moment."
    elif place and editor.magic_call(place):
        inner = [other for other in scene.stack if other.user][-1].frame()
        if inner.file != place.file and inner.source:
            yield f"In `{inner.file}` it is line {inner.line}: `{inner.source}`."


@contextmanager
def _optional(report: Report, what: str) -> Iterator[None]:
    """The user's objects can raise anything, and that must not cost the rest of the report."""
    try:
        yield
    except Exception as error:
        report.notes.append(f"The search for {what} failed with {type(error).__name__}.")


def _tensors(fault: Fault) -> list[tuple[str, Tensor]]:
    found = []
    for name, value in fault.arguments.items():
        if isinstance(value, Tensor):
            found.append((name, value))
        elif isinstance(value, (list, tuple)):
            found += [(f"{name}[{n}]", t) for n, t in enumerate(value) if isinstance(t, Tensor)]
    return found


def _operand(
    argument: str, tensor: Tensor, names: Names, report: Report, name: str | None
) -> Operand:
    argument = "input" if argument == "self" else argument
    found = operand(name or names.of(tensor) or argument, tensor)
    if name and report.offender:
        found.shape, found.seen = report.offender.shape, report.offender.seen
    elif argument not in ("out", "output", "grad_input"):  # those hold nothing yet
        with _optional(report, f"the range of `{found.name}`"):
            found.seen = values.seen(values.extent(tensor))
    return found


def _library_name(tensor: Tensor, stack: list[Place], report: Report) -> str | None:
    """What the innermost library outside PyTorch calls it, such as `position_ids`."""
    for place in reversed(stack):
        if place.user or str(place.globals.get("__name__")).startswith("torch."):
            continue
        for name, value in place.locals.items():
            if value is tensor:
                report.notes.append(f"`{name}` is a library's variable, in `{place.function}`.")
                return name
    return None


def _as_held(demand: Demand, held: holder.Held) -> Demand:
    if not held.shape and demand.tensor.numel() != 1:
        return demand
    tensor, bad, only = (
        None if part is None else part.reshape(held.shape)
        for part in (demand.tensor, demand.bad, demand.only)
    )
    assert tensor is not None
    if held.first_column is not None:
        tensor, bad, only = (None if p is None else p.roll(1, -1) for p in (tensor, bad, only))
        assert tensor is not None
        tensor[..., 0] = held.first_column
        read = torch.arange(held.shape[-1], device=tensor.device).expand(held.shape) > 0
        only = read if only is None else read & only.to(read.device)
    return dataclasses.replace(demand, tensor=tensor, bad=bad, only=only)


def _worst(offender: Offender, demand: Demand) -> Number | None:
    assert offender.histogram is not None
    if "nan" in offender.histogram.bad_values:
        return "nan"
    if demand.bad is None:
        for end in reversed(offender.seen or []):
            if not demand.allows(float(end)):
                return end
    return offender.examples[0].value if offender.examples else None


def _table_name(table: Tensor | None, names: Names, report: Report) -> str:
    if table is None:
        return "the table"
    name = names.of(table)
    if name is None:
        return f"a tensor of shape {list(table.shape)}"
    return f"`{report.module if name == f'{report.module}.weight' else name}`"
