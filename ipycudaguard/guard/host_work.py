"""After a device assert, trims the worker's changes to those that need nothing from the GPU."""

from typing import Any

from ipycudaguard.guard.run import WorkerRun
from ipycudaguard.introspection import ATOMS, MISSING
from ipycudaguard.report import wording
from ipycudaguard.report.messages import note
from ipycudaguard.state.graph.lost import LOST, ON_DEVICE
from ipycudaguard.state.graph.payload import references
from ipycudaguard.state.graph.stored import reached, spread


class HostWork:
    """Whatever would need a new device tensor stays as it was. Only a list gets stand-ins."""

    def __init__(self, run: WorkerRun) -> None:
        table, outcome = run.transaction.table, run.outcome
        assert outcome.payload
        self.table, self.outcome, self.payload = table, outcome, outcome.payload
        table.require(self.payload.updates)
        new = {i: record for i, record in self.payload.records.items() if i not in table.objects}
        lost = (
            i for i, (kind, args, _) in new.items() if kind == LOST.name and args[0] == ON_DEVICE
        )
        self._incomplete = spread(new, dict.fromkeys(lost, "")).keys()
        on_device = (i for i in table.owners if table.memory(i).device.startswith("cuda"))
        # The variables with a part that stays as it was, and those that get stand-ins.
        self.old, self.with_gaps = run.sent.holders_of(on_device), set[str]()
        for index in [i for i in self.payload.updates if i in self.payload.records]:
            self._trim_update(index)
        self._trim_bindings()

    def notes(self) -> list[str]:
        """What `keep` says of the rest."""
        named = {"kept-not-device": self.old, "kept-with-gaps": self.with_gaps}
        variables = {code: sorted(filter(str.isidentifier, of)) for code, of in named.items()}
        return [note(code, names=wording.names(of)) for code, of in variables.items() if of]

    def _is_incomplete(self, encoded: Any) -> bool:
        return not self._incomplete.isdisjoint(references([encoded]))

    def _is_collection(self, encoded: Any) -> bool:
        return bool(self.payload.records[encoded[0]][0] in ("list", "dict"))

    def _trim_update(self, index: int) -> None:
        kind, _, content = self.payload.records[index]
        if not content or not self._is_incomplete(content):
            return
        name, value = self.table.root(index), self.table.objects[index]
        if kind == "list" and self._only_grew(value, content[0]):
            self.with_gaps.add(name)
            return
        self.old.add(name)
        if kind == "dict" and all(type(part) is list for part in content):
            pairs = [self._entry(name, value, *pair) for pair in zip(*content, strict=True)]
            kept = [pair for pair in pairs if pair]
            content[:] = [key for key, _ in kept], [item for _, item in kept]
        else:
            self.payload.updates.remove(index)
            del self.payload.records[index]

    def _only_grew(self, value: list[Any], items: Any) -> bool:
        return type(items) is not list or not self._is_incomplete(items[: len(value)])

    def _entry(self, name: str, old: dict[Any, Any], key: Any, item: Any) -> tuple[Any, Any] | None:
        if self._is_incomplete(key):
            return None
        if not self._is_incomplete(item):
            return key, item
        before = old.get(self.table.objects.get(key[0]) if type(key) is tuple else key, MISSING)
        if before is MISSING and self._is_collection(item):
            self.with_gaps.add(name)
            return key, item
        if type(before) in ATOMS:
            return key, before
        index = self.table.find(before)
        return None if index is None else (key, (index,))

    def _trim_bindings(self) -> None:
        bindings, values = self.outcome.bindings, self.payload.values
        for name, at in list(bindings.variables.items()):
            if self._is_incomplete(values[at]) and self._is_collection(values[at]):
                self.with_gaps.add(name)
            elif self._is_incomplete(values[at]):
                self.old.add(name)
                del bindings.variables[name]
        incomplete = {at for at, value in enumerate(values) if self._is_incomplete(value)}
        bindings.edits = {at: e for at, e in bindings.edits.items() if at not in incomplete}
        bindings.settings = {n: at for n, at in bindings.settings.items() if at not in incomplete}
        for at in incomplete.difference(bindings.variables.values()):
            values[at] = None
        # What is no longer wanted is not built, since building a model from stand-ins may fail.
        wanted = reached(self.payload.records, [*references(values), *self.payload.updates])
        for index in self._incomplete - wanted:
            del self.payload.records[index]
