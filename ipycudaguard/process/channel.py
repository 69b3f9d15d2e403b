"""Requests in both directions over one private socket. Whoever waits for a reply also serves."""

import contextlib
import io
import pickle
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from ipycudaguard.diagnose.exceptions import summary
from ipycudaguard.protocol.request import R, Request, Route
from ipycudaguard.state.graph.payload import no_collection

# The first byte of a message says what it is, even if the rest cannot be unpickled.
_CALL, _NOTIFY, _RETURN, _RAISE = b"C", b"N", b"R", b"E"


class Disconnected(BaseException):
    """The other process is gone. No handler for ordinary errors should swallow this."""


class RemoteError(Exception):
    """A handler raises this to have its argument raised in the caller."""


class Channel:
    def __init__(self, fd: int, wait: Callable[[], None] | None = None) -> None:
        """`wait` blocks until there is a message, and may do other work meanwhile."""
        self.connection: Connection[Any, Any] = Connection(fd)
        self._wait = wait
        self._handlers: dict[type, Callable[[Any], Any]] = {}

    @contextlib.contextmanager
    def serving(self, *routes: Route) -> Iterator[None]:
        before, self._handlers = self._handlers, self._handlers | dict(routes)
        try:
            yield
        finally:
            self._handlers = before

    def call(self, request: Request[R]) -> R:
        return self.post(request)()

    def post(self, request: Request[R]) -> Callable[[], R]:
        """Send now. The result waits for the reply, and replies come in the requests' order."""
        self._send(_CALL, request)
        return self._reply

    def notify(self, request: Request[None]) -> None:
        """Send a request that gets no reply."""
        self._send(_NOTIFY, request)

    def serve_one(self) -> None:
        self._serve(self._receive())

    def close(self) -> None:
        self.connection.close()

    def _reply(self) -> Any:
        while (message := self._receive())[:1] in (_CALL, _NOTIFY):
            self._serve(message)
        if message[:1] == _RAISE:
            raise _load(message)
        return _load(message)

    def _serve(self, message: bytes) -> None:
        try:
            request = _load(message)
        except MemoryError:
            raise
        except Exception as error:  # Display data may hold an object of the cell's own class.
            self._send(_RAISE, pickle.UnpicklingError(summary(error)))
            return
        try:
            reply = _RETURN, self._handlers[type(request)](request)
        except RemoteError as remote:
            reply = _RAISE, remote.args[0]
        if message[:1] == _CALL:
            self._send(*reply)

    def _send(self, tag: bytes, value: object) -> None:
        # The connection's own pickler would share a tensor through a listener in this process.
        data = io.BytesIO()
        data.write(tag)
        pickle.dump(value, data, pickle.HIGHEST_PROTOCOL)
        try:
            self.connection.send_bytes(data.getbuffer())
        except ConnectionError:
            raise Disconnected from None

    def _receive(self) -> bytes:
        if self._wait:
            self._wait()
        try:
            return self.connection.recv_bytes()
        except (EOFError, OSError):
            raise Disconnected from None


def _load(message: bytes) -> Any:
    with no_collection():
        return pickle.loads(memoryview(message)[1:])
