"""Looks at the loss and the gradients after each backward pass, with one wait for the GPU."""

import contextlib
import math
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ipycudaguard.compat import inspection, pytorch, random_streams
from ipycudaguard.compat.methods import wrapped_method
from ipycudaguard.diagnose import frames, values
from ipycudaguard.diagnose.nan.step import Call, Step
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.rules.wrapping import unchecked

_MOST_REMEMBERED = 64
_MOST_CALLS = 4


@contextlib.contextmanager
def watching(scope: Scope) -> Iterator[None]:
    watch = _Watch(scope)
    for function in (_Watch.backward, _Watch.scale):
        pytorch.hide_from_dynamo(function.__code__)
    with (
        wrapped_method(torch.autograd, "backward", watch.backward),
        wrapped_method(torch.amp.GradScaler, "scale", watch.scale),
        register_module_forward_pre_hook(watch.before_module),
        register_module_forward_hook(watch.after_module, with_kwargs=True, always_call=True),
        register_optimizer_step_pre_hook(watch.before_step),
    ):
        yield


class _Watch:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._thread = scope, get_ident()
        self._steps = weakref.WeakKeyDictionary[Any, int]()
        self._history: deque[tuple[float, float]] = deque(maxlen=_MOST_REMEMBERED)
        # The parameters whose gradients were last found finite, by id.
        self._passed: set[int] = set()
        self._scaler: Any = None
        self._depth, self._is_searching = 0, False
        self._begin_step()

    def _begin_step(self) -> None:
        self._calls: deque[Call] = deque(maxlen=_MOST_CALLS)
        self._caller: FrameType | None = None
        self._random: random_streams.Streams = {}
        self._unscaled: Any = None

    def _is_idle(self) -> bool:
        if is_compiling() or get_ident() != self._thread:
            return True
        # Most calls come from within a module, for which the rest has been asked already.
        return not self._depth and (self._is_searching or pytorch.in_backward())

    def before_module(self, module: Any, args: Any) -> None:
        if self._is_idle():
            return
        self._depth += 1
        if self._depth == 1 and torch.is_grad_enabled():
            self._random = self._random or random_streams.read()
            # A trainer's `training_step` has returned by the time of backward.
            callers = (frame for frame, _, _ in reversed(frames.of_thread(sys._getframe(1))))
            caller = next(f for f in callers if not _is_torch(f) or f.f_back is None)
            self._caller = caller if frames.is_users(caller, self._scope) else None

    def after_module(self, module: Any, args: Any, *kwargs_and_result: Any) -> None:
        if self._is_idle():
            return
        self._depth -= self._depth > 0
        # PyTorch leaves the keyword arguments out if the module has raised an error.
        if not self._depth and torch.is_grad_enabled() and len(kwargs_and_result) == 2:
            self._calls.append(Call(module, args, kwargs_and_result[0]))

    def scale(self, usual: Any, scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled() and not self._is_idle():
            self._scaler, self._unscaled = scaler, outputs
        return usual(scaler, outputs)

    def backward(self, usual: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if self._is_idle() or is_capturing:
            return usual(tensors, *args, **kwargs)
        self._depth = 0  # An interrupt may have left a module without its second hook.
        roots = _listed(tensors if self._unscaled is None else self._unscaled)
        weights = _of_optimizers(self._steps) or _leaves(roots)
        result = usual(tensors, *args, **kwargs)
        try:
            self._judge(roots, weights)
        finally:
            self._begin_step()
        return result

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._is_idle():
            return
        # An optimizer is first seen at its first step, and its gradients may be set by hand.
        weights = [w for w in _of_optimizers([optimizer]) if id(w) not in self._passed]
        if self._scaler is None and any(weight.grad is not None for weight in weights):
            self._judge([], weights)
        self._passed.difference_update(map(id, _of_optimizers([optimizer])))
        self._steps[optimizer] = self._steps.get(optimizer, 0) + 1

    def _judge(self, roots: list[Tensor], weights: list[Tensor]) -> None:
        with unchecked():
            # A scaler skips the steps whose gradients overflow, and lowers its scale until they
            # no longer do. Once that is below 1, the scale is not the cause.
            scale = inspection.loss_scale(self._scaler) if self._unscaled is not None else None
            gradients = [_dense(weight.grad) for weight in weights if weight.grad is not None]
            sums, known = [root.float().sum() for root in roots], [] if scale is None else [scale]
            losses, norms, scales = _read([sums, inspection.norms(gradients), known])
            loss, norm = sum(losses), math.hypot(*norms) / (sum(scales) or 1)
            # A sum can overflow where no single value has, so that is looked at again.
            bad_loss = not math.isfinite(loss) and not all(map(values.is_finite, roots))
            suspects = gradients if not math.isfinite(norm) and sum(scales) < 1 else []
            is_bad = bad_loss or not all(map(values.is_finite, suspects))
        if not is_bad:
            self._passed.update(map(id, weights))
            self._history += [(loss, norm)] if roots else []
            return
        from ipycudaguard.diagnose.nan.report import stop

        steps, history = max(self._steps.values(), default=0), list(self._history)
        made = (list(self._calls), self._caller, self._random)
        self._is_searching, self._depth = True, 0
        try:
            raise stop(Step(self._scope, loss, bad_loss, weights, steps, history, *made))
        finally:
            self._is_searching = False


def _is_torch(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch.")


def _listed(tensors: Any) -> list[Tensor]:
    given = tensors if isinstance(tensors, (list, tuple)) else [tensors]
    return [one for one in given if isinstance(one, Tensor) and one.is_floating_point()]


def _of_optimizers(optimizers: Iterable[Any]) -> list[Tensor]:
    return [
        weight for one in optimizers for group in one.param_groups for weight in group["params"]
    ]


def _leaves(roots: list[Tensor]) -> list[Tensor]:
    """Walking the graph is slow, so it is done only until an optimizer has stepped."""
    nodes: list[Any] = [root.grad_fn for root in roots]
    seen = {None, *nodes}
    for node in filter(None, nodes):
        nodes += {earlier for earlier, _ in node.next_functions} - seen
        seen.update(earlier for earlier, _ in node.next_functions)
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _dense(gradient: Tensor) -> Tensor:
    gradient = pytorch.own_shard(gradient)
    return inspection.sparse_parts(gradient)[1] if gradient.is_sparse else gradient


def _read(groups: list[list[Tensor]]) -> list[list[float]]:
    """All the numbers in one copy to the host."""
    numbers = [number for group in groups for number in group]
    if len({(number.device, number.dtype) for number in numbers}) > 1:
        device = max((number.device for number in numbers), key=lambda one: one.type != "cpu")
        numbers = [number.to(device, torch.float32) for number in numbers]
    read = iter(torch.stack(numbers).tolist() if numbers else [])
    return [[next(read) for _ in group] for group in groups]
