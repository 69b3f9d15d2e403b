"""Counts the references to tensors and storages, those that PyTorch holds in C++ too."""

import functools
import sys
from typing import Any

import torch

from ipycudaguard.compat import pytorch
from ipycudaguard.compat.probe import private

_FREEING = "freeing the GPU's memory within a guarded cell"


def in_python(holder: dict[Any, Any], key: Any) -> int:
    """How many references `holder[key]` has beside that one."""
    return _raw(holder, key) - _raw({0: []}, 0)


def _raw(holder: dict[Any, Any], key: Any) -> int:
    return sys.getrefcount(holder[key])


@functools.cache
def added_by_native_holders(is_tensor: bool) -> int:
    """Some releases give the Python object one more reference while C++ holds it too."""
    owner = torch.empty(1, device="cpu")
    if is_tensor:
        held = {0: torch.empty(1, device="cpu")}
        owner.grad = held[0]
        return in_python(held, 0)
    return in_python({0: owner.untyped_storage()}, 0)


@private(_FREEING, None)
def in_native_code(value: Any, expected: int) -> int | None:
    """How many C++ objects hold a tensor or a storage, and could read it or hand it out."""
    if isinstance(value, torch.UntypedStorage):
        return pytorch.tensors_on(value)
    count: int = value._use_count() - 1
    if count == expected + 1 and value.requires_grad and value.is_leaf:
        # The graph of an old loss holds each weight, but only to add to its gradient. That node
        # is made here if there is none, so that it can be subtracted in either case.
        with torch.inference_mode(False), torch.enable_grad():
            edge = torch.autograd.graph.get_gradient_edge(value)
        count = value._use_count() - 2
        del edge
    return count


@private(_FREEING, False)
def is_held_natively(value: Any) -> bool:
    if isinstance(value, torch.UntypedStorage):
        return bool(pytorch.tensors_on(value))
    return bool(value._use_count() > 1)


@private("lending memory unasked beside a view", None)
def base_of(tensor: Any) -> Any:
    return tensor._base
