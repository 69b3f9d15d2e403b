"""Answers what libraries ask about the GPU as they are imported, and leaves the driver untouched.

A process that has asked the driver anything cannot fork a worker. So each question goes to a child,
which asks the real driver and ends. A library that does more than ask touches the driver as usual.
"""

import contextlib
import functools
import inspect
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from ipycudaguard.compat.methods import wrapped_method

_QUESTIONS = ("_cuda_getDeviceCount", "_cuda_getDevice", "_show_config")
# These start CUDA only to ask one of the questions.
_ASKING = ("current_device", "get_device_properties")


@contextlib.contextmanager
def answered_by_children() -> Iterator[None]:
    native, cuda = sys.modules["torch"]._C, sys.modules["torch.cuda"]
    with contextlib.ExitStack() as stack:

        @functools.cache
        def ask(question: Callable[..., Any], *args: Any) -> Any:
            if answer := _in_child(stack.close, functools.partial(question, *args)):
                return pickle.loads(answer)
            return question(*args)  # It fails there, and the library must see how.

        def start(usual: Callable[[], None]) -> None:
            callers = (frame.function for frame in inspect.stack(0)[1:3])
            if not any(name in _ASKING for name in callers):
                usual()

        for name in filter(vars(native).__contains__, _QUESTIONS):
            stack.enter_context(wrapped_method(native, name, ask))
        if hasattr(cuda, "_lazy_init") and "_get_device_properties" not in vars(cuda):
            # The start of CUDA defines this name.
            cuda._get_device_properties = functools.partial(ask, _properties)  # type: ignore[attr-defined]
            stack.callback(vars(cuda).pop, "_get_device_properties", None)
            stack.enter_context(wrapped_method(cuda, "_lazy_init", start))
        yield


def _properties(card: int) -> types.SimpleNamespace:
    cuda = sys.modules["torch.cuda"]
    cuda.init()
    found = cuda._get_device_properties(card)
    fields = {name: getattr(found, name) for name in dir(found) if not name.startswith("_")}
    plain = {name: v if type(v) in (bool, int, float) else str(v) for name, v in fields.items()}
    return types.SimpleNamespace(**plain)


def _in_child(prepare: Callable[[], None], question: Callable[[], Any]) -> bytes:
    """The pickled answer, or nothing."""
    ours, theirs = os.pipe()
    if not (child := os.fork()):
        try:
            prepare()
            os.write(theirs, pickle.dumps(question()))
        finally:
            os._exit(0)
    os.close(theirs)
    with open(ours, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    return answer
