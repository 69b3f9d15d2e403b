"""Runs a step again under a trace, to find the op whose inputs were finite and its result not."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ipycudaguard.compat import inspection, pytorch, random_streams
from ipycudaguard.diagnose import frames, values
from ipycudaguard.diagnose.frames import FrameCopy
from ipycudaguard.diagnose.lineage import Input, Node, Site
from ipycudaguard.diagnose.names import Names
from ipycudaguard.diagnose.nan import statements
from ipycudaguard.diagnose.nan.rollback import unchanged
from ipycudaguard.diagnose.nan.step import Step
from ipycudaguard.diagnose.trace import Trace
from ipycudaguard.introspection import is_a
from ipycudaguard.log import log
from ipycudaguard.report import Step as TraceStep
from ipycudaguard.rules.launch import by_name
from ipycudaguard.rules.requirement import Requirement
from ipycudaguard.rules.wrapping import unchecked

_MOST_BIRTHS = 256
# These exceed even float64's range for modest arguments, and a cast has nothing wider to try.
_OVERFLOW = frozenset("exp exp2 expm1 sinh cosh _to_copy to copy".split())


@dataclasses.dataclass
class Birth:
    """An op that made NaN or infinity of finite operands. `stack` is its forward pass's."""

    node: Node
    operands: list[Tensor]
    result: Tensor
    stack: list[FrameCopy]
    is_overflow: bool = False


class Found(NamedTuple):
    """Either an op has made the bad value, or a tensor has held it since before the step."""

    steps: list[TraceStep]
    birth: Birth | None
    earlier: Tensor | None
    # The frames above those of the birth.
    callers: list[FrameCopy]


def search(step: Step, stack: list[FrameCopy], names: Names) -> Found | None:
    for callers, run in _ways_to_rerun(step, stack):
        try:
            with unchanged(names, step.scope.namespace), torch.enable_grad():
                random_streams.restore(step.random)
                found = _Search(step).of(run, callers)
        except Exception:  # The user's code need not be able to run twice.
            log.debug("A step could not be run again.", exc_info=True)
        else:
            # A bad tensor that autograd tracks was made in this step, by code that was left out.
            if found and (found.earlier is None or found.earlier.grad_fn is None):
                return found
    return None


def _ways_to_rerun(
    step: Step, stack: list[FrameCopy]
) -> Iterator[tuple[list[FrameCopy], Callable[[], Any]]]:
    """The user's loop, then a function that a trainer has called, then each module alone."""
    last = max((n for n, place in enumerate(stack) if place.user), default=0)
    for place in stack[last : last + 1]:
        if run := statements.rerunnable(place):
            yield stack[:last], run
    if caller := step.caller:
        for place in frames.copied([(caller, caller.f_lineno, -1)], step.scope):
            if run := statements.rerunnable(place):
                yield stack[: last + 1], run
    for call in step.calls:
        yield stack[: last + 1], functools.partial(call.module, *call.args, **call.kwargs)


class _Search(Trace):
    def __init__(self, step: Step) -> None:
        super().__init__(step.scope, None, int)
        self._step = step
        self._births: dict[int, Birth] = {}
        self._earlier: dict[int, tuple[Input, Tensor]] = {}
        self._stacks: dict[int, tuple[Site, list[FrameCopy]]] = {}
        self._undo = contextlib.ExitStack()

    def of(self, run: Callable[[], Any], callers: list[FrameCopy]) -> Found | None:
        with self._undo, inspection.intercepting_ops(self._launch_reversibly):
            results = statements.tensors_in(run())
            if not self._step.is_loss_bad:
                loss = next(one for one in results if one.requires_grad and one.numel() == 1)
                weights = [weight for weight in self._step.weights if weight.requires_grad]
                results = list(torch.autograd.grad(loss, weights, allow_unused=True))
        with unchecked():
            bad = (one for one in results if one is not None and not values.is_finite(one))
            # A module's other outputs may hold -inf as a mask, so the smallest is the loss.
            if (worst := min(bad, key=Tensor.numel, default=None)) is None:
                return None
            requirement = Requirement("loss", worst, None, None, "")
            origin = self._lineage.origin(worst)
            birth = self._births.get(id(origin.maker))
            earlier = None if birth else self._earlier.get(id(origin), (None, worst))[1]
            return Found(self._lineage.steps(requirement), birth, earlier, callers)

    def _launch_reversibly(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given, known = by_name(func, args, kwargs), len(self._births)
        for argument in pytorch.schema_arguments(func) or ():
            # Batch norm writes to its statistics, though its schema does not say so.
            writes = argument.alias_info and argument.alias_info.is_write
            if writes or argument.name.startswith("running_"):
                self._keep_copies(statements.tensors_in(given[argument.name]))
        result = self.launch(func, args, kwargs)
        for birth in list(self._births.values())[known:]:
            birth.is_overflow = _is_overflow(func, args, kwargs)
        return result

    def _keep_copies(self, tensors: list[Tensor]) -> None:
        with unchecked():
            for tensor in tensors:
                maker = self._lineage.maker(tensor)
                if not (maker and maker.op):
                    self._undo.callback(tensor.data.copy_, tensor.detach().clone())

    def _record(self, name: str, given: Any, written: Any, result: Any, *rest: Any) -> None:
        inputs: list[tuple[Tensor, Input]] = rest[0]
        super()._record(name, given, written, result, *rest)
        tainted = [(tensor, link) for tensor, link in inputs if not link.is_finite]
        for tensor, link in tainted:
            if not (link.maker and link.maker.op):
                self._earlier[id(link)] = link, tensor
        for tensor in statements.tensors_in(result) if not tainted else ():
            node = self._lineage.maker(tensor)
            is_new = node and node.op == name and id(node) not in self._births
            if node and is_new and not node.is_finite and len(self._births) < _MOST_BIRTHS:
                operands = [operand for operand, _ in inputs if operand is not tensor]
                stack = self._stacks.get(id(node.site), (None, []))[1]
                self._births[id(node)] = Birth(node, operands, tensor.detach().clone(), stack)

    def _site(self, frame: FrameType | None = None) -> Site | None:
        """Also keeps the frames, with none of their variables but the running modules."""
        if site := super()._site(frame):
            trail = frames.of_thread(sys._getframe())
            first = next((n for n, (f, _, _) in enumerate(trail) if f.f_code is _OF), len(trail))
            own = [
                entry for entry in trail[first:] if not frames.is_ours(entry[0].f_code.co_filename)
            ]
            stack = frames.copied(own, self._scope)
            for place in stack:
                place.locals = {n: v for n, v in place.locals.items() if is_a(v, (Module, int))}
            self._stacks[id(site)] = site, stack
        return site


_OF = _Search.of.__code__


def _is_overflow(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the op's true result is finite, and only too large for its dtype."""
    name = func.overloadpacket.__name__
    if name.rstrip("_") in _OVERFLOW or name.endswith("_"):  # In place, the operand is gone.
        return name.rstrip("_") in (*_OVERFLOW, "add", "sub", "mul")

    def widened(tensor: Tensor) -> Tensor:
        return tensor.double() if tensor.is_floating_point() else tensor

    with unchecked(), contextlib.suppress(RuntimeError):  # Some kernels take no float64.
        wide_args, wide_kwargs = inspection.map_tensors(widened, (args, kwargs))
        return all(map(values.is_finite, statements.tensors_in(func(*wide_args, **wide_kwargs))))
    return False
