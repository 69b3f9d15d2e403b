"""Host memory of a special sort: pinned for the GPU, or shared with child processes."""

import contextlib
import shutil

import torch

from ipycudaguard.compat import driver_start
from ipycudaguard.state.graph.reducers.registry import EncoderView


def pinned(storage: torch.UntypedStorage, encoder: EncoderView) -> tuple[bool, ...]:
    """A further argument for a pinned storage's copy. A recovery file must open with no GPU."""
    # `pin_memory` starts the driver, but not `torch.cuda`.
    may_be = torch.cuda.is_initialized() or driver_start.has_started()
    may_be = may_be and storage.device.type == "cpu"
    may_be = may_be and not encoder.table.device_is_lost  # A dead context would raise.
    return (True,) if may_be and not encoder.table.is_saved and storage.is_pinned() else ()


def shared(storage: torch.UntypedStorage, encoder: EncoderView) -> tuple[bool, ...]:
    """Further content for a shared storage's copy, so that what a fork writes to it is seen."""
    if storage.device.type != "cpu" or encoder.table.is_saved or not storage.is_shared():
        return ()
    with contextlib.suppress(OSError):
        # A container may have only 64 MB of it, and a loader's next batches need room too.
        if shutil.disk_usage("/dev/shm").free < 2 * storage.nbytes():
            encoder.table.note(storage, "no-shared-memory")
            return ()
    return (True,)
