"""Runs code that asks for `cuda` on the CPU, where PyTorch's own errors are exact."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

_LEGACY_TYPES = "Bool Byte Char Short Int Long Half BFloat16 Float Double".split()


def _mapped(device: Any) -> Any:
    if isinstance(device, torch.device):
        return torch.device("cpu") if device.type == "cuda" else device
    asks = type(device) is int or (isinstance(device, str) and device.partition(":")[0] == "cuda")
    return "cpu" if asks else device


def _default_is_cuda() -> bool:
    """`torch.get_default_device()` would make a tensor on the GPU to learn its index."""
    modes = _get_current_function_mode_stack()
    devices = [mode.device for mode in modes if isinstance(mode, DeviceContext)]
    return bool(devices) and devices[-1].type == "cuda"


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.cuda:
            memory_format = kwargs.get("memory_format", torch.preserve_format)
            return args[0].to("cpu", memory_format=memory_format)
        if func is Tensor.pin_memory:
            return args[0].clone()
        if func is Tensor.to and len(args) > 1:
            args = (args[0], _mapped(args[1]), *args[2:])
        elif func is Tensor.type and len(args) > 1 and isinstance(args[1], str):
            args = (args[0], args[1].replace("torch.cuda.", "torch."), *args[2:])
        if kwargs.get("device") is not None:
            kwargs["device"] = _mapped(kwargs["device"])
        elif func in _device_constructors() and _default_is_cuda():
            kwargs["device"] = "cpu"
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return func(*args, **kwargs)


class _GeneratorType(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch._C.Generator)

    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return torch._C.Generator(_mapped(device))


def _in_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _Mode():
            return function(*args, **kwargs)

    return call


@contextmanager
def on_cpu() -> Iterator[None]:
    """Map this thread's requests for a CUDA device to the CPU, and run compiled code eagerly."""
    autocast, restore = torch.autocast.__init__, torch.serialization.default_restore_location

    def autocast_on_cpu(self: Any, device_type: str, dtype: Any = None, *a: Any, **k: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        autocast(self, device_type, dtype, *a, **k)

    # A mode is off while it handles `backward`, and hooks and custom Functions run in there.
    backward = _in_mode(torch.autograd.graph._engine_run_backward)
    patches: list[tuple[Any, str, Any]] = [
        (torch, "Generator", _GeneratorType("Generator", (), {})),
        (torch.autocast, "__init__", autocast_on_cpu),
        (torch.serialization, "default_restore_location", lambda s, at: restore(s, _mapped(at))),
        (torch.autograd, "_engine_run_backward", backward),
        *((torch.cuda, f"{t}Tensor", getattr(torch, f"{t}Tensor")) for t in _LEGACY_TYPES),
    ]
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for owner, name, value in patches:
            stack.enter_context(patch.object(owner, name, value))
        stack.enter_context(_Mode())
        yield
