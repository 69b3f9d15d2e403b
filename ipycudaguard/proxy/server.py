"""Serves the worker's calls on objects that stayed in the kernel.

Such an object may reach others that the worker has copies of: a widget's observer appends to a
list, or a generator reads a variable. Those are synced before and after every call. Tensors and
models are too large for that, so the user is told when the two sides disagree about one.
"""

import gc
import io
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from ipycudaguard.compat import cpython, torch_for_worker
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.diagnose.threads import report_of
from ipycudaguard.introspection import ATOMS, MISSING, defining_module, is_a, package, qualified
from ipycudaguard.protocol.request import Route
from ipycudaguard.protocol.to_kernel import PrepareCall, ProxyCall, ProxyReply, Synced
from ipycudaguard.proxy.objects import IsMethod
from ipycudaguard.proxy.tables import CallTable, is_bulk
from ipycudaguard.report.error import GuardRefused
from ipycudaguard.report.messages import note
from ipycudaguard.state import settings
from ipycudaguard.state.containers import Inline
from ipycudaguard.state.graph.changes import ChangeDetector
from ipycudaguard.state.graph.memory import BlobFile
from ipycudaguard.state.graph.payload import Payload
from ipycudaguard.state.graph.transfer import Roots, pack, unpack
from ipycudaguard.state.modules.fingerprints import fingerprint
from ipycudaguard.state.reach import mentions

_MOST_SYNCED = 500
_MOST_EXPLORED = 200_000
# The way through these leads to the whole kernel.
_NOT_EXPLORED = set("IPython ipykernel comm jupyter_client zmq asyncio tornado logging".split())


def user_threads() -> list[Any]:
    """The kernel's threads that run the user's code, and their functions."""
    found = ((thread, cpython.thread_target(thread)) for thread in threading.enumerate())
    return [part for pair in found for part in pair if fingerprint(part)[1] == "__main__"]


class ProxyServer:
    def __init__(
        self,
        detector: ChangeDetector,
        outbound: BlobFile,
        inbound: BlobFile,
        interruptible: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.table, self.detector = detector.table, detector
        self.outbound, self.inbound, self.interruptible = outbound, inbound, interruptible
        # The storages that `--lend` has emptied.
        self.lent: set[int] = set()
        self.checks = True
        self._checking: ExitStack | None = None
        # The kernel's own values of the variables that the cell has assigned so far.
        self._replaced: dict[str, Any] = {}
        self._used: dict[int, None] = {}
        self._synced: dict[int, None] = {}
        self._names: set[str] = set()
        # What each kernel object reaches that is not synced, and the tensors' versions then.
        self._unsynced: dict[int | None, dict[int, int | None]] = {}
        self._arguments: list[Any] = []
        self._start: int | None = None

    def routes(self) -> list[Route]:
        return [PrepareCall.handled_by(self._prepare), ProxyCall.handled_by(self._call)]

    def assigned(self) -> dict[str, Any]:
        """The cell's variables that the kernel has been sent for a proxy's sake."""
        namespace = self.table.namespace
        return {name: namespace[name] for name in self._replaced if name in namespace}

    def close(self) -> dict[str, Any]:
        """Take the cell's assignments back out of the kernel, and return them for the commit."""
        if self._checking:
            self._checking.close()
        namespace, replaced = self.table.namespace, self._replaced
        assigned = {name: namespace.pop(name) for name in self.assigned()}
        namespace.update({name: value for name, value in replaced.items() if value is not MISSING})
        self._replaced = {}
        return assigned

    def stale(self, changed_by_cell: Iterable[int]) -> Iterator[str]:
        """A note for each kernel object that worked on other values than the cell did."""
        table, changed = self.table, set(changed_by_cell)
        for index in self._used:
            for other, version in self._unsynced.get(index, {}).items():
                if other in changed or version != _version(table.objects[other]):
                    yield note("proxy-stale", path=table.path(index), other=table.root(other))
                    break

    def not_rolled_back(self) -> list[str]:
        touched = (*self._used, *(self._synced if self._used else ()))
        return sorted(self.table.variables.keys() & map(self.table.root, touched))

    def _prepare(self, request: PrepareCall) -> Synced:
        self._arguments = self._receive(request.arguments)
        target = None if request.target is None else self.table.objects[request.target]
        synced = self._explore(request.target, [target, *self._arguments, *user_threads()])
        return synced._replace(random_streams=not _is_front_end(target))

    def _call(self, request: ProxyCall) -> ProxyReply:
        table, call, random = self.table, CallTable(self.table), request.random
        rebound = dict(zip(request.updates.labels, self._receive(request.updates), strict=True))
        self._replaced = {n: table.namespace.get(n, MISSING) for n in rebound} | self._replaced
        table.namespace.update(rebound)
        table.variables.update(rebound)
        call.shared += self._arguments
        self._arguments = []
        ((args, kwargs),), copied = unpack(call, request.arguments, self.inbound)
        (in_arguments := ChangeDetector(call)).mark(copied)
        ours = random and settings.capture(settings.RANDOM)
        settings.apply(settings.RANDOM, random)
        try:
            with self.interruptible():
                raised, result = False, self._perform(request, args, kwargs)
        except BaseException as error:
            report_of(error)  # A stopped launch is described here, where its tensors are.
            raised, result = True, error.with_traceback(None)
        random = random and settings.capture(settings.RANDOM)
        settings.apply(settings.RANDOM, ours)  # they are the cell's, until it commits

        if self._start is not None:  # the worker has read the last call's bytes
            self.outbound.end = self._start
        self._start, given = self.outbound.end, len(call.shared)
        if request.operation == "get" and not raised and _may_be_mutated(result):
            call.pinned = id(result)
        mutated = in_arguments.changes(copied, with_bytes=True).updated
        answer = pack(call, [("", Inline((raised, result)))], self.outbound, mutated)
        variables = table.rebound(self._names, new=False)
        roots = [*variables, *(("", value) for value in call.shared[given:])]
        updates, synced = self._send(request.target, roots)
        return ProxyReply(updates, [name for name, _ in variables], answer, random, synced)

    def _send(self, target: int | None, roots: Roots) -> tuple[Payload, Synced]:
        table, batched = self.table, len(self.table.plain.objects)
        changed = self.detector.changes(self._synced, with_bytes=True).updated
        payload = pack(table, roots, self.outbound, changed)
        self.detector.mark(changed)
        if user_threads():
            self.detector.remember(payload.records)
        new = [index for index in payload.records if index not in changed]
        if target is not None:
            table.parents |= {index: target for index in new if not table.parents[index]}
            table.plain.credit(batched, target)
        copies = [table.objects[index] for index in new if id(table.objects[index]) in table.copied]
        copies += table.plain.objects[batched:]
        return payload, self._explore(target, copies)

    def _receive(self, payload: Payload) -> list[Any]:
        new = payload.records.keys() - self.table.objects.keys()
        values, touched = unpack(self.table, payload, self.inbound)
        for index in new & self.table.objects.keys():
            self.table.never_finalize(self.table.objects[index])
        self.detector.mark(index for index in touched if index in self._synced)
        return values

    def _perform(self, request: ProxyCall, args: Any, kwargs: Any) -> Any:
        index, operation, name = request.target, request.operation, request.attribute
        if index is None:
            return args[0](*args[1:], **kwargs)
        target = self.table.objects[index]
        if not self.lent.isdisjoint(self._unsynced.get(index, ())):
            raise GuardRefused(str(note("proxy-lent", path=self.table.path(index))))
        if "torch.cuda.graphs.CUDAGraph" in map(qualified, type(target).__mro__):
            raise GuardRefused(str(note("proxy-graph", path=self.table.path(index))))
        if operation == "get":
            value = getattr(target, name)
            bound = type(value) in (types.MethodType, types.BuiltinMethodType)
            return IsMethod if bound and value.__self__ is target else value
        self._used[index] = None
        if not _is_front_end(target):
            self._start_checks()
        if operation == "call" and any(map(is_bulk, (*args, *kwargs.values()))):
            self.table.note_at(index, "proxy-unguarded")
        if operation == "set":
            return setattr(target, name, *args)
        if operation == "delete":
            return delattr(target, name)
        return (target if operation == "call" else getattr(target, name))(*args, **kwargs)

    def _start_checks(self) -> None:
        """A bad launch in the kernel would kill the context that the worker is there to spare."""
        if self.checks and self._checking is None and "torch" in sys.modules:
            from ipycudaguard.diagnose.checking import checking

            checks = checking(Scope(self.table.namespace, ""), remembers=False)
            checks.requested, self._checking = False, ExitStack()
            self._checking.enter_context(checks)

    def _explore(self, index: int | None, starts: list[Any]) -> Synced:
        """Find what these objects reach, among the objects that the worker has copies of."""
        table, unsynced, names = self.table, self._unsynced.setdefault(index, {}), set[str]()
        synced: list[int] = []
        queue, seen = deque((start, False) for start in starts), set(map(id, starts))
        while queue and len(seen) < _MOST_EXPLORED:
            value, bulk = queue.popleft()
            bulk = bulk or (type(value) not in (list, dict, tuple) and is_bulk(value))
            if (at := table.find(value)) is not None and id(value) in table.copied:
                if bulk or len(synced) >= _MOST_SYNCED:
                    unsynced.setdefault(at, _version(value))
                elif at not in self._synced:
                    synced.append(at)
            for child in self._children(value, names):
                if id(child) not in seen and type(child) not in ATOMS:
                    seen.add(id(child))
                    queue.append((child, bulk))
        self._synced.update(dict.fromkeys(synced))
        self._names |= names
        self.detector.mark(synced)
        for at in self.detector.drifted(synced):
            self.detector.invalidate(at)
        return Synced(synced, sorted(names))

    def _children(self, value: Any, names: set[str]) -> Iterator[Any]:
        resolver, namespace = self.table.resolver, self.table.namespace
        if type(value) is types.FunctionType and value.__globals__ is namespace:
            found = mentions(value.__code__)
            names |= found.read | found.stored
            yield from (namespace.get(name) for name in found.read)
        if resolver.special(value) or is_a(value, (types.ModuleType, types.CodeType)):
            return
        library_class = is_a(value, type) and defining_module(value) != "__main__"
        if library_class or id(value) in resolver.watcher.index:
            return
        if package(defining_module(value)) not in _NOT_EXPLORED:
            yield from gc.get_referents(value)
            if _version(value) is not None and id(value) in self.table.copied:
                yield from _storage(value)


def _is_front_end(target: object) -> bool:
    """A file or a widget draws no random numbers, and launches nothing."""
    return target is None or is_a(target, io.IOBase) or hasattr(type(target), "comm")


def _version(value: Any) -> int | None:
    if not any(base.__name__ == "TensorBase" for base in type(value).__mro__):
        return None
    return 0 if value.is_inference() else int(torch_for_worker.version(value))


def _storage(tensor: Any) -> list[Any]:
    try:
        return [tensor.untyped_storage()]
    except (NotImplementedError, RuntimeError):  # sparse tensors have none
        return []


def _may_be_mutated(value: object) -> bool:
    return type(value) not in ATOMS and value is not IsMethod
