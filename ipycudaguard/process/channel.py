"""Calls in both directions over one private socket. Whoever waits for a reply also serves."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from ipycudaguard.state.replica import no_collection


class Disconnected(BaseException):
    """The other process is gone. No handler for ordinary errors should swallow this."""


class Channel:
    def __init__(self, fd: int) -> None:
        self.connection: Connection[Any, Any] = Connection(fd)
        # The object whose methods the other side may call.
        self.server: object = None
        # Blocks until there is a message. The kernel relays output and keeps time meanwhile.
        self.wait: Callable[[], None] = lambda: None

    def call(self, name: str, *args: Any) -> Any:
        self.send("call", name, args)
        return self.reply()

    def reply(self) -> Any:
        """Serve the other side's calls until it answers ours."""
        while True:
            what, *rest = self.receive()
            if what == "return":
                return rest[0]
            if what == "raise":
                raise rest[0]
            self.answer(*rest)

    def answer(self, name: str, args: tuple[Any, ...]) -> None:
        try:
            result = getattr(self.server, name)(*args)
        except Remote as remote:
            self.send("raise", remote.error)
        else:
            self.send("return", result)

    def send(self, *message: Any) -> None:
        try:
            self.connection.send(message)
        except ConnectionError:
            raise Disconnected from None

    def receive(self) -> Any:
        self.wait()
        try:
            with no_collection():
                return self.connection.recv()
        except (EOFError, OSError):
            raise Disconnected from None

    def close(self) -> None:
        self.connection.close()


class Remote(Exception):
    """Raised by a served method, to raise `error` in its caller."""

    def __init__(self, error: BaseException) -> None:
        self.error = error
