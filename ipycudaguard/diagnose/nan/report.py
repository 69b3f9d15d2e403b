"""The report of a loss or a gradient that is not finite."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ipycudaguard.compat.batches import Batch
from ipycudaguard.compat.loaders import recent_batches
from ipycudaguard.diagnose import checker, editor, frames, values
from ipycudaguard.diagnose.advice import optional
from ipycudaguard.diagnose.context import add_context, dtype_name, operand
from ipycudaguard.diagnose.dataset import last_fault
from ipycudaguard.diagnose.dataset.rows import rows_of
from ipycudaguard.diagnose.frames import FrameCopy
from ipycudaguard.diagnose.names import Names, innermost_module, members, submodules
from ipycudaguard.diagnose.nan.search import Birth, Found, search
from ipycudaguard.diagnose.nan.step import Step
from ipycudaguard.diagnose.origins.holders import of_variable
from ipycudaguard.introspection import is_a
from ipycudaguard.report import Hint, Origin, Report, wording
from ipycudaguard.report.messages import hint, note
from ipycudaguard.rules.requirement import Requirement
from ipycudaguard.rules.wrapping import unchecked

_LAST_SHOWN = 5
# A loss or a gradient norm that has grown by this factor is no noise.
_GROWTH = 1000
_FILLS = ("masked_fill", "full", "full_like", "fill", "where", "scalar_tensor", "lift_fresh")


def stop(step: Step) -> checker.StoppedLaunch:
    """The error that ends the step."""
    stack, batches = checker.current_stack(step.scope), recent_batches()
    what = f"The loss is {values.spell(values.number(step.loss))}"
    report = Report("nan", what if step.is_loss_bad else "A gradient is not finite")
    names = add_context(report, editor.renumbered(stack), step.scope)
    report.device = str(step.weights[0].device) if step.weights else None
    report.gpu = "usable" if torch.cuda.is_initialized() else "unused"
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        report.notes.append(note("nan/not-searched"))  # The other ranks would not join in.
    else:
        with optional(report, "the op that made it"):
            found = search(step, stack, names)
            with unchecked():
                _describe(report, found, step, stack, names, batches)
    with unchecked():
        _add_state(report, step, names)
    return checker.error_for(report, ())


def _describe(
    report: Report,
    found: Found | None,
    step: Step,
    stack: list[FrameCopy],
    names: Names,
    batches: list[Batch],
) -> None:
    last_fault.forget()
    if found is None:
        report.notes.append(note("nan/not-found" if step.is_loss_bad else "nan/not-found-gradient"))
        report.hints = [hint("diverged")] if _has_diverged(step) else []
        return
    report.trace = found.steps
    if birth := found.birth:
        _place(report, birth, editor.renumbered([*found.callers, *birth.stack]), step, names)
        bad, operands = ~birth.result.isfinite(), birth.operands
        report.hints = [_cause(birth, step)]
        # Each bad result has one value of such an operand to blame, and 0 is a divisor's.
        alike = [one for one in operands if one.shape == bad.shape and one.is_floating_point()]
        blamed = alike[-1:] if report.op == "div" or birth.node.backward else alike[:1]
    else:
        assert found.earlier is not None
        operands = blamed = [found.earlier]
        bad, name = ~found.earlier.isfinite(), _name(found.earlier, names)
        report.headline += f", because {f'`{name}`' if name else 'an input'} was not finite"
        is_weight = is_a(found.earlier, Parameter)
        report.hints = [hint("bad-weights" if is_weight else "bad-input")]
        report.origins = of_variable(name, editor.renumbered(stack), step.scope) if name else []
    report.tensors = [operand(_name(t, names) or f"operand {n}", t) for n, t in enumerate(operands)]
    for shown, tensor in zip(report.tensors, operands, strict=True):
        shown.seen = values.seen(values.extent(tensor))
    for tensor in blamed:
        wrong = Requirement("", tensor.detach(), None, None, "", bad=bad)
        report.offender = values.describe(wrong, _name(tensor, names), str(tensor.device))
    if not _has_diverged(step):
        report.dataset = rows_of(operands, bad, batches, names)


def _name(tensor: Tensor, names: Names) -> str | None:
    """A copy on the GPU, or a view, goes by the name of the variable that has the same values."""
    if name := names.of(tensor):
        return name
    others = (one for one in names.tensors() if values.has_values(one.value))
    alike = (one for one in others if one.value.shape == tensor.shape and tensor.numel() > 1)
    own = values.on_host(tensor) if values.has_values(tensor) else np.empty(0)
    same = (one for one in alike if np.array_equal(values.on_host(one.value), own, equal_nan=True))
    return next((one.name for one in same), None)


def _place(report: Report, birth: Birth, stack: list[FrameCopy], step: Step, names: Names) -> None:
    node, loop = birth.node, report.loop
    made = "NaN" if node.extent and math.isnan(node.extent[0]) else "infinity"
    report.op = (node.op or "").strip("_")
    who = "The backward pass of this line" if node.backward else f"`{report.op}`"
    report.headline = f"{who} made {made} out of finite values"
    frames.locate(report, stack, step.scope)
    report.module, report.loop = innermost_module(stack, names)[0], loop
    own = [place.frame() for place in stack if place.user]
    report.origins = [Origin("value", frame) for frame in own[-1:]]


def _cause(birth: Birth, step: Step) -> Hint:
    op, dtype = (birth.node.op or "").strip("_"), dtype_name(birth.result)
    if op in _FILLS:
        return hint("written-infinity", op=op)
    if not birth.is_overflow:
        ranges = [wording.interval(values.seen(values.extent(one))) for one in birth.operands]
        code = "outside-domain/backward" if birth.node.backward else "outside-domain"
        return hint(code, op=op, given=" and ".join(filter(None, ranges)) or "no values")
    if _has_diverged(step):
        return hint("diverged")
    largest = values.spell(torch.finfo(birth.result.dtype).max)
    code = "half-overflow" if dtype == "float16" else "overflow"
    return hint(code, op=op, dtype=dtype, largest=largest)


def _has_diverged(step: Step) -> bool:
    """Whether the loss or the gradients' norm had grown far beyond its earlier size."""
    for series in zip(*step.history, strict=True):
        sizes = [abs(value) for value in series if math.isfinite(value)]
        if sizes[1:] and sizes[-1] > _GROWTH * max(min(sizes), 1e-2):
            return True
    return False


def _add_state(report: Report, step: Step, names: Names) -> None:
    report.notes.append(note("nan/step", steps=wording.count(step.optimizer_steps, "step")))
    if last := step.history[-_LAST_SHOWN:]:
        losses, norms = (", ".join(f"{n:.4g}" for n in part) for part in zip(*last, strict=True))
        report.notes.append(note("nan/history", losses=losses, norms=norms))
    modules = (part for named in names.instances(Module) for part in submodules(named.value)[:1])
    buffers = (one for module in modules for one in members(module, "_buffers").items())
    statistics = (one for key, one in buffers if key.startswith("running_"))
    if spoiled := [names.of(one) or "?" for one in statistics if not values.is_finite(one)]:
        report.notes.append(note("nan/statistics", name=spoiled[0], count=len(spoiled)))
