"""The worker's copies of the notebook's objects, and its calls on those that stayed behind."""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ipycudaguard.state import settings
from ipycudaguard.state.atlas import Atlas
from ipycudaguard.state.calls import PROXY, Call
from ipycudaguard.state.decode import Parcel
from ipycudaguard.state.kinds import Inline, is_a
from ipycudaguard.state.memory import Arena
from ipycudaguard.state.replica import Replica
from ipycudaguard.state.watch import MISSING, Path
from ipycudaguard.worker.link import KernelOutOfReach, Link
from ipycudaguard.worker.proxy import SPECIAL_METHODS, Proxy, proxy_class


class Copies(Replica):
    spends_records = True

    def __init__(self, atlas: Atlas, link: Link, outbound: Arena, inbound: Arena) -> None:
        super().__init__(atlas)
        self.link, self.outbound, self.inbound = link, outbound, inbound
        self.namespace: dict[str, Any] = atlas.specials["namespace"]
        # Each variable as the kernel has it.
        self.bound: dict[str, Any] = {}
        self.patch: Callable[[dict[Path, Any]], object] = lambda slots: None
        self._unpacking = False
        self.makers[PROXY.name] = self._proxy
        # What the kernel's objects can reach too, so that it must agree around every call.
        self._shared: set[int] = set()
        self._shared_names: set[str] = set()
        self._explored: dict[int | None, bool] = {None: False}

    def substitute(self, index: int) -> object:
        reason = self.failures[index]
        self.notes.append(
            (
                index,
                f"{{}} could not be copied to the worker ({reason}), so it stays in the kernel, "
                "where its calls run unguarded. `%%cudaguard --inline` checks them.",
            )
        )
        return self._proxy(index, "Proxy", [], list(SPECIAL_METHODS))

    def unpack(self, parcel: Parcel, arena: Arena) -> tuple[list[Any], list[int]]:
        self._unpacking = True
        try:
            return super().unpack(parcel, arena)
        finally:
            self._unpacking = False

    def receive(self, parcel: Parcel) -> list[Any]:
        values, touched = self.unpack(parcel, self.outbound)
        self.mark(touched)
        return values

    def bind(self, variables: dict[str, Any]) -> None:
        self.namespace.update(variables)
        self.bound.update(variables)

    def fetch(self, name: str) -> bool:
        """Bring a variable that no code named. Returns whether the notebook has it."""
        if name in self.bound or not self.link.reachable:
            return False
        with self.link.turn():
            parcel, bindings, differing = self.link.call("fetch", name)
            self.atlas.differing |= differing
            values = self.receive(parcel)
            self.patch(bindings.slot_values(values))
            arrived = bindings.variables.items()
            self.bind({n: values[at] for n, at in arrived if n not in self.namespace})
        return name in self.namespace

    def forward(
        self, index: int | None, operation: str, name: str, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Do something to an object in the kernel, or with no index, call `args[0]` there."""
        with self.link.turn():
            if self._unpacking:  # a call would number new objects that the parcel has numbered
                raise KernelOutOfReach("it needs an object that stays in the kernel")
            start, call = self.inbound.end, Call(self)
            own = call.pack([("", Inline((Inline(args), kwargs)))], self.inbound)
            if call.shared or index not in self._explored:
                parcel = self._send([("", value) for value in call.shared], [])
                self._explored[index] = self._share(*self.link.call("share", index, parcel))
            random = self._explored[index] and operation in ("invoke", "call")
            streams = settings.capture(settings.RANDOM) if random else {}
            rebound = [
                (variable, value)
                for variable in self._shared_names
                if (value := self.namespace.get(variable, MISSING))
                is not self.bound.get(variable, MISSING)
                and value is not MISSING
            ]
            self.bound.update(rebound)
            changed = self.changes(sorted(self._shared), with_bytes=True).updated
            request = (own, self._send(rebound, changed), streams)
            reply = self.link.call("call", index, operation, name, *request)
            parcel, own, streams, names, sharing = reply
            values = self.receive(parcel)
            self.bind(dict(zip(names, values, strict=False)))
            call.shared += values[len(names) :]
            ((raised, result),), _ = call.unpack(own, self.outbound)
            settings.apply(settings.RANDOM, streams)
            self._share(*sharing)
            self.inbound.end = start
        if raised:
            raise result
        return result

    def release(self) -> None:
        """Let go of every copy. Its original lives on, so no finalizer may run for it."""
        held = list(self.table.objects.values())
        for value in held:
            if type(value) is weakref.finalize:
                value.detach()
        classes = {id(type(value)): type(value) for value in held}
        with _no_finalizers(list(classes.values())):
            del held, classes
            value = None
            vars(self).clear()
            gc.collect()
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def _send(self, roots: list[tuple[str, Any]], updated: list[int]) -> Parcel:
        parcel = self.pack(roots, self.inbound, updated)
        self.mark(parcel.records)
        return parcel

    def _share(self, indexes: list[int], names: list[str], random: bool = False) -> bool:
        self._shared.update(indexes)
        self._shared_names.update(names)
        return random

    def _proxy(self, index: int, name: str, class_path: list[str], methods: list[str]) -> Proxy:
        return proxy_class(name, tuple(methods))(self.forward, index, class_path)


@contextlib.contextmanager
def _no_finalizers(classes: list[type]) -> Iterator[None]:
    finalizers = {
        owner: vars(owner)["__del__"]
        for cls in classes
        for owner in cls.__mro__
        if "__del__" in vars(owner) and not is_a(vars(owner)["__del__"], type(object.__init__))
    }
    del classes[:]
    for owner in finalizers:
        type.__setattr__(owner, "__del__", lambda self: None)
    try:
        yield
    finally:
        for owner, finalizer in finalizers.items():
            if owner.__module__ != "__main__":  # the notebook's classes end with the cell
                type.__setattr__(owner, "__del__", finalizer)
