"""Runs a function when CUDA starts. Every kernel loads this file, so it imports nothing."""

from collections.abc import Callable
from typing import Any


def at_first_use(cuda: Any, function: Callable[[], None]) -> None:
    """If this fails, protection says that it could not start."""
    cuda._lazy_call(function)
