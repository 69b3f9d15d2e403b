"""What happens as PyTorch starts CUDA. Every kernel loads this file, so it imports no torch."""

import sys
from collections.abc import Callable
from typing import Any

from ipycudaguard.compat.probe import private


def at_first_use(cuda: Any, function: Callable[[], None]) -> None:
    """If this fails, protection says that it could not start."""
    cuda._lazy_call(function)


@private("ignoring a `CUDA_VISIBLE_DEVICES` that came too late", None)
def settle_count() -> None:
    """Once CUDA has started, count the cards that it really has, as torch 2.14 does by itself.

    torch 2.11 reads `CUDA_VISIBLE_DEVICES` again, and then refuses a card that holds tensors.
    """
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda._cached_device_count = torch._C._cuda_getDeviceCount()
