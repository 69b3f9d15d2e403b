"""Private parts of PyTorch that only a worker, and copying objects to it, need."""

import sys
from typing import Any

import torch
from torch import Tensor

from ipycudaguard.compat.probe import private

_VERSIONS = "noticing in-place writes to tensors"
_HOOKS = "moving the hooks of tensors"


@private(_VERSIONS, 0)
def version(tensor: Tensor) -> int:
    return int(tensor._version)


@private(_VERSIONS, None)
def set_version(tensor: Tensor, number: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))


@private(_HOOKS, (None, None))
def hooks(tensor: Any) -> tuple[Any, Any]:
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


@private(_HOOKS, None)
def set_hooks(tensor: Any, during: Any, after: Any) -> None:
    if tensor._backward_hooks is not during:
        tensor._backward_hooks = during
        if tensor.grad_fn is not None and during is not None:
            tensor.grad_fn._register_hook_dict(tensor)
    if tensor._post_accumulate_grad_hooks is not after:
        tensor._post_accumulate_grad_hooks = after


@private("printing a moved tensor's `grad_fn` by its name", None)
def name_backward(function: Any, name: str) -> None:
    function._backward_cls.__name__ = name


@private("freeing what `torch.compile` holds in the worker", None)
def forget_compiled_code() -> None:
    if (dynamo := sys.modules.get("torch._dynamo")) and dynamo.convert_frame.input_codes.seen:
        dynamo.reset()


def has_own_processes(loader: Any) -> bool:
    """Whether a loader with `persistent_workers` has started them, in this process."""
    return type(vars(loader).get("_iterator")).__module__ == "torch.utils.data.dataloader"


def forget_processes(loader: Any) -> None:
    vars(loader)["_iterator"] = None


@private("freeing cuBLAS's workspaces", None)
def free_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


# These four have no fallback. If one fails, the tensor stays where it is, and a note names it.


def mark_coalesced(tensor: Tensor, coalesced: bool) -> Tensor:
    return tensor._coalesced_(coalesced)


def reduce_quantized(tensor: Tensor) -> Any:
    return tensor._reduce_ex_internal(4)


def set_lazy_flags(tensor: Tensor, conjugate: bool, negative: bool) -> None:
    if conjugate or negative:
        torch._C._set_conj(tensor, conjugate)
        torch._C._set_neg(tensor, negative)


def make_subclass(cls: Any, data: Tensor) -> Any:
    return torch.Tensor._make_subclass(cls, data, False)


@private("timing `torch.compile`", 0.0)
def seconds_compiling() -> float:
    if not (utils := sys.modules.get("torch._dynamo.utils")):
        return 0.0
    phases = ("entire_frame_compile", "entire_backward_compile")
    return float(sum(utils.cumulative_time_spent_ns.get(phase, 0) for phase in phases) / 1e9)
