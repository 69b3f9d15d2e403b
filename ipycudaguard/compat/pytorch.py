"""Private parts of PyTorch. The kernels' overrides and the settings have files of their own."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ipycudaguard.compat.probe import private

_HIDING = "hiding our own tensor code from modes and subclasses"
_BACKWARD = "placing a fault within backward"
_VERSIONS = "noticing in-place writes to tensors"
_WRAPPED = "recognising tensors that a subclass or a transform wraps"
_REMEMBERING = "remembering the indices that have passed a check"
_HOOKS = "moving the hooks of tensors"


@private(_HIDING, nullcontext())
def no_torch_function() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


@private(_HIDING, nullcontext())
def no_torch_dispatch() -> AbstractContextManager[Any]:
    return torch._C._DisableTorchDispatch()


@private(_HIDING, nullcontext())
def no_transforms() -> AbstractContextManager[Any]:
    return torch._C._DisableFuncTorch()


@private(_WRAPPED, False)
def is_wrapped(tensor: Tensor) -> bool:
    """Whether a subclass, `vmap` or the like stands between the tensor and its values."""
    keys, key = torch._C._dispatch_keys(tensor), torch._C.DispatchKey
    wrappers = (key.Python, key.Functionalize, key.FuncTorchBatched, key.FuncTorchGradWrapper)
    return any(map(keys.has, wrappers))


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    from torch.utils._pytree import tree_map_only

    return tree_map_only(Tensor, function, tree)


def own_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a `DTensor`, and any other tensor itself. It starts no collective."""
    shard = getattr(tensor, "_local_tensor", None) if type(tensor).__name__ == "DTensor" else None
    return tensor if shard is None else shard


@private("reading the arguments of ops", None)
def schema_arguments(op: Any) -> list[Any] | None:
    return list(op._schema.arguments)


@private("finding tensors without storage", True)
def has_storage(tensor: Tensor) -> bool:
    return bool(torch._C._has_storage(tensor))


@private(_VERSIONS, 0)
def version(tensor: Tensor) -> int:
    return int(tensor._version)


@private(_VERSIONS, None)
def set_version(tensor: Tensor, number: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))


@private(_REMEMBERING, None)
def version_and_owner(tensor: Tensor) -> tuple[int, Tensor] | None:
    """The version, and the tensor whose views share that counter."""
    return tensor._version, tensor if tensor._base is None else tensor._base


@private(_REMEMBERING, None)
def tensors_on(storage: UntypedStorage) -> int | None:
    # The storage's Python object holds one reference, and each tensor on it another.
    return torch._C._storage_Use_Count(storage._cdata) - 1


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


@private(_BACKWARD, None)
def running_node() -> tuple[str, int] | None:
    """The name and the number of the autograd node that this thread is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node.name(), node._sequence_nr())


@private(_BACKWARD, -1)
def latest_node_number() -> int:
    return torch._C._autograd._get_sequence_nr() - 1


@private(_BACKWARD, False)
def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


@private(_BACKWARD, False)
def in_function_apply() -> bool:
    """`Function.apply` turns forward-mode gradients off, as otherwise only inference mode does."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def has_context(device: int) -> bool:
    """Without the private API only the current device is asked, so that no context is created."""
    known = _has_primary_context(device)
    return device == torch.cuda.current_device() if known is None else known


@private("watching the health of every GPU", None)
def _has_primary_context(device: int) -> bool | None:
    return bool(torch._C._cuda_hasPrimaryContext(device))  # type: ignore[attr-defined]


@private("tracing a replay", nullcontext())
def intercepting_ops(launch: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Within the block, each op of this thread goes to `launch(op, args, kwargs)`."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # PyTorch's way to skip it imports the compiler, and adds frames.

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return launch(op, args, kwargs or {})

    hide_from_dynamo(Mode.__torch_dispatch__.__code__)
    return Mode()


@private("hiding the checks from `torch.compile`", None)
def hide_from_dynamo(code: Any) -> None:
    """Without this, an eager op after a graph break would have its check compiled."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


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


def norms(tensors: list[Tensor]) -> list[Tensor]:
    """The norm of each, in a few launches. PyTorch's own clipping depends on this op."""
    return list(torch._foreach_norm(tensors)) if tensors else []


@private("telling a NaN gradient from one that `GradScaler` skips", None)
def loss_scale(scaler: Any) -> Tensor | None:
    """`get_scale` would wait for the device."""
    scale: Tensor = scaler._scale.reshape(())
    return scale


class Block(NamedTuple):
    device: int
    size: int


def allocated_blocks() -> dict[int, Block]:
    """By address. Only PyTorch's own allocator can list them."""
    blocks = {}
    for segment in (
        torch.cuda.memory_snapshot() if torch.cuda.get_allocator_backend() == "native" else ()
    ):
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                blocks[address] = Block(segment["device"], block["size"])
            address += block["size"]
    return blocks


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


@private("finding the tensors that an autograd graph has saved", ())
def saved_tensors(node: Any) -> Iterable[Any]:
    """Each once for every time that the node holds it. They are not unpacked, so no hook runs."""
    found: list[Any] = []
    kind: type = type(node)
    for name in _saved_names(kind):
        with contextlib.suppress(RuntimeError):  # Backward has freed them.
            saved = getattr(node, name)
            found += [part.data for part in (saved if type(saved) is tuple else [saved]) if part]
    return found


def saved_by(node: Any) -> list[Any]:
    own = getattr(node, "__dict__", {}).values()
    return [getattr(node, "variable", None), *own, *saved_tensors(node)]


@private("counting the steps in an accumulated loss", False)
def adds_scalars(node: Any) -> bool:
    return bool(node.name() == "AddBackward0" and not node._input_metadata[0].shape)


# The rest have no fallback. If one fails, the tensor stays where it is, and a note names it.


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor, which need not be coalesced."""
    return tensor._indices(), tensor._values()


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
