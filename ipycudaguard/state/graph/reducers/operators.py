"""Custom operators and `torch.compile`, which each process must set up for itself."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch._library.custom_ops import CustomOpDef

from ipycudaguard.state.graph.kinds import Description, Inline, Kind, pairs
from ipycudaguard.state.graph.reducers.registry import reduces


# The operator looks these up at each call.
_RULES = ("_abstract_fn", "_setup_context_fn", "_backward_fn")


def _fill(op: Any, devices: list[Any], kernels: list[Any], *rest: Any) -> None:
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


OPERATOR = Kind("torch.operator", CustomOpDef, _fill)


@reduces(CustomOpDef)
def _operator(op: Any, encoder: EncoderView) -> Description:
    return Description(
        OPERATOR,
        (op._namespace, op._name, op._schema, op._init_fn, Inline(op._tags)),
        (
            *pairs(op._backend_fns),
            Inline(getattr(op, rule) for rule in _RULES),
            op._vmap_fn,
            Inline(map(Inline, _casts(op).items())),
            Inline(pairs(op._torch_dispatch_fns)),
        ),
    )


def _make_compiler(backend: Any, options: list[Any]) -> Any:
    return torch._dynamo.optimize(backend, **dict(options))


COMPILER = Kind("torch.compiler", _make_compiler)


@reduces("torch._dynamo.eval_frame.OptimizeContext")
def _compiler(context: Any, encoder: EncoderView) -> Description:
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
    given = (Inline(option) for option in options.items() if option[1] is not None)
    return Description(COMPILER, (backend, Inline(given)))
