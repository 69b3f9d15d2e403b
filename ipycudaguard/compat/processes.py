"""Private parts of `multiprocessing` and of PyTorch's launcher. It imports nothing new."""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class _Bootstrap:
    """Stands for the method that a new process begins with, and adds no frame to its stack."""

    def __init__(self, usual: "Any", prepare: "Callable[[Any], None]") -> None:
        self._usual, self._prepare = usual, prepare

    def __get__(self, process: "Any", owner: type) -> "Any":
        # A debugger in the parent may look the method up too.
        if getattr(process, "_parent_pid", os.getpid()) != os.getpid():
            self._prepare(process)
        return self._usual.__get__(process, owner)


def before_each_run(module: "Any", prepare: "Callable[[Any], None]") -> None:
    """Call `prepare(process)` in each new child of `multiprocessing.process`, before its `run`."""
    usual = vars(module.BaseProcess).get("_bootstrap")
    if usual is not None and not isinstance(usual, _Bootstrap):
        module.BaseProcess._bootstrap = _Bootstrap(usual, prepare)


def spawn_index(process: "Any") -> "int | None":
    """The number that `torch.multiprocessing.spawn` has given the process, if that started it."""
    target, arguments = getattr(process, "_target", None), getattr(process, "_args", ())
    if getattr(target, "__module__", None) != "torch.multiprocessing.spawn":
        return None
    return next((argument for argument in arguments if type(argument) is int), None)
