"""Stands between every import and the machinery that performs it."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ipycudaguard.compat.methods import wrapped_method


def around_imports(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """`wrapper` gets the usual function, and then its arguments. The first is the module's name."""
    return wrapped_method(sys.modules["_frozen_importlib"], "_find_and_load", wrapper)
