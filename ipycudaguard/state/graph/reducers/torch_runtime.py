"""The parts of PyTorch that each process makes for itself: graphs, streams, events and operators.

An autograd graph cannot be copied. Its output stays a non-leaf, and says so if backward comes.
Both processes wait for the device before anything is copied, so no stream has work pending.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ipycudaguard.compat import operators, pytorch, torch_for_worker
from ipycudaguard.report.messages import note
from ipycudaguard.state.containers import Inline
from ipycudaguard.state.graph.kinds import Description, Kind, Unmovable, pairs
from ipycudaguard.state.graph.reducers.registry import EncoderView, reduces

# PyTorch hands out this many streams of each priority, and then the same ones again.
_POOL_SIZE = 32


class CutGraphError(RuntimeError):
    """`backward` reached a tensor whose history lies in another process."""


@functools.cache
def _function(name: str) -> Any:
    class Cut(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
            ctx.mark_dirty(tensor)
            return tensor

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> NoReturn:
            raise CutGraphError(str(note("graph-cut", path=getattr(ctx, "path", "a tensor"))))

    # The tensor then prints as it did.
    torch_for_worker.name_backward(Cut, name)
    return Cut


def cut(tensor: torch.Tensor, name: str) -> None:
    """Give the tensor, in place, a history that is called `name` and cannot be followed."""
    if tensor.is_leaf:
        tensor.requires_grad_(False)
    with torch.enable_grad():
        _function(name).apply(tensor, torch.empty(0, device="cpu", requires_grad=True))


def name_cut(tensor: torch.Tensor, find_path: Callable[[], str]) -> None:
    with pytorch.no_torch_function():
        if tensor.grad_fn is not None and (path := find_path()):
            tensor.grad_fn.path = f"`{path}`"  # type: ignore[attr-defined]


def _make_stream(device: int, priority: int, number: int) -> torch.cuda.Stream:
    """The stream at the same place in this process's pool, so that equal streams stay equal."""
    stream = torch.cuda.default_stream(device)
    for _ in range(_POOL_SIZE):
        if stream.stream_id != number:
            stream = torch.cuda.Stream(device, priority)
    return stream


STREAM = Kind("torch.stream", _make_stream)
# PyTorch does not say whether an event was made for timing, so every copy is.
EVENT = Kind("torch.event", lambda: torch.cuda.Event(enable_timing=True))


@reduces(torch.cuda.Stream)
def _stream(stream: torch.cuda.Stream, encoder: EncoderView) -> Description:
    if type(stream) is not torch.cuda.Stream or encoder.table.is_saved:
        raise Unmovable
    return Description(STREAM, (stream.device_index, stream.priority, stream.stream_id))


@reduces(torch.cuda.Event)
def _event(event: torch.cuda.Event, encoder: EncoderView) -> Description:
    if type(event) is not torch.cuda.Event or encoder.table.is_saved:
        raise Unmovable
    if encoder.table.stays and event.cuda_event:
        encoder.table.note(event, "event-recorded")
    return Description(EVENT)


OPERATOR = Kind("torch.operator", operators.define, operators.register)
COMPILER = Kind("torch.compiler", operators.make_compiler)


@reduces(operators.OPERATOR_CLASS)
def _operator(op: Any, encoder: EncoderView) -> Description:
    *definition, tags = operators.definition(op)
    kernels, rules, vmap, casts, modes = operators.registrations(op)
    rest = (Inline(rules), vmap, Inline(map(Inline, casts.items())), Inline(pairs(modes)))
    return Description(OPERATOR, (*definition, Inline(tags)), (*pairs(kernels), *rest))


@reduces(operators.COMPILER_CLASS)
def _compiler(context: Any, encoder: EncoderView) -> Description:
    backend, options = operators.compiler_arguments(context)
    return Description(COMPILER, (backend, Inline(map(Inline, options.items()))))
