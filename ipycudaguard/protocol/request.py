"""The base of every message. Its type argument is the type of the reply."""

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

R = TypeVar("R")
Route = tuple[type, Callable[[Any], Any]]


class Request(Generic[R]):
    @classmethod
    def handled_by(cls, handler: Callable[[Self], R]) -> Route:
        """Pair the request with a handler, in a way that lets mypy check the two."""
        return cls, handler
