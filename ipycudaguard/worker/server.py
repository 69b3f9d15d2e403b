"""The worker's life: it answers the kernel, and cleans up between cells."""

from __future__ import annotations

import contextlib
import gc
import os
import resource
import traceback
from typing import Any, NoReturn

import torch
from ipywidgets import Widget

from ipycudaguard.diagnose.crash import record_crashes
from ipycudaguard.process.channel import Channel, Disconnected
from ipycudaguard.process.template import import_quietly
from ipycudaguard.state import settings
from ipycudaguard.state.atlas import Atlas, specials
from ipycudaguard.state.memory import Arena
from ipycudaguard.state.reducers import load_kinds
from ipycudaguard.worker import shell, streams
from ipycudaguard.worker.copies import Copies
from ipycudaguard.worker.link import Link
from ipycudaguard.worker.messages import Job, Outcome
from ipycudaguard.worker.mirror import Mirror
from ipycudaguard.worker.run import Run

load_kinds("torch")
_shell, _mirror = shell.shell(), Mirror()


def prepare() -> None:
    """Do in the template what each worker would otherwise do for itself."""
    _mirror.refresh()


class Server:
    """What the kernel may ask of a worker."""

    def __init__(self, link: Link, outbound: Arena, inbound: Arena) -> None:
        self.link, self.outbound, self.inbound = link, outbound, inbound
        self.last: Run | None = None
        outbound.request = lambda index: link.call("advance", index)

    def compare(self, early: dict[str, Any], *modules: Any) -> Any:
        settings.apply(settings.EARLY, early)
        return _mirror.compare(*modules)

    def warm(self, modules: list[str], cuda: bool) -> None:
        """Get ready while the user reads the last report."""
        import_quietly(modules)
        _mirror.refresh()
        if cuda:
            with contextlib.suppress(RuntimeError):  # the next cell will meet it, and say so
                torch.cuda.synchronize()

    def run(self, job: Job) -> Outcome:
        streams.install()
        _shell.configure(job.shell)
        self.inbound.end = 0
        copies = Copies(
            Atlas(_mirror.watch, specials(_shell)), self.link, self.outbound, self.inbound
        )
        if not job.from_nothing:
            shell.Main.fetch = copies.fetch
        # A widget needs the kernel's comms, and must outlive this process, so it is born there.
        Widget.__new__ = lambda cls, *args, **kwargs: copies.forward(
            None, "call", "", (cls, *args), kwargs
        )
        self.link.begin()
        self.last = run = Run(job, _shell, _mirror, copies)
        outcome = run.perform()
        if run.cleans_up_first:
            self.link.end()  # no destructor may reach the kernel
            self.clean_up()
            self.link.begin()
        run.deliver()
        self.link.end()
        if outcome.reusable and outcome.used_cuda:
            self.clean_up()  # the kernel may need this room on the card for the results
        return outcome

    def clean_up(self) -> None:
        if self.last:
            shell.Main.fetch = lambda name: False
            self.last.clean_up()
            self.last = None


def serve(descriptors: dict[str, int], looks: dict[str, Any]) -> NoReturn:
    """Answer the kernel until it hangs up. Destructors abort in a dead context, so none runs."""
    try:
        for stream, number in (("stdout", 1), ("stderr", 2)):
            os.dup2(descriptors[stream], number)
            os.close(descriptors.pop(stream))
        for fd in descriptors.values():
            os.set_inheritable(fd, False)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core of this size takes minutes
        shell.resemble(looks)
        record_crashes(descriptors["crash"])
        channel = Channel(descriptors["channel"])
        _shell.link = link = Link(channel)
        server = Server(link, Arena(descriptors["outbound"]), Arena(descriptors["inbound"]))
        channel.server = server
        channel.send("return", os.getpid())
        while True:
            if not _mirror.watch.snapshots:
                prepare()
            _, name, args = channel.receive()
            channel.answer(name, args)
            if name == "run" and not (server.last and not server.last.outcome.reusable):
                del args
                server.clean_up()
                _mirror.refresh()
                gc.freeze()
    except Disconnected:
        os._exit(0)
    except BaseException:
        traceback.print_exc(file=streams.STDERR)
    os._exit(1)
