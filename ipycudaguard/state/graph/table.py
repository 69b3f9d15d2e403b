"""The object table: one index for each object, the same in kernel and worker, for one cell."""

import bisect
import contextlib
import copy
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from ipycudaguard.introspection import MISSING, attributes, is_a
from ipycudaguard.report.messages import note
from ipycudaguard.state.graph import finalizers
from ipycudaguard.state.graph.batches import FIRST_INDEX, PlainData
from ipycudaguard.state.graph.kinds import ANCHORED, SPECIAL, Description, Kind, Unmovable
from ipycudaguard.state.graph.lost import LOST, Lost
from ipycudaguard.state.graph.memory import Block
from ipycudaguard.state.modules.resolver import Resolver
from ipycudaguard.state.modules.watcher import is_constant

_BATCHED = (dict, list, tuple)


class ObjectTable:
    """Holds every object that has been sent, so that no id is reused while the cell lasts.

    Subclasses decide what becomes of an object that cannot move.
    """

    # Whether this process keeps its objects after sending them, as the kernel does.
    stays = False
    # Whether the objects go into a recovery file.
    is_saved = False
    # Whether long sequences of plain data are sent in batches.
    sends_batches = False
    # Whether to remember the batches that are sent, in case something here changes them.
    marks_batches = True
    # Whether a device assert has made the GPU's memory unreadable.
    device_is_lost = False

    def __init__(self, resolver: Resolver) -> None:
        self.resolver = resolver
        self.namespace: dict[str, Any] = resolver.specials["namespace"]
        # Each variable as the other process has it.
        self.variables: dict[str, Any] = {}
        # The other process's constants that have come, so that it can know them on their return.
        self.received_constants: dict[str, Any] = {}
        self.objects: dict[int, Any] = {}
        self.indexes: dict[int, int] = {}  # by id
        # The object or the variable through which each object was first reached.
        self.parents: dict[int, int | str] = {}
        self.next = 0
        self.plain = PlainData()
        # By id, the indexes of objects that the table has let go of, for the cell to free.
        self.released: dict[int, int] = {}
        self.hold_again: Callable[[], object] = lambda: None
        # Whether a payload is being made or built. Its objects' numbers are known on one side.
        self.is_numbering = False
        # The ids of the objects that were sent as copies, and not as names or proxies.
        self.copied: set[int] = set()
        # By id, how an object was sent, where it might have been sent in another way.
        self.kinds: dict[int, Kind] = {}
        # The objects that own bytes, and the digests of the bytes that the other process has.
        self.owners: dict[int, Kind] = {}
        self.digests: dict[int, int | None] = {}
        # Why an object could not be built here.
        self.failures: dict[int, str] = {}
        # Objects that are here already with the right bytes, and need only be filled.
        self.ready: dict[int, Any] = {}
        self.reducers: dict[int, tuple[type, Callable[..., Description]]] = {}
        # What makes an object here, where that is not its kind's own `make`.
        self.makers: dict[str, Callable[..., Any]] = {
            SPECIAL.name: resolver.specials.__getitem__,
            ANCHORED.name: resolver.anchor,
        }
        # In a `copy`: attributes that a reducer has taken from objects, and the cell gets back.
        self.set_aside: list[tuple[dict[str, Any], dict[str, Any]]] | None = None
        # Objects with a finalizer that were built only in part, or only for one call.
        self._unfinished: list[Any] = []
        self._notes: list[tuple[int, str, dict[str, str]]] = []
        self._addresses: list[tuple[int, int, Callable[[Any], Block]]] = []
        self._edges: dict[int, dict[int, str]] = {}

    def copy(self) -> Self:
        """A table on which to make a payload that the other process may never unpack."""
        twin = copy.copy(self)
        own = ("variables", "objects", "indexes", "parents", "copied", "kinds", "owners", "digests")
        for name in (*own, "ready", "plain", "released", "_addresses"):
            setattr(twin, name, getattr(self, name).copy())
        vars(twin).update(set_aside=[], _notes=[], _edges={}, hold_again=lambda: None)
        # Batches are numbered as they are unpacked, so none may be passed over.
        twin.sends_batches = False
        return twin

    def constants(self) -> dict[str, Any]:
        """By path, the numbers and strings that a global holds, such as `np.nan` or a sentinel."""
        variables = {
            f"__main__:{name}": value
            for name, value in list(self.namespace.items())
            if is_constant(value) and not name.startswith("_i")  # IPython keeps the inputs there.
        }
        return self.resolver.watcher.constants | variables | self.received_constants

    def divert(self, value: object, can_move: Callable[[object], bool]) -> Description | None:
        """A description that overrides the reducers, for an object that is about to be sent."""
        return None

    def stand_in(self, value: object, unmovable: Unmovable) -> Description:
        """What is sent in place of an object that cannot move."""
        cls, module = type(value), str(type(value).__module__).lstrip("_")
        name = cls.__name__ if module in ("builtins", "main__") else f"{module}.{cls.__name__}"
        return Description(LOST, (name, unmovable.quiet))

    def substitute(self, index: int) -> object:
        """What takes the place of an object that failed to build here."""
        return Lost(self.failures[index])

    @contextlib.contextmanager
    def numbering(self) -> Iterator[None]:
        before, self.is_numbering = self.is_numbering, True
        try:
            yield
        finally:
            self.is_numbering = before

    def put(self, index: int, value: object) -> None:
        self.objects[index] = value
        self.indexes.setdefault(id(value), index)
        if index >= self.next:
            self.next = index + 1

    def find(self, value: object) -> int | None:
        """The index of an object that the other process has, however it got there."""
        if id(value) in self.released:
            self.hold_again()
        if type(type(value)) is type and type(value) in _BATCHED:
            return self.at_address(id(value))
        return self.indexes.get(id(value))

    def at_address(self, address: int) -> int | None:
        index = self.indexes.get(address)
        if index is not None or not self.plain.objects or not 0 < address < 1 << 63:
            return index
        if (number := self.plain.number(address)) is None:
            return None
        self.require([FIRST_INDEX + number])
        return FIRST_INDEX + number

    def require(self, indexes: Iterable[int]) -> None:
        """Give each of these objects, which both processes have, its entry in `objects`."""
        for index in itertools.filterfalse(self.objects.__contains__, indexes):
            if index >= FIRST_INDEX:
                self.objects[index] = value = self.plain.objects[index - FIRST_INDEX]
                self.indexes[id(value)] = index
                self.parents[index] = self.plain.span(index - FIRST_INDEX).holder
                self.copied.add(id(value))
            elif self.released:
                self.hold_again()

    def record_kind(self, index: int, kind: Kind) -> None:
        if not kind.by_reference:
            self.copied.add(id(self.objects[index]))
        # An object that stays here has a stand-in on the other side, and has not been copied.
        if kind.name in ("instance", "hooked") or (kind.name == "proxy" and not self.stays):
            self.kinds[id(self.objects[index])] = kind

    def evict(self, index: int) -> None:
        """Make the object unknown, so that it is sent again as a new one."""
        self.indexes.pop(id(self.objects[index]), None)

    def never_finalize(self, value: object) -> None:
        """If the table is an object's last holder, its `__del__` does not run."""
        if finalizers.owners(value):
            self._unfinished.append(value)

    def forget(self, indexes: Iterable[int]) -> None:
        """Drop objects that were built for nothing, so that they can be built again."""
        for index in list(indexes):
            self.never_finalize(self.objects[index])
            self.copied.discard(id(self.objects[index]))
            self.kinds.pop(id(self.objects[index]), None)
            self.evict(index)
            for held in (self.objects, self.owners, self.digests, self.failures):
                held.pop(index, None)

    def clear(self) -> None:
        """Let go of every object. A traceback may hold the table itself for a long time."""
        with finalizers.suppressed(self._unfinished):
            for held in (self.variables, self.objects, self.indexes, self.parents, self.copied):
                held.clear()
            self.kinds, self.ready, self.set_aside = {}, {}, None
            self._unfinished.clear()
            self.plain.truncate()
        self.reducers, self.makers, self._edges, self.released = {}, {}, {}, {}
        self.hold_again = lambda: None

    def rebound(self, names: Iterable[str], new: bool) -> list[tuple[str, Any]]:
        """The variables that the other process must be sent again. `new` adds those it lacks."""
        present = ((name, self.namespace[name]) for name in names if name in self.namespace)
        sent = self.variables
        found = [(n, v) for n, v in present if v is not sent.get(n, MISSING if new else v)]
        self.variables.update(found)
        return found

    def note(self, value: object, code: str, **fields: str) -> None:
        """Tell the user what is inexact about an object."""
        if id(value) in self.indexes:
            self.note_at(self.indexes[id(value)], code, **fields)

    def note_at(self, index: int, code: str, **fields: str) -> None:
        """The note is worded later, when the object's `path` is known."""
        self._notes.append((index, code, fields))

    def take_notes(self) -> list[str]:
        """The notes so far, each of them once for each variable."""
        first: dict[object, str] = {}
        for index, code, fields in self._notes:
            if (key := (self.root(index), code, *fields.values())) not in first:
                path = self.path(index)
                first[key] = note(code, path=f"`{path}`" if path else "an object", **fields)
        self._notes.clear()
        return list(first.values())

    def memory(self, index: int) -> Block:
        find = self.owners[index].memory
        assert find
        return find(self.objects[index])

    def sizes(self, indexes: Iterable[int]) -> Counter[str]:
        """The bytes of tensors and arrays, by the variable that reaches them first."""
        sizes: Counter[str] = Counter()
        for index in indexes:
            sizes[self.root(index)] += self.memory(index).size
        return sizes

    def record_address(self, index: int, kind: Kind) -> None:
        """Remember where an object's bytes lie, to recognise other objects that share them."""
        if not (locate := kind.memory or kind.extent):
            return
        memory = locate(self.objects[index])
        if memory.device == "cpu" and memory.size:
            place = bisect.bisect(self._addresses, memory.address, key=lambda owner: owner[0])
            if not place or self._addresses[place - 1][:2] != (memory.address, index):
                self._addresses.insert(place, (memory.address, index, locate))

    def overlapping(self, value: object, address: int, size: int) -> tuple[Any, int, bool] | None:
        """Another owner of these bytes, their offset in it, and whether it has them all."""
        place = bisect.bisect(self._addresses, address + size - 1, key=lambda owner: owner[0])
        for _, index, locate in reversed(self._addresses[max(place - 2, 0) : place]):
            owner = self.objects.get(index, value)
            if owner is value or id(owner) not in self.indexes:
                continue
            memory = locate(owner)  # asked anew, since a storage may have moved
            offset = address - memory.address
            if -size < offset < memory.size:
                return owner, offset, offset >= 0 and offset + size <= memory.size
        return None

    def credit(self, value: object, container: object) -> None:
        """Name an object after this container, rather than the one that reached it first."""
        if id(value) in self.indexes and id(container) in self.indexes:
            self.parents[self.indexes[id(value)]] = self.indexes[id(container)]

    def root(self, index: int) -> str:
        """The label of the variable through which the object was first reached."""
        return self._ancestry(index)[0]

    def path(self, index: int) -> str:
        """How the user would write the object, as far as plain attributes and items lead."""
        text, chain = self._ancestry(index)
        above = None
        for parent, child in itertools.pairwise(chain[:13]):
            container = self.objects.get(parent)
            if attributes(container) is not self.objects.get(child):
                if parent not in self._edges:
                    self._edges[parent] = _edges(container, attributes(above) is container)
                if (edge := self._edges[parent].get(id(self.objects.get(child)))) is None:
                    break
                text += edge
            above = container
        return text

    def _ancestry(self, index: int) -> tuple[str, list[int]]:
        chain: dict[int, None] = {}
        step: int | str = index
        while isinstance(step, int) and step not in chain:
            chain[step] = None
            step = self.parents.get(step, "")
        return step if isinstance(step, str) else "", list(chain)[::-1]


def _edges(container: Any, as_attributes: bool) -> dict[int, str]:
    if is_a(container, dict):
        items = dict.items(container)
        if as_attributes:
            return {id(value): f".{key}" for key, value in items}
        return {id(value): f"[{key!r}]" for key, value in items if type(key) in (str, int)}
    if type(container) in (list, tuple, deque):
        return {id(value): f"[{position}]" for position, value in enumerate(container)}
    return _edges(attributes(container), True)
