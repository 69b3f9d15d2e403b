"""The kernel's side of the comparison of its modules with one worker's fresh imports.

Each side has snapshots. The kernel sends their digests, and the worker replies with a summary of
each snapshot that differs. What the kernel has otherwise goes to the worker as a list of edits.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from ipycudaguard.introspection import MISSING, module_dict
from ipycudaguard.report.messages import note
from ipycudaguard.state.modules import policy
from ipycudaguard.state.modules.places import Edit, Path
from ipycudaguard.state.modules.snapshot import Difference, ModuleSnapshot, Summary
from ipycudaguard.state.modules.watcher import ModuleWatcher
from ipycudaguard.state.provenance import is_user_module

# By a module's name: the digest of the worker's snapshot, and its summary. That is empty if the
# snapshots agree, and None if the kernel has it already. A module is named again only on a change.
Summaries = dict[str, tuple[int, Summary | None]]
# The latest summaries that any worker has sent, of snapshots and of deep ones. Workers are forks of
# one template, so a new one need not spend half a second on making the same again.
Received = dict[bool, Summaries]


class Question(NamedTuple):
    digests: dict[str, int]
    is_deep: bool
    # The files of the user's own modules, which the worker imports only when a cell needs them.
    user_files: dict[str, str]
    # The digests of the summaries that the kernel has.
    received: dict[str, int]


class ModuleComparison:
    def __init__(
        self,
        watcher: ModuleWatcher,
        ask: Callable[[Question], Callable[[], Summaries]],
        received: Received,
    ) -> None:
        """`ask` sends a question to the worker, and returns what waits for the answer."""
        self.watcher, self._ask_worker, self._received = watcher, ask, received
        self._asked = 0  # How much of the watcher's log the worker has been asked about.
        self._theirs: dict[str, Summary] = {}
        self._theirs_deep: dict[str, Summary] = {}
        self._upgraded: set[str] = set()

    @property
    def is_behind(self) -> bool:
        return bool(self._unasked())

    def forget(self) -> None:
        """The worker has ended."""
        self._theirs.clear()
        self._theirs_deep.clear()

    def compare_libraries(self) -> Callable[[], None]:
        """Ask now. The result waits for the worker's answer."""
        changed, self._asked = self._unasked(), len(self.watcher.log)
        return self._ask(changed, is_deep=False)

    def compare_all_deeply(self) -> Callable[[], None]:
        return self._ask(self.watcher.deep_snapshots, is_deep=True)

    def library_patches(self, differing: set[Path]) -> list[Edit]:
        """Also adds to `differing` each name that means something else in the worker."""
        return self._patches([name for name in self._theirs if not is_user_module(name)], differing)

    def user_patches(self, names: list[str], differing: set[Path]) -> list[Edit]:
        """The same for some of the user's own modules."""
        held = self.watcher.snapshots
        snapshots = {name: held[name] for name in names if name in held}
        self._ask(snapshots, is_deep=False)()
        mutable = [edit for held in snapshots.values() for edit in policy.mutable_members(held)]
        edits = [*self._patches(snapshots, differing), *mutable]
        return list({edit.path: edit for edit in edits}.values())

    def library_state(self, names: list[str]) -> list[Edit]:
        """What use has changed in these libraries: registries, active contexts, settings."""
        deep = self.watcher.deep(names)
        self._ask(deep, is_deep=True)()
        found = [*self._differences(names)]
        for name, theirs in self._theirs_deep.items():
            found += deep[name].differences(theirs) if name in deep else ()
        # An attribute that only the worker has is something that it has computed for itself.
        edits = (e for e, _ in found if not (e.value is MISSING and e.is_attribute))
        return [edit for edit in edits if policy.is_library_state(edit, edit.value)]

    def too_large(self, names: list[str]) -> list[str]:
        """A note for each of these libraries' modules that could be compared only in part."""
        deep = filter(None, map(self.watcher.deep_snapshots.get, names))
        return [
            note("library-too-large", name=f"{s.name}.{s.left_out}") for s in deep if s.left_out
        ]

    def upgrades(self) -> list[str]:
        """A note, once, for each library that has changed on disk since the kernel's import."""
        said: list[str] = []
        libraries = [n for n in self._theirs if "." not in n and not is_user_module(n)]
        for edit, other in self._differences(set(libraries) - self._upgraded):
            name = edit.place[0]
            is_version = edit.key == "__version__" and len(edit.path) == 2
            if is_version and other and edit.value is not MISSING:
                said.append(note("library-upgraded", name=name, ours=edit.value, theirs=other[2]))
                self._upgraded.add(name)
        return said

    def _unasked(self) -> dict[str, ModuleSnapshot]:
        held = self.watcher.snapshots
        names = filter(sys.modules.__contains__, self.watcher.log[self._asked :])
        return {n: held[n] for n in names if n in held and not held[n].is_users}

    def _ask(self, snapshots: Mapping[str, ModuleSnapshot], is_deep: bool) -> Callable[[], None]:
        digests = {name: snapshot.digest for name, snapshot in snapshots.items()}
        files = {n: module_dict(s.module)["__file__"] for n, s in snapshots.items() if s.is_users}
        before = dict(received := self._received.setdefault(is_deep, {}))
        known = {name: digest for name, (digest, _) in before.items()}
        answer = self._ask_worker(Question(digests, is_deep, files, known))

        def take() -> None:
            theirs = self._theirs_deep if is_deep else self._theirs
            for name, (digest, sent) in answer().items():
                if summary := before[name][1] if sent is None else sent:
                    theirs[name], received[name] = summary, (digest, summary)
                else:
                    theirs.pop(name, None)

        return take

    def _differences(self, names: Iterable[str]) -> Iterator[Difference]:
        for name in names:
            if name in self._theirs and name in self.watcher.snapshots:
                yield from self.watcher.snapshots[name].differences(self._theirs[name])

    def _patches(self, names: Iterable[str], differing: set[Path]) -> list[Edit]:
        patches = []
        for edit, other in self._differences(names):
            differing.add(edit.path)
            if policy.is_patch(self.watcher.snapshots[edit.place[0]], edit, other):
                patches.append(edit._replace(is_patch=True))
        return patches
