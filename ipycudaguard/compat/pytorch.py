"""Private parts of PyTorch. The kernels' overrides and the settings have files of their own."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ipycudaguard.compat.methods import wrapped_method
from ipycudaguard.compat.probe import private

_HIDING = "hiding our own tensor code from modes and subclasses"
BACKWARD = "placing a fault within backward"
_WRAPPED = "recognising tensors that a subclass or a transform wraps"
_REMEMBERING = "remembering the indices that have passed a check"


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


def own_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a `DTensor`, and any other tensor itself. It starts no collective."""
    shard = getattr(tensor, "_local_tensor", None) if type(tensor).__name__ == "DTensor" else None
    return tensor if shard is None else shard


@private("reading the arguments of ops", None)
def schema_arguments(op: Any) -> list[Any] | None:
    return list(op._schema.arguments)


@private(_REMEMBERING, None)
def version_and_owner(tensor: Tensor) -> tuple[int, Tensor] | None:
    """The version, and the tensor whose views share that counter."""
    return tensor._version, tensor if tensor._base is None else tensor._base


@private(_REMEMBERING, None)
def tensors_on(storage: UntypedStorage) -> int | None:
    # The storage's Python object holds one reference, and each tensor on it another.
    return torch._C._storage_Use_Count(storage._cdata) - 1


@private(BACKWARD, None)
def running_node() -> tuple[str, int] | None:
    """The name and the number of the autograd node that this thread is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node.name(), node._sequence_nr())


@private(BACKWARD, False)
def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def has_context(device: int) -> bool:
    """Without the private API only the current device is asked, so that no context is created."""
    known = _has_primary_context(device)
    return device == torch.cuda.current_device() if known is None else known


@private("watching the health of every GPU", None)
def _has_primary_context(device: int) -> bool | None:
    return bool(torch._C._cuda_hasPrimaryContext(device))  # type: ignore[attr-defined]


@private("hiding the checks from `torch.compile`", None)
def hide_from_dynamo(code: Any) -> None:
    """Without this, an eager op after a graph break would have its check compiled."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


@private("protecting compiled code", nullcontext())
def around_compiling(change: Callable[[Any, Any], Any]) -> AbstractContextManager[None]:
    """`change` gets Inductor's back end and a graph, and may return another back end to use."""

    def compile_graph(usual: Any, backend: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        if type(backend) is torch._TorchCompileInductorWrapper:
            backend = change(backend, graph) or backend
        return usual(backend, graph, *args, **kwargs)

    return wrapped_method(torch._TorchCompileInductorWrapper, "__call__", compile_graph)
