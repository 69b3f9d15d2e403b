"""torch's modes and flags. None of this may create a CUDA context."""

import contextlib
import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

Row = tuple[Callable[[Any], Any], Callable[[Any, Any], object]]

CURRENT_DEVICE = "the current CUDA device"


def _named(getter: str, setter: str, names: str) -> dict[str, str]:
    return {getter.format(name): setter.format(name) for name in names.split()}


_PLAIN_FLAGS = """cudnn_enabled cudnn_benchmark cudnn_deterministic cudnn_depthwise_kernel qengine
    mkldnn_enabled mkldnn_deterministic nnpack_enabled miopen_immediate sm_carveout_experimental
    cublas_allow_fp16_accumulation cublas_allow_fp16_reduced_precision_reduction
    cublas_allow_bf16_reduced_precision_reduction cpu_allow_fp16_reduced_precision_reduction
    linalg_preferred_backend blas_preferred_backend cublaslt_prefer_grouped_gemm warnAlways
    math_sdp_allow_fp16_bf16_reduction deterministic_fill_uninitialized_memory
    autograd_fallback_mode graph_executor_optimize backcompat_broadcast_warn
    backcompat_keepdim_warn native_aot_enabled"""
_BARE_FLAGS = """check_sparse_tensor_invariants override_stale_capture_stream
    warn_on_accumulate_grad_stream_mismatch"""
_ATTENTION = "flash mem_efficient math cudnn overrideable"
_AUTOGRAD = "multithreading view_replay grad_layout_enforcement"
# For each row, its getters in `torch._C` with their setters. A torch may lack any of them.
FLAGS = {
    "torch's backend flags": _named("_get_{}", "_set_{}", _PLAIN_FLAGS)
    | _named("_{}", "_set_{}", _BARE_FLAGS)
    | _named("_cuda_get_{}", "_cuda_set_{}", "cudnn_benchmark_limit"),
    "attention kernels": _named("_get_{}_sdp_enabled", "_set_sdp_use_{}", _ATTENTION)
    | _named("_get_{}", "_set_{}", "sdp_priority_order"),
    "grad mode": _named("_is_{}_enabled", "_set_{}_enabled", _AUTOGRAD)
    | {"is_grad_enabled": "_set_grad_enabled"},
}
_OPS = ("all", "matmul", "conv", "rnn")
_PRECISIONS = [
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in _OPS),
]


def _get_flags(names: dict[str, str], torch: Any) -> dict[str, Any]:
    flags = {name: getattr(torch._C, name)() for name in names if hasattr(torch._C, name)}
    # A member of an enumeration is copied as its number, which is much faster.
    return {name: getattr(value, "value", value) for name, value in flags.items()}


def _set_flags(names: dict[str, str], torch: Any, flags: dict[str, Any]) -> None:
    for name, present in _get_flags(names, torch).items():
        if (value := flags.get(name, present)) != present:
            if hasattr(member := getattr(torch._C, name)(), "value"):
                value = type(member)(value)
            # The user has seen any warning that a setter gives, in the other process.
            with warnings.catch_warnings(action="ignore"):
                getattr(torch._C, names[name])(*(value if isinstance(value, tuple) else (value,)))


def _legacy(getter: Callable[[], Any]) -> Any:
    try:
        return getter()
    except RuntimeError:  # torch refuses to answer once the newer flags contradict it
        return None


@functools.cache
def _spend_warning(torch: Any) -> None:
    """torch 2.9 warns at the first use of the older flags, and that use is not the user's."""
    with warnings.catch_warnings(action="ignore"):
        _legacy(torch.get_float32_matmul_precision)


def _get_precision(torch: Any) -> list[Any]:
    _spend_warning(torch)
    legacy = (torch.get_float32_matmul_precision, torch._C._get_cudnn_allow_tf32)
    newer = [torch._C._get_fp32_precision_getter(*where) for where in _PRECISIONS]
    return [*map(_legacy, legacy), *newer]


def _set_precision(torch: Any, values: list[Any]) -> None:
    # The older setters write the newer flags too, so they go first, and only when they must.
    setters = [torch.set_float32_matmul_precision, torch._C._set_cudnn_allow_tf32]
    for where in _PRECISIONS:
        setters.append(lambda value, at=where: torch._C._set_fp32_precision_setter(*at, value))
    present = _get_precision(torch)
    for position, (setter, value) in enumerate(zip(setters, values, strict=True)):
        if value is not None and value != present[position]:
            setter(value)
            present = _get_precision(torch)


def _get_default_device(torch: Any) -> Any:
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and context.device


def _set_default_device(torch: Any, device: Any) -> None:
    torch.set_default_device(device)
    if device is None:  # torch 2.9.0 leaves a None there, on which get_default_device() raises
        del torch._GLOBAL_DEVICE_CONTEXT.device_context


def _set_if_changed(get: Callable[[Any], Any], put: Callable[[Any, Any], object]) -> Row:
    return get, lambda torch, value: get(torch) == value or put(torch, value)


def _get_autocast(torch: Any) -> list[Any]:
    states = [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")]
    return [torch.is_autocast_cache_enabled(), *states]


def _set_autocast(torch: Any, states: list[Any]) -> None:
    torch.set_autocast_cache_enabled(states[0])
    for device, (enabled, dtype) in zip(("cpu", "cuda"), states[1:], strict=True):
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)


def _hook_tables(torch: Any) -> dict[str, dict[Any, Any]]:
    modules = (sys.modules["torch.nn.modules.module"], sys.modules["torch.optim.optimizer"])
    members = (item for module in modules for item in vars(module).items())
    return {name: v for name, v in members if name.startswith("_global_") and isinstance(v, dict)}


def _set_hooks(torch: Any, hooks: dict[str, dict[Any, Any]]) -> None:
    for name, table in _hook_tables(torch).items():
        table.clear()
        table.update(hooks.get(name, {}))


def _notebook_operators(torch: Any) -> list[Any]:
    defined = list(torch._library.custom_ops.OPDEFS.values())
    return [op for op in defined if getattr(op._init_fn, "__module__", None) == "__main__"]


def _current_device(torch: Any) -> int:
    return int(torch.cuda.current_device()) if torch.cuda.is_initialized() else 0


@contextlib.contextmanager
def _keeping_device(torch: Any) -> Iterator[None]:
    """In torch 2.9, reading or setting a GPU's share makes that GPU the current one."""
    before = _current_device(torch)
    try:
        yield
    finally:
        if _current_device(torch) != before:
            torch.cuda._maybe_exchange_device(before)  # Unlike `set_device`, it opens no context.


def _may_ask(torch: Any, card: int) -> bool:
    """Whether the GPU's share can be read without opening a context on it."""
    harmless = torch.__version__ >= "2.14" or card == _current_device(torch)
    native = torch.cuda.get_allocator_backend() == "native"
    return bool((native and harmless) or torch._C._cuda_hasPrimaryContext(card))


def _memory_shares(torch: Any) -> dict[int, float]:
    """The limits that `set_per_process_memory_fraction` has set."""
    cuda = torch.cuda
    cards = range(cuda.device_count()) if cuda.is_initialized() else ()
    asked = [card for card in cards if _may_ask(torch, card)]
    with _keeping_device(torch):
        shares = {card: cuda.get_per_process_memory_fraction(card) for card in asked}
    # With no limit, `cudaMallocAsync` answers with a huge number.
    return {card: share for card, share in shares.items() if share < 1}


def _set_memory_shares(torch: Any, shares: dict[int, float]) -> None:
    with _keeping_device(torch):
        for card in shares | _memory_shares(torch):
            torch.cuda.set_per_process_memory_fraction(shares.get(card, 1.0), card)


ROWS: dict[str, Row] = {
    "torch's default dtype": _set_if_changed(
        lambda torch: torch.get_default_dtype(), lambda torch, v: torch.set_default_dtype(v)
    ),
    "torch's default device": _set_if_changed(_get_default_device, _set_default_device),
    CURRENT_DEVICE: _set_if_changed(
        _current_device, lambda torch, index: torch.cuda.set_device(index)
    ),
    "the share of each GPU's memory": _set_if_changed(_memory_shares, _set_memory_shares),
    "autocast mode": (_get_autocast, _set_autocast),
    "anomaly mode": (
        lambda torch: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda torch, mode: torch.set_anomaly_enabled(*mode),
    ),
    "deterministic algorithms": _set_if_changed(
        lambda torch: torch.get_deterministic_debug_mode(),
        lambda torch, mode: torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1),
    ),
    "torch's threads": _set_if_changed(
        lambda torch: torch.get_num_threads(), lambda torch, count: torch.set_num_threads(count)
    ),
    **{
        row: (functools.partial(_get_flags, names), functools.partial(_set_flags, names))
        for row, names in FLAGS.items()
    },
    "float32 precision": (_get_precision, _set_precision),
    "flushing denormal numbers": _set_if_changed(
        # There is no getter, but the flag acts on Python's own arithmetic too.
        lambda torch: sys.float_info.min / 2 == 0,
        lambda torch, flag: torch.set_flush_denormal(flag),
    ),
    "torch's print options": (
        lambda torch: dataclasses.asdict(torch._tensor_str.PRINT_OPTS),
        lambda torch, options: vars(torch._tensor_str.PRINT_OPTS).update(options),
    ),
    # Building an operator registers it, so there is nothing left to set.
    "the notebook's custom operators": (_notebook_operators, lambda torch, operators: None),
    "torch's global hooks": (
        lambda torch: {name: dict(table) for name, table in _hook_tables(torch).items() if table},
        _set_hooks,
    ),
}
