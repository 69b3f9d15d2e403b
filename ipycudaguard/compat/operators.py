"""The private fields of a custom operator and of a `torch.compile` context.

There is no fallback. If one has changed, the object stays where it is, and a note names it.
"""

import importlib
from typing import Any

import torch

OPERATOR_CLASS = "torch._library.custom_ops.CustomOpDef"
COMPILER_CLASS = "torch._dynamo.eval_frame.OptimizeContext"
# The operator looks these up at each call.
_RULES = ("_abstract_fn", "_setup_context_fn", "_backward_fn")


def define(*definition: Any) -> Any:
    return importlib.import_module("torch._library.custom_ops").CustomOpDef(*definition)


def definition(op: Any) -> tuple[Any, ...]:
    return op._namespace, op._name, op._schema, op._init_fn, op._tags


def registrations(op: Any) -> tuple[Any, ...]:
    """Its kernels by device, fake and autograd rules, vmap rule, casts, and rules by mode."""
    rules = [getattr(op, rule) for rule in _RULES]
    return op._backend_fns, rules, op._vmap_fn, _casts(op), op._torch_dispatch_fns


def register(op: Any, devices: list[Any], kernels: list[Any], *rest: Any) -> None:
    rules, vmap, casts, modes = rest
    for device, kernel in zip(devices, kernels, strict=True):
        if device not in op._backend_fns:
            op.register_kernel(device, kernel)
        op._backend_fns[device] = kernel
    vars(op).update(zip(_RULES, rules, strict=True))
    if vmap is not op._vmap_fn:
        op.register_vmap(vmap)
    for device, dtype in casts:
        if _casts(op).get(device) != dtype:
            op.register_autocast(device, dtype)
    for mode, rule in zip(*modes, strict=True):
        op.register_torch_dispatch(mode, rule)


def _casts(op: Any) -> dict[str, Any]:
    older = {device: getattr(op, f"_autocast_{device}_dtype", None) for device in ("cpu", "cuda")}
    return {d: dtype for d, dtype in getattr(op, "_autocast_dtype", older).items() if dtype}


def make_compiler(backend: Any, options: list[Any]) -> Any:
    return torch._dynamo.optimize(backend, **dict(options))


def compiler_arguments(context: Any) -> tuple[Any, dict[str, Any]]:
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    options = {
        "nopython": context.fullgraph,
        "dynamic": context._dynamic,
        "error_on_graph_break": context.error_on_graph_break,
        "dynamic_shapes": getattr(context, "_dynamic_shapes", None),
        "guard_filter_fn": getattr(context._hooks, "guard_filter_fn", None),
    }
    return backend, {name: value for name, value in options.items() if value is not None}
