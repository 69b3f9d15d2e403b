"""The state of this process's CUDA context. Asking creates no context, and imports no torch."""

import contextlib
import sys

from ipycudaguard.compat.driver import exempt_from_captures
from ipycudaguard.diagnose.exceptions import first_line, is_fatal
from ipycudaguard.report.error import GuardRefused
from ipycudaguard.report.messages import note


def has_context() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and bool(cuda.is_initialized())


def devices() -> list[int]:
    """The GPUs on which this process has a context."""
    if not has_context():
        return []
    from ipycudaguard.compat import pytorch

    return list(filter(pytorch.has_context, range(sys.modules["torch.cuda"].device_count())))


def fatal_error(wait: bool = False) -> RuntimeError | None:
    """The error that a dead context gives to every call.

    Without `wait` this returns at once, however much work is queued, and so it knows only of the
    kernels that have already failed. A stuck kernel or collective would make a wait endless.
    """
    for device in devices():
        cuda = sys.modules["torch.cuda"]
        try:
            if wait:
                cuda.synchronize(device)
            elif not cuda.is_current_stream_capturing():
                with exempt_from_captures():
                    cuda.default_stream(device).query()
        except RuntimeError as error:
            if is_fatal(error):
                return error.with_traceback(None)
    return None


def is_idle() -> bool:
    """Whether all the work on each GPU's default stream has ended without a fault."""
    if not (used := devices()):
        return True
    cuda = sys.modules["torch.cuda"]
    with contextlib.suppress(RuntimeError), exempt_from_captures():
        is_capturing = cuda.is_current_stream_capturing()
        return not is_capturing and all(cuda.default_stream(device).query() for device in used)
    return False


def context_error() -> str | None:
    """What has killed the context, in CUDA's words, or None."""
    error = fatal_error()
    return first_line(error) if error else None


def require_context() -> None:
    if error := context_error():
        raise GuardRefused(note("nothing-ran-dead", error=error))
