"""What PyTorch's allocator has counted. Asking creates no context, and imports no torch."""

import sys

from ipycudaguard.diagnose.health import devices, has_context


def has_statistics() -> bool:
    """Whether PyTorch's allocator counts its memory. A pluggable one raises when it is asked."""
    return has_context() and sys.modules["torch.cuda"].get_allocator_backend() != "pluggable"


def reserved() -> int:
    """The bytes that PyTorch's allocator holds on all GPUs, as far as it says."""
    return _total("reserved_bytes.all.current")


def failed_allocations() -> int:
    """How often this process has run out of memory, as far as the allocator says."""
    return _total("num_ooms")


def _total(statistic: str) -> int:
    counted = devices() if has_statistics() else []
    return sum(sys.modules["torch.cuda"].memory_stats(n).get(statistic, 0) for n in counted)
