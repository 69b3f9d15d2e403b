"""The worker's modules: compared with the kernel's, edited for one cell, then put back."""

import contextlib
import importlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ipycudaguard.introspection import MISSING
from ipycudaguard.report.messages import note
from ipycudaguard.state.modules import places, policy, top_level
from ipycudaguard.state.modules.comparison import Question, Summaries
from ipycudaguard.state.modules.fingerprints import fingerprint
from ipycudaguard.state.modules.holders import Assigned, StateHolder
from ipycudaguard.state.modules.places import ASSIGNED, MEMBERS, Edit, Path
from ipycudaguard.state.modules.snapshot import DeepSnapshot, ModuleSnapshot
from ipycudaguard.state.modules.watcher import ModuleWatcher, peek
from ipycudaguard.state.provenance import is_library
from ipycudaguard.state.reruns import importing_again


class ModulePatcher:
    def __init__(self) -> None:
        self.watcher = ModuleWatcher()
        # For snapshots and for deep ones: the kernel's digests, and the pairs last answered for.
        self._theirs: dict[bool, dict[str, int]] = {False: {}, True: {}}
        self._answered: dict[bool, dict[str, tuple[int, int]]] = {False: {}, True: {}}
        self._seen = 0  # How much of the watcher's log has been answered for.
        self._job: ModuleChanges | None = None

    def refresh(self, deeply: bool = False) -> None:
        """Take the digests now, so that no cell waits for them and forks inherit them."""
        self.watcher.update(stale := self.watcher.stale())
        deep = self.watcher.deep(self.watcher.libraries() if deeply else ())
        for snapshot in (*map(self.watcher.snapshots.__getitem__, stale), *deep.values()):
            snapshot.digest  # noqa: B018

    def compare(self, question: Question) -> Summaries:
        digests, is_deep, user_files, received = question
        if not is_deep and _import_missing(digests, user_files):
            # While a cell runs, the old snapshots are needed to tell what it changes.
            self.watcher.update(self.watcher.new() if self._job else self.watcher.stale())
        snapshots: Mapping[str, ModuleSnapshot]
        if is_deep:
            snapshots = self.watcher.deep(digests)
        else:
            held, log = self.watcher.snapshots, self.watcher.log
            snapshots = {n: held[n] for n in (*digests, *log[self._seen :]) if n in held}
            self._seen = len(log)
        theirs, answered, summaries = self._theirs[is_deep], self._answered[is_deep], Summaries()
        theirs |= digests
        for name, snapshot in snapshots.items():
            if name in theirs and answered.get(name) != (theirs[name], snapshot.digest):
                answered[name] = theirs[name], snapshot.digest
                if theirs[name] == snapshot.digest:
                    summaries[name] = snapshot.digest, {}
                else:
                    is_known = received.get(name) == snapshot.digest
                    summaries[name] = snapshot.digest, None if is_known else snapshot.summary()
        return summaries

    @contextlib.contextmanager
    def for_job(self) -> Iterator["ModuleChanges"]:
        self._job = job = ModuleChanges(self.watcher)
        try:
            yield job
        finally:
            self._job = None
            job.undo()


class ModuleChanges:
    """All that one job does to the worker's modules: the kernel's edits, and then the cell's."""

    def __init__(self, watcher: ModuleWatcher) -> None:
        self.watcher = watcher
        self._undo: list[tuple[StateHolder, Any]] = []
        self._patched: list[Edit] = []
        self._imported: list[str] = []
        # How things stood when the cell began, where the watcher's own snapshots do not show that.
        self._before: dict[str, ModuleSnapshot] = {}
        self._deep: dict[str, DeepSnapshot] = {}
        self._assigned: list[Assigned] = []

    def apply(self, edits: list[Edit]) -> list[str]:
        """Returns a note for each of the kernel's edits that would not go in."""
        self._patched += [edit for edit in edits if edit.is_patch]
        failed = places.apply(edits, self._undo)
        return [note("patch-failed", path=name, reason=why) for name, why in failed.items()]

    def begin(self, reached: list[str]) -> None:
        """What changes from here on is the cell's doing. It can use the `reached` libraries."""
        self.after_import()
        for name in {*reached, *(edit.place[0] for edit in self._patched)}:
            if (held := self.watcher.snapshots.get(name)) and not held.is_current():
                self._before[name] = ModuleSnapshot(name, held.module)
        self._deep = self.watcher.deep(reached)
        self._assigned = [Assigned(e.path) for e in self._patched if e.place[-1] == ASSIGNED]

    def after_import(self) -> None:
        """The kernel will repeat this import, but not what the cell goes on to do."""
        self.watcher.update(new := self.watcher.new())
        self._imported += new
        self._deep |= self.watcher.deep(filter(is_library, new))

    def edits(self, assigned: list[Edit], differing: set[Path]) -> list[Edit]:
        """What the kernel should follow. `differing` gets the names that it knows otherwise."""
        self.after_import()
        found = list(assigned)
        for holder in self._assigned:
            place = (*holder.target, ASSIGNED)
            found += [Edit(place, key, new, is_patch=True) for key, new, _ in holder.changes()]
        found += [edit for name in self._imported for edit in self._of_new_module(name)]
        differing.update(edit.path for edit in found if edit.place[-1] == MEMBERS)
        stale = self.watcher.stale()
        differing.update(e.path for n in stale for e, _ in self.watcher.snapshots[n].changes())
        patched = {edit.path for edit in (*self._patched, *assigned)}
        for module in map(self._snapshot, dict.fromkeys([*stale, *self._before])):
            for edit, old in module.changes():
                other = None if old is MISSING else fingerprint(old)
                value = old if edit.value is MISSING else edit.value
                if edit.path in patched or policy.is_patch(module, edit, other):
                    found.append(edit._replace(is_patch=True))
                elif module.name in self._deep and policy.is_library_state(edit, value):
                    found.append(edit)
        changed = (snapshot for snapshot in self._deep.values() if not snapshot.is_current())
        return found + [edit for snapshot in changed for edit, _ in snapshot.changes()]

    def will_undo(self, edits: Iterable[Edit], assigned: list[Edit]) -> None:
        """These hold the cell's objects. The kernel sends them again when a cell needs them."""
        by_name = {edit.path for edit in assigned}
        for edit in (edit for edit in edits if edit.place[-1] != ASSIGNED):
            name, is_member = edit.place[0], edit.place[-1] == MEMBERS
            module = self._snapshot(name) if is_member else self._deep[name]
            is_users = module.is_users or edit.path in by_name
            # A patch that a library has made to itself stays, since it may never make it again.
            if not edit.is_patch or is_users or policy.by_user(fingerprint(edit.value)):
                self._undo.append((module.holders[edit.place], edit.key))

    def undo(self) -> None:
        while self._undo:
            holder, key = self._undo.pop()
            with contextlib.suppress(Exception):
                holder.restore(key)
        deep = list(self._deep)
        self._deep, self._before, self._patched, self._assigned = {}, {}, [], []
        self.watcher.deep(deep)  # The old snapshots hold the cell's objects too.

    def _snapshot(self, name: str) -> ModuleSnapshot:
        return self._before.get(name) or self.watcher.snapshots[name]

    def _of_new_module(self, name: str) -> Iterator[Edit]:
        """What the kernel's own import of a module may not give it."""
        module = self.watcher.snapshots[name]
        mutable = {edit.path for edit in policy.mutable_members(module)} if module.is_users else ()
        for path, value in module.members():
            sort, origin, _ = fingerprint(value)
            is_wanted = module.is_users if sort == "atom" else origin == "__main__"
            # What the cell has replaced since the import is found like any other change.
            if (is_wanted or path in mutable) and peek(path) is value:
                yield Edit((*path[:-1], MEMBERS), path[-1], value, is_patch=True)


def _import_missing(modules: Iterable[str], user_files: dict[str, str]) -> bool:
    """Import what the kernel has. Returns whether anything was missing."""
    missing = [name for name in modules if name not in sys.modules]
    import_quietly([name for name in missing if name not in user_files])
    if unloaded := {name: path for name, path in user_files.items() if name not in sys.modules}:
        with top_level.without_effects():
            import_quietly(list(unloaded))
            for name, path in unloaded.items():
                if name not in sys.modules:
                    top_level.load(name, path)
    return bool(missing)


def import_quietly(modules: list[str]) -> None:
    """Import what can be imported. A module that the cell needs will fail again, aloud."""
    if missing := [name for name in modules if name not in sys.modules]:
        with importing_again():
            for name in missing:
                with contextlib.suppress(Exception, SystemExit):
                    importlib.import_module(name)
