"""Reads and restores random streams. Neither waits for the GPU, nor creates a CUDA context."""

import contextlib
import importlib
import inspect
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ipycudaguard.introspection import is_a

Streams = dict[str, Any]
CUDA = "CUDA's random streams"


def _state_bytes(generator: Any) -> bytes:
    from ipycudaguard.compat import pytorch  # This imports torch.

    with pytorch.no_torch_function(), pytorch.no_torch_dispatch():
        return bytes(generator.get_state().numpy())


def _state_tensor(torch: Any, state: bytes) -> Any:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _is_seeding(call: Any) -> bool:
    return bool(call and call[0].__module__ == "torch.cuda.random")


def _seeding(callback: Any) -> tuple[Any, ...]:
    """A queued callback, as the name and the arguments of the function that queued it."""
    held = inspect.getclosurevars(callback).nonlocals
    if "new_state" in held:
        return "set_rng_state", bytes(held["new_state"].numpy()), held["device"].index or 0
    return callback.__qualname__.partition(".")[0], *held.values()


def _get_cuda_random(torch: Any) -> list[tuple[Any, ...]]:
    """Each device's state, or else the seeding that waits for CUDA to start."""
    cuda = torch.cuda
    if cuda.is_initialized():
        states = enumerate(map(_state_bytes, cuda.default_generators))
        return [("set_rng_state", state, device) for device, state in states]
    waiting = [*cuda._queued_calls, *cuda._lazy_seed_tracker.get_calls()]
    return [_seeding(call[0]) for call in waiting if _is_seeding(call)]


def _set_cuda_random(torch: Any, steps: list[tuple[Any, ...]]) -> None:
    cuda = torch.cuda
    if steps == _get_cuda_random(torch):
        return
    # A seed left in the tracker would run last, and undo a state that is queued here.
    cuda._queued_calls[:] = [call for call in cuda._queued_calls if not _is_seeding(call)]
    cuda._lazy_seed_tracker.__init__()
    for name, *args in steps:
        if name == "set_rng_state":
            args[0] = _state_tensor(torch, args[0])
        getattr(cuda, name)(*args)


# Each global stream's module, and the functions that take that module to read and to restore it.
# A state is a few kilobytes of plain data, since one is kept for each cell that draws.
GLOBAL: dict[str, tuple[str, Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    "Python's random stream": (
        "random",
        lambda module: pickle.dumps(module.getstate()),
        lambda module, state: module.setstate(pickle.loads(state)),
    ),
    "NumPy's random stream": (
        "numpy.random",
        lambda module: pickle.dumps(module.get_state(legacy=False)),
        lambda module, state: module.set_state(pickle.loads(state)),
    ),
    "torch's random stream": (
        "torch",
        lambda torch: _state_bytes(torch.default_generator),
        lambda torch, state: torch.set_rng_state(_state_tensor(torch, state)),
    ),
    CUDA: ("torch", _get_cuda_random, _set_cuda_random),
}


def read() -> Streams:
    """The global streams of the libraries that are loaded."""
    rows = GLOBAL.items()
    return {
        name: get(sys.modules[module]) for name, (module, get, _) in rows if module in sys.modules
    }


def restore(streams: Streams) -> None:
    for name, state in streams.items():
        module, _, put = GLOBAL[name]
        put(importlib.import_module(module), state)


@contextlib.contextmanager
def kept(objects: Iterable[Any] = ()) -> Iterator[None]:
    """After the block, the global streams and the generators among `objects` are as they were."""
    import numpy as np
    import torch

    with contextlib.ExitStack() as stack:
        stack.callback(restore, read())
        for value in objects:
            if is_a(value, torch.Generator):
                stack.callback(value.set_state, value.get_state())
            elif type(value) is random.Random:
                stack.callback(value.setstate, value.getstate())
            elif type(value) is np.random.RandomState:
                stack.callback(value.set_state, value.get_state(legacy=False))
            elif is_a(value, np.random.Generator):
                stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        value = objects = ()  # The block may free any of them.
        yield
