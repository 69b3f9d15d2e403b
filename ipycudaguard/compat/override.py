"""Puts a Python function in front of one of PyTorch's kernels, and takes it away again."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ipycudaguard.compat.pytorch import hide_from_dynamo

# It gets the kernel to launch, which takes no arguments, and then the op's arguments and keywords.
Interceptor = Callable[[Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]

# How our kernels are labelled in the dispatcher's own listing.
_LABEL = "ipycudaguard"
_OUR_PACKAGES = (__package__, "ipycudaguard.rules")


class Override:
    """Making one installs it, for the overload `namespace::name` at one dispatch key."""

    def __init__(self, name: str, key: str, intercept: Interceptor) -> None:
        self._name, self._key, self.intercept = name, key, intercept
        self._install()

    def remove(self) -> bool:
        """Returns False, and stays, if a later override may still call this one."""
        # The listing is slow to make, and there is no need for it while our kernel is in front.
        if f"at {_LABEL}:" not in repr(self._kernel_in_front()):
            covered = rf"^{self._key}(\[alias\])? \(inactive\): registered at {_LABEL}:"
            if re.search(covered, torch._C._dispatch_dump(self._name), re.MULTILINE):
                return False
        self._library.reset()
        return True

    def _kernel_in_front(self) -> Any:
        # An alias key has no kernel of its own to ask for. It serves the CPU's key among others.
        served = "CPU" if self._key.startswith("Composite") else self._key
        return torch.library.get_kernel(self._name, getattr(torch._C.DispatchKey, served))

    def _install(self) -> None:
        self._original = self._kernel_in_front()
        # `torch.library.Library` also books the op in a global set, and its removal would strike
        # out the entry of whoever overrode the op before us.
        namespace = self._name.partition("::")[0]
        library: Any = torch._C._dispatch_library("IMPL", namespace, "", _LABEL, 0)
        self._library = library
        with _without_override_warning():
            library.impl(self._name, self._key, self._kernel, True)
        hide_from_dynamo(Override._kernel.__code__)

    def _kernel(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.intercept(lambda: self._launch(keys, args, kwargs), args, kwargs)
        except BaseException as error:
            # The traceback should read as if PyTorch had raised the error with nothing between.
            below = error.__traceback__
            while below and below.tb_frame.f_globals.get("__package__") in _OUR_PACKAGES:
                below = below.tb_next
            error.__traceback__ = below
            raise

    def _launch(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._original.call_boxed(keys, *args, **kwargs)
        except RuntimeError as error:
            if "SafeKernelFunction has been invalidated" not in str(error):
                raise
        # The kernel beneath was itself an override, and its owner has removed it.
        self._library.reset()
        self._install()
        return self._original.call_boxed(keys, *args, **kwargs)


@contextmanager
def _without_override_warning() -> Iterator[None]:
    # `catch_warnings` would make Python forget which warnings it has shown, and show them again.
    filters: Any = warnings.filters
    ignore = ("ignore", re.compile("(?s).*Overriding a previously registered"), Warning, None, 0)
    filters.insert(0, ignore)
    try:
        yield
    finally:
        filters.remove(ignore)
