"""Collects what a cell has changed into the payload that goes back to the kernel."""

import subprocess
from typing import Any

import torch

from ipycudaguard.introspection import MISSING, is_a
from ipycudaguard.protocol.to_worker import ERROR_LABEL, Outcome
from ipycudaguard.proxy.tables import is_on_device
from ipycudaguard.report.messages import note
from ipycudaguard.state import addresses
from ipycudaguard.state.graph.changes import ChangeDetector
from ipycudaguard.state.graph.encode import Digester
from ipycudaguard.state.graph.library_changes import crossing
from ipycudaguard.state.graph.lost import LOST
from ipycudaguard.state.graph.memory import BlobFile
from ipycudaguard.state.graph.payload import Payload
from ipycudaguard.state.graph.transfer import outline
from ipycudaguard.state.modules import patches
from ipycudaguard.state.modules.holders import spelled
from ipycudaguard.state.modules.library_state import packed
from ipycudaguard.state.modules.patcher import ModulePatcher
from ipycudaguard.state.modules.provenance import COMPILER_GLOBALS
from ipycudaguard.worker import residents, side_effects, views
from ipycudaguard.worker.deferred import DeferredBytes

_NOT_VARIABLES = ("__warningregistry__", "__builtins__", *COMPILER_GLOBALS)


class Packer:
    def __init__(
        self, detector: ChangeDetector, patcher: ModulePatcher, outcome: Outcome, last: bool = True
    ) -> None:
        """Only the cell's `last` payload may leave objects behind in the worker."""
        self._last = last
        self.detector, self.table = detector, detector.table
        self.patcher, self.outcome = patcher, outcome
        self._roots: list[tuple[str, Any]] = []
        self._updated: list[int] = []

    def add(self, label: str, value: Any) -> int:
        """Returns the value's position in the payload."""
        self._roots.append((label, value))
        return len(self._roots) - 1

    def leave_out_device(self) -> None:
        """Take all that is on the GPU for unchanged, and an optimizer's counts of steps with it."""
        table, signatures = self.table, self.detector.signatures
        table.device_is_lost = self.outcome.host_only = True
        values = list(table.objects.values())
        optimizers = [value for value in values if is_a(value, torch.optim.Optimizer)]
        states = [own for value in optimizers for own in value.state.values() if is_a(own, dict)]
        counts = [
            part
            for own in states
            if any(map(is_on_device, own.values()))
            for part in own.values()
            if type(part) is torch.Tensor and not part.is_cuda
        ]
        storages = [count.untyped_storage() for count in counts]
        for value in (*filter(is_on_device, values), *counts, *storages):
            signatures.pop(table.indexes.get(id(value), -1), None)
        # A dead context cannot say which storages are pinned, and that must not count as a change.
        before = {index: signatures[index] for index in table.owners.keys() & signatures.keys()}
        self.detector.mark(i for i in before if is_a(table.objects[i], torch.UntypedStorage))
        signatures |= {
            i: was._replace(identity=signatures[i].identity) for i, was in before.items()
        }

    def add_changes(self, source: str) -> None:
        """Add the variables, objects, patches and libraries' entries that the cell has changed."""
        table, outcome, bindings = self.table, self.outcome, self.outcome.bindings
        namespace, libraries = table.namespace, self.patcher.libraries
        assigned = list(patches.assigned(patches.targets(source), namespace, table.resolver))
        slots = self.patcher.changes([p for p, inside in assigned if not inside], table.resolver)
        entries, stuck = crossing(libraries.changes(), Digester(table), slots)
        if self._last:
            libraries.will_undo(entries)
        outcome.losses += [note("library-state-stays", name=name) for name in stuck]
        self._updated, outcome.replaced = self.detector.changes(self.detector.everything())
        gone = {id(table.objects[index]) for index in outcome.replaced}
        for name, value in list(namespace.items()):
            rebound = table.variables.get(name, MISSING) is not value or id(value) in gone
            if rebound and not name.startswith(_NOT_VARIABLES):
                bindings.variables[name] = self.add(name, value)
        bindings.deleted = [name for name in table.variables if name not in namespace]
        for path, value in slots.items():
            bindings.slots[path] = None if value is MISSING else self.add(".".join(path), value)
        for path in (path for path, inside in assigned if inside):
            self.add(".".join(path), patches.read(path))
        for place, change in entries.items():
            bindings.holders[place] = self.add(spelled(place), packed(change))

    def finish(self, results: BlobFile) -> DeferredBytes:
        table, sent = self.table, self.table.next
        known = [index for index in table.owners if index in self.detector.signatures]
        payload, owners = outline(table, self._roots, self._updated)
        self.outcome.payload, deferred = payload, DeferredBytes(payload, results)
        for index in owners:
            deferred.add(table, index)
        unsent = (index for index in known if index not in payload.records)
        payload.updates[:0] = [index for index in unsent if deferred.add(table, index)]
        self._note_losses(payload, sent)
        assigned = {name: table.namespace[name] for name in self.outcome.bindings.variables}
        self.outcome.losses += addresses.notes(table, assigned)
        self.outcome.losses += side_effects.notes() if self._last else []
        self.outcome.losses += views.notes(table, self._updated, sent)
        return deferred

    def _note_losses(self, payload: Payload, sent: int) -> None:
        """One line for each variable that leaves something behind. The error is no variable."""
        table, stayed, lost = self.table, dict[str, str](), dict[str, str]()
        for index, (kind, args, _) in payload.records.items():
            if kind != LOST.name or args[1] or (root := table.root(index)) == ERROR_LABEL:
                continue
            value, path, what = table.objects[index], table.path(index), args[0]
            if token := self._last and residents.admit(value, table, sent):
                payload.records[index] = kind, [what, False, token], None
                code = "process-stays" if is_a(value, subprocess.Popen) else "resident"
                stayed.setdefault(root, note(code, path=path, type=what))
            elif table.parents[index] == path:
                lost.setdefault(root, note("lost", path=path, type=what))
            elif table.variables.get(root, MISSING) is table.namespace.get(root):
                lost.setdefault(root, note("new-part-lost", root=root, path=path, type=what))
            else:
                lost.setdefault(root, note("part-lost", path=path, type=what))
        self.outcome.losses += (stayed | lost).values()
