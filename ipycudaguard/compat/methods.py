"""Puts our own code in front of a method of someone else's object, where it offers no hook."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def wrapped_method(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` is called with the usual method, and then with the arguments."""
    usual, own, active = getattr(owner, name), name in vars(owner), True

    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(usual, *args, **kwargs) if active else usual(*args, **kwargs)

    vars(owner)[name] = method
    try:
        yield
    finally:
        active = False
        if vars(owner).get(name) is method:  # Otherwise a later wrapper still calls this one.
            del vars(owner)[name]
            vars(owner).update({name: usual} if own else {})
