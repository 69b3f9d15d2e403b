"""Calls to the CUDA driver that PyTorch has no function for. On ROCm they do nothing."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

_CAPTURE_MODE_RELAXED = 2
_POINTER_IS_MANAGED = 8


@functools.cache
def _function(name: str) -> Any:
    try:
        # `PyDLL` keeps the GIL, which another thread would otherwise take at every check.
        return getattr(ctypes.PyDLL("libcuda.so.1"), name)
    except OSError:
        return lambda *args: None


@contextlib.contextmanager
def exempt_from_captures() -> Iterator[None]:
    """A graph's capture forbids every thread to wait or allocate, and is ruined if one does."""
    exchange = _function("cuThreadExchangeStreamCaptureMode")
    mode = ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED))
    exchange(mode)
    try:
        yield
    finally:
        exchange(mode)  # The first call left the earlier mode in it.


def is_managed(address: int) -> bool:
    """Whether the address is in managed memory. Ask only in a process that has a context."""
    answer = ctypes.c_uint(0)
    ask = _function("cuPointerGetAttribute")
    ask(ctypes.byref(answer), _POINTER_IS_MANAGED, ctypes.c_uint64(address))
    return bool(answer.value)


def has_started() -> bool:
    # Until this process has called `cuInit`, this fails and starts nothing.
    return bool(_function("cuDeviceGetCount")(ctypes.byref(ctypes.c_int())) == 0)
