"""The state of the kernel's own CUDA context."""

import sys

from ipycudaguard.diagnose.exceptions import first_line
from ipycudaguard.report.error import GuardRefused
from ipycudaguard.report.messages import note


def has_context() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and hasattr(torch, "cuda") and torch.cuda.is_initialized())


def context_error() -> str | None:
    """What killed the context, or None. This waits for the device, and creates no context."""
    if not has_context():
        return None
    from ipycudaguard.diagnose import errors  # which imports torch

    error = errors.context_error()
    return first_line(error) if error else None


def require_context() -> None:
    if error := context_error():
        raise GuardRefused(note("nothing-ran-dead", error=error))
