"""Typed requests over a socket, with a thread in the place of the other process."""

import contextlib
import socket
import threading
from dataclasses import dataclass

import pytest
import torch

from ipycudaguard.process.channel import Channel, Disconnected, RemoteError
from ipycudaguard.protocol.request import Request
from ipycudaguard.protocol.to_kernel import FetchVariable
from ipycudaguard.protocol.to_worker import Hello, WarmUp


@dataclass
class Unloadable(Request):
    def __reduce__(self):
        return int, ("not a number",)


@contextlib.contextmanager
def connected(routes):
    """`routes(far_end)` gives the handlers of the far end."""
    near, far = (Channel(end.detach()) for end in socket.socketpair())

    def serve():
        with contextlib.suppress(Disconnected), contextlib.closing(far), far.serving(*routes(far)):
            while True:
                far.serve_one()

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield near
    finally:
        near.close()
        thread.join()


def test_a_handler_may_call_back_before_it_replies():
    def routes(far):
        return [Hello.handled_by(lambda _: far.call(FetchVariable("pid")) + 1)]

    with connected(routes) as near, near.serving(FetchVariable.handled_by(lambda r: len(r.name))):
        assert near.call(Hello()) == 4


def test_a_notification_gets_no_reply_and_keeps_its_place():
    seen = []
    routes = [WarmUp.handled_by(seen.append), Hello.handled_by(lambda _: len(seen))]
    with connected(lambda _: routes) as near:
        near.notify(WarmUp(["json"], False))
        assert near.call(Hello()) == 1
    assert seen == [WarmUp(["json"], False)]


def test_a_tensor_crosses_by_value():
    tensor = torch.arange(3)
    with connected(lambda _: [Hello.handled_by(lambda _: tensor)]) as near:
        assert near.call(Hello()).tolist() == [0, 1, 2]
    assert not tensor.is_shared()


def test_errors_reach_the_caller_and_leave_the_channel_usable():
    def refuse(request):
        raise RemoteError(KeyError(request.name))

    routes = [FetchVariable.handled_by(refuse), Hello.handled_by(lambda _: 7)]
    with connected(lambda _: routes) as near:
        with pytest.raises(KeyError, match="model"):
            near.call(FetchVariable("model"))
        with pytest.raises(Exception, match="not a number"):
            near.call(Unloadable())
        assert near.call(Hello()) == 7


def test_a_peer_that_goes_is_noticed():
    def leave(_):
        raise Disconnected

    with connected(lambda _: [Hello.handled_by(leave)]) as near, pytest.raises(Disconnected):
        near.call(Hello())
