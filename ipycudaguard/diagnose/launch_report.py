"""The report for a launch that a check stopped."""

import ast
import dataclasses
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ipycudaguard.compat import bare
from ipycudaguard.compat.loaders import recent_batches
from ipycudaguard.diagnose import editor, syntax, user_tensor, values
from ipycudaguard.diagnose.advice import optional
from ipycudaguard.diagnose.context import MOST_OPERANDS, add_context, operand
from ipycudaguard.diagnose.dataset import inquiry
from ipycudaguard.diagnose.frames import FrameCopy, cell_frame
from ipycudaguard.diagnose.hints import Evidence, hints_for
from ipycudaguard.diagnose.names import Names
from ipycudaguard.diagnose.origins.find import of_launch
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.introspection import is_a
from ipycudaguard.report import Number, Offender, Operand, Report
from ipycudaguard.report.messages import note
from ipycudaguard.rules.launch import Fault
from ipycudaguard.rules.requirement import Requirement

if TYPE_CHECKING:
    from ipycudaguard.compat.batches import Batch


@dataclass
class FaultContext:
    """What is kept of a fault until someone asks for its report."""

    fault: Fault
    values: Tensor  # the offending tensor, as it was
    stack: list[FrameCopy]
    scope: Scope
    backward: str | None = None  # the autograd node that was running
    sequence_nr: int | None = None  # and its number, by which a trace finds the forward line
    thread: str | None = None  # its name, unless it is the one that runs the cell
    # These are taken at the fault, since a loop drops its iterator as the error leaves it.
    batches: "list[Batch]" = dataclasses.field(default_factory=recent_batches)


def explain(context: FaultContext) -> Report:
    context = dataclasses.replace(context, stack=editor.renumbered(context.stack))
    fault, original = context.fault, context.fault.requirement.tensor
    requirement = dataclasses.replace(fault.requirement, tensor=bare.plain(context.values))
    report = Report(requirement.kind, "", op=fault.op)
    tensors = _tensors(fault)
    device = bare.attribute(original, "device")
    devices = [d for _, t in tensors if (d := bare.attribute(t, "device")).type == "cuda"]
    report.device = str(devices[0] if devices else device)
    report.gpu = "usable" if devices or torch.cuda.is_initialized() else "unused"
    names = add_context(report, context.stack, context.scope)

    if fault.frames and (owner := names.of(requirement.table) or "").endswith(".weight"):
        report.module = owner.removesuffix(".weight")  # Its own frame was compiled away.

    held = None
    with optional(report, "the tensor's name"):
        held = user_tensor.find(original, requirement.tensor, names, _users_reshape(context.stack))
    name = held.name if held else _library_name(original, context.stack, report)
    if requirement.total is None:
        requirement = _in_users_shape(requirement, held) if held else requirement
        report.offender = values.describe(requirement, name, str(device))
    report.tensors = [
        _operand(argument, tensor, names, report, name if tensor is original else None)
        for argument, tensor in tensors[:MOST_OPERANDS]
    ]
    report.headline = requirement.headline.format(
        op=fault.op,
        name=f"`{name}`" if name else f"its {requirement.argument.replace('self', 'input')}",
        value=values.spell(_worst(report.offender, requirement)) if report.offender else None,
        total=None if requirement.total is None else requirement.total.item(),
        table=_table_name(requirement.table, names, report),
        dim=requirement.dim,
        size=requirement.size,
        s="" if requirement.size == 1 else "s",
        es="" if requirement.size == 1 else "es",
    )
    report.notes += _location_notes(context)
    if requirement.exempt is not None and requirement.role == "class":
        report.notes.append(note("exempt-label", label=requirement.exempt))
    evidence = Evidence(report, fault, requirement, names, context.stack, context.backward)
    with optional(report, "the dataset's rows"):
        inquiry.inquire(evidence, context.batches)
    # A slice that starts at the wrong call of a compiled line would blame the wrong lines.
    if not fault.frames or all(place.span for place in context.stack if place.user):
        with optional(report, "the origins"):
            found = of_launch(report, fault, context.stack, context.scope, names)
            report.origins, evidence.origins = found
    report.hints = hints_for(evidence)
    if "nan" in evidence.bad_values:
        report.notes.append(note("nan/flag"))
    return report


def _users_reshape(stack: list[FrameCopy]) -> bool:
    """Whether an operand's extra axes can be the user's doing, and not a library's."""
    place = next((place for place in reversed(stack) if place.user), None)
    code = " ".join(map(ast.unparse, syntax.leading_to(place))) if place else ""
    return bool(re.search(r"unsqueeze|expand|None|\.(view|reshape)\(", code))


def _location_notes(context: FaultContext) -> Iterator[str]:
    """What the marked line alone does not tell."""
    place = cell_frame(context.stack, context.scope)
    if context.backward:
        yield note("in-backward", node=context.backward)
    if context.thread:
        yield note("in-thread", name=context.thread)
    if place and place.elsewhere:
        yield note("line-of-starter", line=place.line)
    elif place and editor.magic_call(place):
        inner = [other for other in context.stack if other.user][-1].frame()
        if inner.file != place.file and inner.source:
            yield note("line-in-file", file=inner.file, line=inner.line, source=inner.source)


def _tensors(fault: Fault) -> list[tuple[str, Tensor]]:
    found = []
    for name, value in fault.arguments.items():
        if is_a(value, Tensor):
            found.append((name, value))
        elif is_a(value, (list, tuple)):
            found += [(f"{name}[{n}]", t) for n, t in enumerate(value) if is_a(t, Tensor)]
    return found


def _operand(
    argument: str, tensor: Tensor, names: Names, report: Report, name: str | None
) -> Operand:
    argument = "input" if argument == "self" else argument
    found = operand(name or names.of(tensor) or argument, tensor)
    if name and report.offender:
        found.shape, found.seen = report.offender.shape, report.offender.seen
    elif argument not in ("out", "output", "grad_input"):  # those hold nothing yet
        with optional(report, f"the range of `{found.name}`"):
            found.seen = values.seen(values.extent(tensor))
    return found


def _library_name(tensor: Tensor, stack: list[FrameCopy], report: Report) -> str | None:
    """What the innermost library outside PyTorch calls it, such as `position_ids`."""
    for place in reversed(stack):
        if place.user or str(place.globals.get("__name__")).startswith("torch."):
            continue
        for name, value in place.locals.items():
            if value is tensor:
                report.notes.append(note("library-variable", name=name, function=place.function))
                return name
    return None


def _in_users_shape(requirement: Requirement, held: user_tensor.UserTensor) -> Requirement:
    if not held.shape and requirement.tensor.numel() != 1:
        return requirement
    parts = requirement.tensor, requirement.bad, requirement.only
    if math.prod(held.shape) < requirement.tensor.numel():  # A library has expanded it.
        parts = tuple(None if p is None else p[held.unexpanded] for p in parts)  # type: ignore[assignment]
    tensor, bad, only = (None if part is None else part.reshape(held.shape) for part in parts)
    assert tensor is not None
    if held.first_column is not None:
        tensor, bad, only = (None if p is None else p.roll(1, -1) for p in (tensor, bad, only))
        assert tensor is not None
        tensor[..., 0] = held.first_column
        read = torch.arange(held.shape[-1], device=tensor.device).expand(held.shape) > 0
        only = read if only is None else read & only.to(read.device)
    return dataclasses.replace(requirement, tensor=tensor, bad=bad, only=only)


def _worst(offender: Offender, requirement: Requirement) -> Number | None:
    assert offender.histogram is not None
    if "nan" in offender.histogram.bad_values:
        return "nan"
    if requirement.bad is None:
        for end in reversed(offender.seen or []):
            if not requirement.allows(float(end)):
                return end
    return offender.examples[0].value if offender.examples else None


def _table_name(table: Tensor | None, names: Names, report: Report) -> str:
    if table is None:
        return "the table"
    name = names.of(table)
    if name is None:
        return f"a tensor of shape {list(bare.attribute(table, 'shape'))}"
    return f"`{report.module if name == f'{report.module}.weight' else name}`"
