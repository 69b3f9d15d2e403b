"""Finds the variables that a cell can reach, and packs them for the worker."""

import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import xxhash

from ipycudaguard.introspection import MISSING, defining_module, is_a
from ipycudaguard.kernel.cells import Cell
from ipycudaguard.protocol.to_kernel import Bindings, Fetched, NextChunk
from ipycudaguard.proxy.tables import is_bulk
from ipycudaguard.report.messages import note
from ipycudaguard.state import differences, settings
from ipycudaguard.state.graph.encode import Encoder, canonical
from ipycudaguard.state.graph.kinds import NAMED, Description, Record
from ipycudaguard.state.graph.library_changes import movable
from ipycudaguard.state.graph.memory import Blob, BlobFile, Block
from ipycudaguard.state.graph.table import ObjectTable
from ipycudaguard.state.graph.transfer import add_bytes
from ipycudaguard.state.modules import assignments
from ipycudaguard.state.modules.assignments import Target
from ipycudaguard.state.modules.comparison import ModuleComparison
from ipycudaguard.state.modules.places import Edit
from ipycudaguard.state.provenance import (
    COMPILER_GLOBALS,
    imported_by,
    is_user_module,
    is_users,
    user_imports,
)
from ipycudaguard.state.reach import Mentions, mentions, overwritten

# IPython's record of inputs and outputs, which holds on to every result.
_HISTORY = r"_{1,3}|_i{1,3}|_i?\d+|_[iod]h|In|Out|__\w+__|_exit_code"
BOOKKEEPING = re.compile("|".join([_HISTORY, *(f"{start}.*" for start in COMPILER_GLOBALS)]))
_STREAMED = 1 << 20
SHELL_BUILTINS = ("get_ipython", "exit", "quit", "open")


class Inputs:
    """Gathers variables, and all that their code names in turn, into one payload."""

    def __init__(self, table: ObjectTable, comparison: ModuleComparison) -> None:
        self.table, self.comparison = table, comparison
        self.namespace, self.resolver = table.namespace, table.resolver
        self._user_modules: set[str] = set()
        self._streams: dict[int, Iterator[int | None]] = {}
        self._deleted: set[str] = set()
        # The libraries' modules whose state the cell can use or change.
        self.libraries: list[str] = []
        # The modules in which the variables and their code name something.
        self._modules: set[str] = set()
        # The records, encoded values and batches of the variables, without patches and settings.
        self._state: tuple[dict[int, Record], list[Any]] = {}, []
        self._begin()

    def gather(
        self, cell: Cell, code: types.CodeType, targets: set[Target], random: dict[str, Any]
    ) -> list[str]:
        """`targets` is what earlier cells have assigned to. Returns notes on what is not exact."""
        resolver, comparison = self.resolver, self.comparison
        patches = comparison.library_patches(resolver.differing)
        with resolver.announcing(self._user_module):
            targets = targets | assignments.targets(cell.source)
            self._edit(assigned := assignments.edits(targets, self.namespace, resolver))
            self._reach(mentions(code), but=overwritten(cell.source))
            self.encoder.drain(self._observe)
            values = [self.payload.values[at] for at in self.bindings.variables.values()]
            self._state = dict(self.encoder.records), values + self.encoder.batches
            notes = differences.of_code(self.table, code, cell.source)

            self.libraries = comparison.watcher.libraries_reached(self._modules)
            state = comparison.library_state(self.libraries) if self.libraries else []
            edits, stuck = movable([*assigned, *patches, *state], self.encoder)
            self._edit(edits[len(assigned) :])
            notes += [note("library-state-stays", name=name) for name in stuck]
            notes += comparison.too_large(self.libraries)
            notes += assignments.native_settings(targets, self.namespace, resolver, self.libraries)

            for name, value in (settings.capture(settings.LATE) | random).items():
                self.bindings.settings[name] = self._add(name, settings.freeze(value))
            self._finish()
        return notes + differences.of_numbers(self.table, self.table.variables)

    def gather_dropped(self, cell: Cell) -> None:
        """Add what the cell only deletes or replaces, so that its memory comes free too."""
        replaced = (name for name in overwritten(cell.source) if is_bulk(self.namespace.get(name)))
        with self.resolver.announcing(self._user_module):
            for name in sorted({*self._deleted, *replaced}):
                self._variable(name)
            self._finish()

    def write(self, blob_file: BlobFile, streamed: Callable[[Block], bool]) -> None:
        """Add the bytes. Large blocks that may be `streamed` wait until `next_chunk` asks."""
        window = None
        for index in self.encoder.owners:
            if (memory := self.table.memory(index)).size >= _STREAMED and streamed(memory):
                window = blob_file.reserve_window() if window is None else window
                self.payload.blobs[index] = Blob(window, memory.size, None)
                self._streams[index] = blob_file.stream(memory, window)
            else:
                add_bytes(self.table, index, self.payload, blob_file)

    def next_chunk(self, request: NextChunk) -> int | None:
        self.table.digests[request.index] = digest = next(self._streams[request.index])
        if digest is not None:
            del self._streams[request.index]
        return digest

    def fetch(self, name: str, blob_file: BlobFile) -> Fetched:
        """Pack one more variable, while the cell runs."""
        self._begin()
        with self.resolver.announcing(self._user_module):
            self._variable(name)
            self._finish()
        self.write(blob_file, streamed=lambda memory: False)
        return Fetched(self.payload, self.bindings, self.resolver.differing)

    def digest(self) -> int:
        """Of the variables' state as it was sent, to tell whether a replay starts from it too."""
        records, values = self._state
        hasher = xxhash.xxh3_128()
        for value in values:
            hasher.update(canonical(value))
        for index, record in records.items():
            hasher.update(canonical((record, self.table.digests.get(index))))
        return hasher.intdigest()

    def _begin(self) -> None:
        self.encoder, self.bindings = Encoder(self.table), Bindings()
        self.payload = self.encoder.payload

    def _reach(self, found: Mentions, but: frozenset[str] | set[str] = frozenset()) -> None:
        in_strings = {word for word in found.words if found.reads_text or self._is_cheap(word)}
        names = (found.read - but) | in_strings
        if found.everything:
            names |= {name for name in self.namespace if not BOOKKEEPING.fullmatch(name)}
        for name in sorted(names):
            self._variable(name)
        self._deleted |= found.deleted
        self._modules |= found.imports
        for module in imported_by([found]):
            self._user_module(module)

    def _variable(self, name: str) -> None:
        value = self.namespace.get(name, MISSING)
        shell = self.resolver.specials["shell"]
        stock = name in SHELL_BUILTINS and shell.user_ns_hidden.get(name) is value
        if value is MISSING or stock or name in self.table.variables:
            return
        self.table.variables[name] = value
        self.bindings.variables[name] = self._add(name, value)
        if self.resolver.special(value) in ("namespace", "main", "shell"):
            self._reach(Mentions(everything=True))

    def _edit(self, edits: list[Edit]) -> None:
        self.bindings.add_edits(edits, self._add)

    def _finish(self) -> None:
        self.encoder.drain(self._observe)
        unsent = self._deleted - self.table.variables.keys()
        self.bindings.deleted = sorted(unsent & self.namespace.keys())
        self.table.owners |= self.encoder.owners

    def _add(self, label: str, value: object) -> int:
        return self.payload.add(label, self.encoder.root(label, value))

    def _is_cheap(self, name: str) -> bool:
        """Whether a variable costs nothing to send, in case a library looks it up by name."""
        value = self.namespace.get(name, MISSING)
        if is_a(value, types.ModuleType):
            return not is_user_module(value.__name__)
        return type(value) in (bool, int, float) or (is_a(value, type) and not is_users(value))

    def _observe(self, value: Any, description: Description) -> None:
        if description.kind is NAMED:
            self._modules.add(description.args[1])
        elif type(value) is types.FunctionType and not description.kind.by_reference:
            if value.__globals__ is self.namespace:
                self._reach(mentions(value.__code__))
            elif is_user_module(defining_module(value)):
                self._user_module(defining_module(value))

    def _user_module(self, name: str) -> None:
        known = self._user_modules
        if name not in known:
            names = [module for module in user_imports(name) if module not in known]
            known.update(names)
            self._edit(self.comparison.user_patches(names, self.resolver.differing))
