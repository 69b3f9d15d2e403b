"""The report for an allocation that failed."""

import re

import torch

from ipycudaguard.compat import pytorch
from ipycudaguard.diagnose import editor, exceptions, expressions, frames
from ipycudaguard.diagnose.frames import FrameCopy
from ipycudaguard.diagnose.line_values import add_line
from ipycudaguard.diagnose.memory.hints import Evidence, hints_for
from ipycudaguard.diagnose.memory.survey import Survey
from ipycudaguard.diagnose.origins.holders import of_memory
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.log import only_logged
from ipycudaguard.report import Holder, Memory, Report
from ipycudaguard.report.memory import size

_AMOUNT = r"([\d.]+) (bytes|[KMG]iB)"
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def explain(error: BaseException, scope: Scope, kernels_bytes: int = 0) -> Report:
    """Call it while the failed frames are alive. In a worker, the kernel holds `kernels_bytes`."""
    said = exceptions.text(error)
    stack = editor.renumbered(frames.places(frames.with_magics(error, scope.namespace), scope))
    # `cudaMallocAsync` words its message differently from PyTorch's own allocator.
    card = re.search(r"(?:GPU|Allocation on device) (\d+) (?:has|would)", said)
    device = int(card[1]) if card else torch.cuda.current_device()
    allowed = _amount(f"{_AMOUNT} allowed", said)
    report = Report("memory", "", device=f"cuda:{device}", gpu="usable")
    add_line(report, stack, scope)
    with pytorch.no_torch_function():
        survey = Survey(scope.namespace, stack)
        report.memory = memory = survey.of_card(device)
        memory.requested = _amount(f"(?:Tried to allocate|Requested +:) {_AMOUNT}", said)
        _add_unwound(memory, _amount(f"{_AMOUNT} is allocated by PyTorch", said), stack)
        usable = min(allowed or memory.capacity, memory.reserved + memory.free)
        report.hints = hints_for(Evidence(report, memory, survey, stack, kernels_bytes, usable))
        with only_logged("The search for the holders' origins"):
            report.origins = of_memory(memory, stack, scope)
    if memory.requested is None:
        report.message = exceptions.first_line(error)
        asked = "a library could not get the memory"
    else:
        asked = f"{size(memory.requested)} was asked for"
    left = f"{size(memory.free)} of {size(memory.capacity)} free"
    if allowed and allowed < memory.reserved + memory.free:
        left = f"{size(memory.reserved)} taken of the {size(allowed)} that this process is allowed"
    report.headline = f"The GPU is out of memory: {asked}, with {left}"
    return report


def _amount(pattern: str, said: str) -> int | None:
    found = re.search(pattern, said)
    return round(float(found[1]) * _UNITS[found[2]]) if found else None


def _add_unwound(memory: Memory, at_failure: int | None, stack: list[FrameCopy]) -> None:
    """What the failed statement had built was freed as its error rose. PyTorch's message has it."""
    place = next((p for p in reversed(stack) if p.user and "<" not in p.function[-10:-1]), None)
    place = place or next((p for p in reversed(stack) if p.function == "<module>"), None)
    unwound = min(at_failure or 0, memory.reserved) - memory.allocated
    if place and unwound > 0.05 * memory.allocated + (16 << 20):
        where = None if place.function == "<module>" else place.function
        memory.holders.append(Holder(expressions.subject(place), unwound, "unfinished", where))
        memory.holders.sort(key=lambda holder: -holder.bytes)
        memory.allocated += unwound
