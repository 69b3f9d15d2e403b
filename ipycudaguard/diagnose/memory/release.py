"""Lets go of the activations of a step that ran out of memory, so that a smaller one can fit.

Python keeps the last error's frames for a debugger, and so the failed step's whole graph.
"""

import gc
import itertools
from typing import Any

from torch import Tensor

from ipycudaguard.compat import bare
from ipycudaguard.compat.cpython import frame_locals, unbind
from ipycudaguard.diagnose import exceptions
from ipycudaguard.diagnose.names import children
from ipycudaguard.introspection import is_a, items

_PASSES = ("Module._wrapped_call_impl", "Tensor.backward", "_engine_run_backward")


def release_activations(error: BaseException) -> None:
    """The frames of a forward or backward pass go whole. Those above keep all but graphs.

    A training function's own variables, such as its model or its results, may be the only copies.
    """
    for link in exceptions.chain(error):
        entry = exceptions.field(link, "__traceback__")
        while entry:
            frame, beneath = entry.tb_frame, entry.tb_next
            if frame.f_code.co_name != "<module>":
                unbind(frame, [n for n, held in frame_locals(frame).items() if _is_graph(held)])
            if beneath and beneath.tb_frame.f_code.co_qualname in _PASSES:
                entry.tb_next = None
            entry = entry.tb_next
    # Formatting the traceback has left the frames in reference cycles.
    gc.collect()


def _is_graph(value: Any) -> bool:
    """Whether it is a result that autograd tracks, or a model's output that holds one."""
    is_output = is_a(value, tuple) or (is_a(items(value), dict) and type(value) is not dict)
    parts = (part for _, part in itertools.islice(children(value), 8)) if is_output else [value]
    return any(is_a(part, Tensor) and bare.attribute(part, "grad_fn") is not None for part in parts)
