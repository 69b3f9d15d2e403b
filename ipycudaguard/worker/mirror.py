"""The worker's modules: compared with the kernel's, patched for one cell, then put back."""

from __future__ import annotations

import builtins
import contextlib
import importlib.util
import sys
import types
from typing import Any

from ipycudaguard.process.template import import_quietly
from ipycudaguard.state import patches
from ipycudaguard.state.atlas import Atlas
from ipycudaguard.state.provenance import is_own
from ipycudaguard.state.watch import MISSING, Fingerprint, Path, Watch, fingerprint


class Mirror:
    def __init__(self) -> None:
        self.watch = Watch()
        self._theirs: dict[str, int] = {}
        self._unreported: set[str] = set()
        # For this cell: what each slot was given, and what it must get back.
        self._given: dict[Path, Any] = {}
        self._undo: dict[Path, Any] = {}

    def refresh(self) -> None:
        stale = self.watch.stale()
        self.watch.retake(stale)
        self._unreported.update(stale)
        for name in stale:
            self.watch.snapshots[name].digest  # noqa: B018  (so that workers inherit it)

    def compare(
        self, digests: dict[str, int], files: dict[str, str]
    ) -> dict[str, dict[Path, Fingerprint] | None]:
        """Import what the kernel has, and describe the modules that then differ from its own."""
        missing = [name for name in digests if name not in sys.modules]
        import_quietly(missing)
        for name, path in files.items():
            if name not in sys.modules:
                _load_own(name, path)
        self._theirs |= digests
        if missing:
            fresh = [name for name in self.watch.stale() if not self._is_patched(name)]
            self.watch.retake(fresh)
            self._unreported.update(fresh)
        asked = [n for n in {*digests, *self._unreported} if n in self._theirs]
        self._unreported.clear()
        return {
            name: None if held.digest == self._theirs[name] else held.fingerprints()
            for name in asked
            if (held := self.watch.snapshots.get(name))
        }

    def patch(self, slots: dict[Path, Any]) -> list[str]:
        """Apply the kernel's patches. Returns a sentence for each that would not go in."""
        problems = []
        for path, value in slots.items():
            try:
                self._undo.setdefault(path, patches.read(path))
                patches.write(path, value)
                self._given[path] = patches.read(path)
            except Exception as error:
                problems.append(f"The worker could not set `{'.'.join(path)}`: {error}")
        return problems

    def changes(self, assigned: list[Path], atlas: Atlas) -> dict[Path, Any]:
        """The slots that the cell changed and the kernel should follow."""
        changed: dict[Path, Any] = {}
        stale = self.watch.stale()
        fresh = [name for name in stale if name not in self.watch.snapshots]
        for name in set(stale) - set(fresh):
            for path, old, new in self.watch.snapshots[name].changes():
                if path in self._given:
                    continue
                atlas.differing.add(path)
                mark = None if old is MISSING else fingerprint(old)
                if path in assigned or patches.is_patch(
                    self.watch.snapshots[name], path, new, mark
                ):
                    changed[path] = new
                    # What a library did to itself stays, since it may never do it again.
                    if path in assigned or is_own(name) or patches.by_user(fingerprint(new)):
                        self._undo[path] = old
        self.watch.retake(fresh)
        self._unreported.update(fresh)
        for name in fresh:
            slots = dict(self.watch.snapshots[name].slots())
            mine = [path for path, v in slots.items() if patches.by_notebook(v)]
            if is_own(name):  # the kernel's import will not repeat what the cell did after its own
                mine += patches.state_slots(slots.items())
                mine += [path for path, v in slots.items() if fingerprint(v)[0] == "atom"]
            changed |= {path: slots[path] for path in mine}
            atlas.differing.update(mine)
        for path in (*self._given, *assigned):
            if not _same(value := patches.read(path), self._given.get(path, NotImplemented)):
                changed[path] = value
                atlas.differing.add(path)
        return changed

    def restore(self) -> None:
        for path, value in reversed(self._undo.items()):
            with contextlib.suppress(Exception):
                patches.write(path, value)
        self._given.clear()
        self._undo.clear()

    def _is_patched(self, name: str) -> bool:
        return bool(self._given) and name in self.watch.snapshots


def _same(one: Any, other: Any) -> bool:
    # A property may make an equal number anew at each read.
    return one is other or (
        fingerprint(one)[0] == "atom" and fingerprint(one) == fingerprint(other)
    )


def _load_own(name: str, path: str) -> None:
    """Load a module that `import` cannot. If its file is broken, the kernel's copy fills it."""
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec) if spec else types.ModuleType(name)
    sys.modules[name], module.__file__ = module, path
    vars(module)["__builtins__"] = vars(builtins)
    with contextlib.suppress(Exception, SystemExit):
        assert spec and spec.loader
        spec.loader.exec_module(module)
