"""Collects what a cell has changed into the payload that goes back to the kernel."""

import subprocess
from typing import Any

import torch

from ipycudaguard.compat import random_streams, torch_settings
from ipycudaguard.introspection import MISSING, is_a
from ipycudaguard.protocol.to_worker import ERROR_LABEL, Outcome
from ipycudaguard.proxy.tables import is_on_device
from ipycudaguard.report.messages import note
from ipycudaguard.state import differences
from ipycudaguard.state.containers import Inline
from ipycudaguard.state.graph import memory
from ipycudaguard.state.graph.changes import ChangeDetector
from ipycudaguard.state.graph.encode import Digester
from ipycudaguard.state.graph.library_changes import movable
from ipycudaguard.state.graph.lost import LOST
from ipycudaguard.state.graph.memory import BlobFile, HostMemory
from ipycudaguard.state.graph.payload import Payload
from ipycudaguard.state.graph.transfer import add_bytes, outline
from ipycudaguard.state.modules import assignments
from ipycudaguard.state.provenance import COMPILER_GLOBALS
from ipycudaguard.worker import residents, side_effects, tracebacks, views
from ipycudaguard.worker.copies import Copies

# A `with` block around a training loop sets these only for a while, so a snapshot leaves them out.
_TEMPORARY = (
    "grad mode",
    "autocast mode",
    "anomaly mode",
    "attention kernels",
    "torch's default device",
    "torch's global hooks",
)
_NEED_A_CONTEXT = (
    random_streams.CUDA,
    "the share of each GPU's memory",
    torch_settings.CURRENT_DEVICE,
)
_LARGE = 1 << 20
_NOT_VARIABLES = ("__warningregistry__", "__builtins__", *COMPILER_GLOBALS)


class Packer:
    def __init__(
        self, copies: Copies, detector: ChangeDetector, file: BlobFile, outcome: Outcome
    ) -> None:
        self.copies, self.file, self.outcome = copies, file, outcome
        self.detector, self.table = detector, detector.table
        # A snapshot has a detector of its own. Only the last payload leaves objects behind.
        self._is_last = detector is copies.detector
        self._payload = Payload()
        self._roots: list[tuple[str, Any]] = []
        # Large host blocks wait, with their digests, so that each can be freed as it is written.
        self._blocks: list[tuple[int, HostMemory, int]] = []
        copies.released.take_back(detector)

    def pack_result(self, source: str, shown: list[object], error: BaseException | None) -> None:
        outcome = self.outcome
        if not outcome.reusable:
            self._leave_out_device()
        updated = self._add_changes(source, _NEED_A_CONTEXT if outcome.host_only else ())
        outcome.results = [self._add("_", result) for result in shown]
        if error:
            frames = tracebacks.frames(error, self.table.namespace)
            outcome.error = self._add(ERROR_LABEL, Inline((error, frames)))
        sent = self.table.next
        self._finish(updated)
        table, targets = self.table, assignments.targets(source)
        outcome.losses += differences.of_new_sets(table, sent, source)
        libraries = table.resolver.watcher.libraries()
        outcome.losses += assignments.native_settings(
            targets, table.namespace, table.resolver, libraries
        )
        outcome.losses += side_effects.notes()

    def pack_snapshot(self, source: str) -> None:
        self._finish(self._add_changes(source, _TEMPORARY))
        self.write_blocks()
        self.outcome.losses += self.table.take_notes()

    def needs_room(self) -> bool:
        """Whether to let go of the copies first, so that few bytes are held twice."""
        is_large = sum(block.size for _, block, _ in self._blocks) > 4 * memory.CHUNK
        # What stays behind may run code as it goes, as a generator runs its `finally`.
        return is_large and all(kind != LOST.name for kind, _, _ in self._payload.records.values())

    def write_blocks(self) -> None:
        while self._blocks:
            index, block, final = self._blocks.pop()
            blob = self.file.put(block)
            if not blob or blob.digest != final:
                raise RuntimeError("a tensor or an array was written to after the cell had ended")
            self._payload.blobs[index] = blob

    def _add(self, label: str, value: Any) -> int:
        """Returns the value's position in the payload."""
        self._roots.append((label, value))
        return len(self._roots) - 1

    def _leave_out_device(self) -> None:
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

    def _add_changes(self, source: str, but_settings: tuple[str, ...]) -> list[int]:
        """Add the modules' edits, the variables and the settings. Returns the changed objects."""
        table, outcome, bindings = self.table, self.outcome, self.outcome.bindings
        namespace, modules = table.namespace, self.copies.modules
        outcome.freed = self.copies.released.freed(self.detector)
        assigned = assignments.edits(assignments.targets(source), namespace, table.resolver)
        edits, stuck = movable(modules.edits(assigned, table.resolver.differing), Digester(table))
        if self._is_last:
            modules.will_undo(edits, assigned)
        outcome.losses += [note("library-state-stays", name=name) for name in stuck]
        updated, outcome.replaced = self.detector.changes(self.detector.everything())
        gone = {id(table.objects[index]) for index in outcome.replaced}
        for name, value in list(namespace.items()):
            rebound = table.variables.get(name, MISSING) is not value or id(value) in gone
            if rebound and not name.startswith(_NOT_VARIABLES):
                bindings.variables[name] = self._add(name, value)
        bindings.deleted = [name for name in table.variables if name not in namespace]
        bindings.add_edits(edits, self._add)
        outcome.early, late = self.copies.changed_settings(but_settings)
        bindings.settings = {name: self._add(name, value) for name, value in late.items()}
        return updated

    def _finish(self, updated: list[int]) -> None:
        table, sent = self.table, self.table.next
        known = [index for index in table.owners if index in self.detector.signatures]
        payload, owners = outline(table, self._roots, updated)
        self.outcome.payload = self._payload = payload
        self._roots = []
        for index in owners:
            self._add_bytes(index)
        unsent = (index for index in known if index not in payload.records)
        payload.updates[:0] = list(filter(self._add_bytes, unsent))
        self._note_losses(payload, sent)
        assigned = {name: table.namespace[name] for name in self.outcome.bindings.variables}
        self.outcome.losses += differences.of_numbers(table, assigned)
        self.outcome.losses += views.notes(table, updated, sent)

    def _add_bytes(self, index: int) -> bool:
        """Returns whether the object's bytes differ from the kernel's."""
        block = self.table.memory(index)
        if not (isinstance(block, HostMemory) and block.owned and block.size >= _LARGE):
            return add_bytes(self.table, index, self._payload, self.file)
        if (final := memory.digest(block)) == self.table.digests.get(index):
            return False
        self._blocks.append((index, block, final))
        return True

    def _note_losses(self, payload: Payload, sent: int) -> None:
        """One line for each variable that leaves something behind. The error is no variable."""
        table, stayed, lost = self.table, dict[str, str](), dict[str, str]()
        for index, (kind, args, _) in payload.records.items():
            if kind != LOST.name or args[1] or (root := table.root(index)) == ERROR_LABEL:
                continue
            value, path, what = table.objects[index], table.path(index), args[0]
            if token := self._is_last and residents.admit(value, table, sent):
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
