"""Tries a private API. If a release has changed it, only the feature that needs it is lost."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from ipycudaguard.log import log
from ipycudaguard.report.messages import note

P = ParamSpec("P")
T = TypeVar("T")

# What Python raises when a name has gone, or a function takes other arguments.
CHANGED_API = (AttributeError, ImportError, TypeError)

# The features that this process has lost, each with the reason.
unavailable: dict[str, str] = {}
# A worker sets this. It sends `unavailable` to the kernel, which says each line only once.
silent = False


def give_up(feature: str, reason: object) -> None:
    """Say in one line, the first time, that `feature` is off."""
    if feature not in unavailable:
        unavailable[feature] = str(reason).partition("\n")[0][:200]
        log.warning("%s is off: %r", feature, reason)
        if not silent:
            line = note("feature-off", feature=feature, reason=unavailable[feature])
            print(line, file=sys.stderr)


def private(feature: str, fallback: Any) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Mark a function that uses a private API. It returns `fallback` if the API has changed."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def attempt(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return function(*args, **kwargs)
            except CHANGED_API as error:
                give_up(feature, error)
                return cast(T, fallback)

        return attempt

    return decorate


def switched_off(name: str) -> bool:
    """Whether the user has listed `name` in `IPYCUDAGUARD_DISABLE`."""
    return name in os.environ.get("IPYCUDAGUARD_DISABLE", "").lower().replace(",", " ").split()
