"""How the kernel's modules differ from one worker's."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from ipycudaguard.introspection import module_dict
from ipycudaguard.report.messages import note
from ipycudaguard.state.modules import patches
from ipycudaguard.state.modules.provenance import is_user_module
from ipycudaguard.state.modules.watcher import Fingerprint, ModuleWatcher, Path, peek

# By a module's name: the fingerprints of its slots in the worker, or None if they all match.
Differences = dict[str, dict[Path, Fingerprint] | None]


# It sends a question to the worker, and returns what waits for the answer.
Ask = Callable[[dict[str, int], dict[str, str]], Callable[[], Differences]]


class ModuleComparison:
    def __init__(self, watcher: ModuleWatcher, ask: Ask) -> None:
        """`ask` takes the modules' digests, and the files of the user's own, to the worker."""
        self.watcher, self._ask_worker = watcher, ask
        self._clock = 0
        self._differing: dict[str, set[Path]] = {}
        self._patched: dict[str, list[Path]] = {}
        self._versions: dict[str, Any] = {}

    @property
    def is_behind(self) -> bool:
        return self._clock != self.watcher.clock

    def compare_libraries(self) -> Callable[[], None]:
        """Ask now. The result waits for the worker's answer."""
        changed, self._clock = self.watcher.taken_since(self._clock), self.watcher.clock
        return self._ask(changed, {})

    def libraries(self) -> tuple[set[Path], list[Path]]:
        """The libraries' slots that differ, and those of them that the worker should be given."""
        return self._collect([name for name in self._differing if not is_user_module(name)])

    def user_modules(self, names: list[str]) -> tuple[set[Path], list[Path]]:
        """The same for the user's modules, which the worker imports only when a cell needs them."""
        names = [name for name in names if name in self.watcher.snapshots]
        self._ask(names, {name: module_dict(sys.modules[name])["__file__"] for name in names})()
        differing, patched = self._collect(names)
        for name in names:
            patched += patches.state_slots(self.watcher.snapshots[name].slots())
        return differing, patched

    def upgrades(self) -> list[str]:
        """A note, once, for each library that has changed on disk since the kernel's import."""
        said: list[str] = [
            note("library-upgraded", name=name, ours=peek((name, "__version__")), theirs=version)
            for name, version in self._versions.items()
        ]
        self._versions.clear()
        return said

    def _ask(self, names: list[str], files: dict[str, str]) -> Callable[[], None]:
        answer = self._ask_worker({n: self.watcher.snapshots[n].digest for n in names}, files)
        return lambda: self._take(answer())

    def _take(self, differences: Differences) -> None:
        for name, theirs in differences.items():
            self._differing.pop(name, None)
            if theirs is None or name not in self.watcher.snapshots:
                continue
            ours = self.watcher.snapshots[name].fingerprints()
            paths = [path for path in ours | theirs if ours.get(path) != theirs.get(path)]
            self._differing[name] = set(paths)
            self._patched[name] = [
                path
                for path in paths
                # A class that differs travels whole, and one that the worker lacks has no slots.
                if (len(path) == 2 or (path[:2] in theirs and path[:2] not in paths))
                and patches.is_patch(
                    self.watcher.snapshots[name], path, peek(path), theirs.get(path)
                )
            ]
            version = (name, "__version__")
            differs = version in paths and version in theirs and version in ours
            if differs and "." not in name and not is_user_module(name):
                self._versions[name] = theirs[version][2]

    def _collect(self, names: Iterable[str]) -> tuple[set[Path], list[Path]]:
        names = [name for name in names if name in self._differing]
        differing = set().union(*(self._differing[name] for name in names))
        return differing, [path for name in names for path in self._patched[name]]
