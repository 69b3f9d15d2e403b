"""Private parts of PyTorch that show its ops, its autograd graphs and its allocator at work."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipycudaguard.compat.probe import private
from ipycudaguard.compat.pytorch import BACKWARD, hide_from_dynamo


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    from torch.utils._pytree import tree_map_only

    return tree_map_only(Tensor, function, tree)


@private("finding tensors without storage", True)
def has_storage(tensor: Tensor) -> bool:
    return bool(torch._C._has_storage(tensor))


@private(BACKWARD, -1)
def latest_node_number() -> int:
    return torch._C._autograd._get_sequence_nr() - 1


@private(BACKWARD, False)
def in_function_apply() -> bool:
    """`Function.apply` turns forward-mode gradients off, as otherwise only inference mode does."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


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


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor, which need not be coalesced."""
    return tensor._indices(), tensor._values()
