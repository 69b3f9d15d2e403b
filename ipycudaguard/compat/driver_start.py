"""Asks whether this process has started the CUDA driver, without starting it."""

import ctypes
import functools
from typing import Any


def has_started() -> bool:
    # Until `cuInit` has been called, this fails and starts nothing.
    return bool(_driver() and not _driver().cuDeviceGetCount(ctypes.byref(ctypes.c_int())))


@functools.cache
def _driver() -> Any:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
