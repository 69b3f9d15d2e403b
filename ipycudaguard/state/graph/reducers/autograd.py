"""An autograd graph cannot cross. Its output stays a non-leaf, and says so if backward comes."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ipycudaguard.compat import pytorch
from ipycudaguard.report.messages import note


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
    pytorch.name_backward(Cut, name)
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
