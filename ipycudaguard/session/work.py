"""What a cell did in the worker, waiting to become the kernel's."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from ipycudaguard.diagnose.exceptions import shown_as, summary
from ipycudaguard.process.template import import_quietly
from ipycudaguard.session.attendant import Interrupts
from ipycudaguard.session.options import UNCHANGED, GuardRefused
from ipycudaguard.session.originals import Originals
from ipycudaguard.state import patches, settings
from ipycudaguard.state.decode import Delivery
from ipycudaguard.state.lost import Lost, LostError
from ipycudaguard.state.memory import Arena
from ipycudaguard.state.provenance import PROCESS_PACKAGES, package
from ipycudaguard.state.replica import no_collection
from ipycudaguard.state.watch import MISSING
from ipycudaguard.worker import tracebacks
from ipycudaguard.worker.messages import Outcome

_RACE = (
    "A thread in the kernel changed {} while the cell did too, and the cell's version replaced "
    "the thread's. `%%cudaguard --inline` shares it with the thread."
)
_LARGE = 16 << 20


class Work:
    def __init__(self, originals: Originals, outcome: Outcome, arena: Arena) -> None:
        assert outcome.parcel
        self.originals, self.outcome, self.arena = originals, outcome, arena
        self.parcel, self.bindings = outcome.parcel, outcome.bindings
        self.namespace = originals.namespace
        self.results: list[Any] = []
        self.error: BaseException | None = None
        self.notes = list(outcome.losses)
        self.returned = originals.sizes(())
        self._variables: dict[str, Any] = {}
        self._settings: dict[str, int] = {}
        self._large: set[str] = set()

    def commit(self, interrupts: Interrupts) -> None:
        """Apply everything, or raise GuardRefused and change nothing. Hold interrupts around it."""
        originals, outcome = self.originals, self.outcome
        early, objects = settings.capture(settings.EARLY), originals.table.objects
        new = [index for index in self.parcel.records if index not in objects]
        delivery = Delivery(originals, self.parcel, self.arena)
        escape = functools.partial(interrupts.raising, after=1)  # an import or a hook may hang
        with no_collection():
            try:
                settings.apply(settings.EARLY, outcome.early)
                with _muted(), escape():  # the worker has shown what these print
                    import_quietly([m for m in outcome.imports if _is_wanted(m)])
                    delivery.stage()
            except BaseException as error:
                settings.apply(settings.EARLY, early)
                originals.forget(filter(objects.__contains__, new))
                raise GuardRefused(
                    f"The cell's results could not be brought back ({summary(error)}). "
                    f"{UNCHANGED} `%cudaguard keep` tries again."
                ) from None
            for index in filter(originals.drifted, self.parcel.updates):
                originals.notes.append((index, _RACE))
            values = delivery.apply(around_hooks=escape)
            self.returned = originals.sizes(self.parcel.blobs.keys() & originals.owners.keys())
            self._bind(values)
        self.results = [values[at] for at in outcome.results]
        if outcome.error is not None:
            raised, frames = values[outcome.error]
            if not isinstance(raised, BaseException):
                raised = RuntimeError(f"the cell raised {raised!r}")
            raised = raised.with_traceback(tracebacks.rebuild(frames, self.namespace))
            self.error = shown_as(raised, outcome.traceback)
        self.notes += originals.sentences()

    def shelve(self) -> None:
        """Note the kernel's present state, to tell later whether the work still fits it."""
        originals, bindings = self.originals, self.bindings
        originals.mark(self.parcel.updates)
        touched = (*bindings.variables, *bindings.deleted)
        self._variables = {name: self.namespace.get(name, MISSING) for name in touched}
        self._settings = self._digests()
        sizes = originals.sizes(originals.owners)
        self._large = {name for name, count in sizes.items() if count > _LARGE}

    def abandoned(self) -> str | None:
        """A variable that the user has let go of, and that holding this work would keep alive."""
        for name, value in self.originals.sent.items():
            now = self.namespace.get(name, MISSING)
            if now is MISSING or (now is not value and name in self._large):
                return name
        return None

    def conflicts(self) -> list[str]:
        """What the cell changed and the kernel has changed since."""
        table, marks = self.originals.table, dict(self.originals.signatures)
        updated, replaced = self.originals.changes(self.parcel.updates, with_bytes=True)
        for index in replaced:  # asking must not change the answer
            table.put(index, table.objects[index])
        self.originals.signatures = marks
        names = [table.root(index) for index in (*updated, *replaced)]
        names += [n for n, v in self._variables.items() if self.namespace.get(n, MISSING) is not v]
        names += [n for n, digest in self._digests().items() if digest != self._settings.get(n)]
        return list(dict.fromkeys(names))

    def changed_variables(self) -> list[str]:
        mutated = map(self.originals.table.root, self.parcel.updates)
        names = {*self.bindings.variables, *self.bindings.deleted, *mutated}
        return sorted(name for name in names if name.isidentifier())

    def release(self) -> None:
        self.originals.release()
        self.arena.clear()
        self.parcel.records.clear()  # a traceback may hold the outcome
        vars(self).clear()

    def _digests(self) -> dict[str, int]:
        changed = {*self.outcome.early, *self.bindings.settings} - settings.RANDOM.keys()
        rows = {n: row for n, row in (settings.EARLY | settings.LATE).items() if n in changed}
        return {name: self.originals.digest(v) for name, v in settings.frozen(rows).items()}

    def _bind(self, values: list[Any]) -> None:
        bindings = self.bindings
        for name in bindings.deleted:
            self.namespace.pop(name, None)
        variables = {name: values[at] for name, at in bindings.variables.items()}
        for index in self.outcome.replaced:
            self._note_replaced(index, variables)
        self.namespace.update(variables)
        for path, value in bindings.slot_values(values).items():
            with self._or_say(f"`{'.'.join(path)}`"):
                if type(value) is Lost:
                    raise LostError("it could not leave the worker")
                patches.write(path, value)
        for name, value in bindings.setting_values(values).items():
            with self._or_say(name):
                settings.apply(settings.LATE, {name: value})

    def _note_replaced(self, index: int, variables: dict[str, Any]) -> None:
        """An object that could not be changed in place has a successor, which aliases follow."""
        originals = self.originals
        old, parent = originals.table.objects[index], originals.table.parents.get(index)
        for name, value in originals.sent.items():
            if value is old and name in variables:
                for alias in [n for n, v in self.namespace.items() if v is old]:
                    variables.setdefault(alias, variables[name])
                break
        if isinstance(parent, str) and parent in originals.sent:
            originals.notes.append(
                (
                    index,
                    "{} cannot be changed in place from a worker, so it is now a new object. A "
                    "container that the cell did not reach still holds the old one. "
                    "`%%cudaguard --inline` keeps the object.",
                )
            )

    @contextlib.contextmanager
    def _or_say(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.notes.append(f"The cell's change to {what} could not be applied: {error}")


def _is_wanted(module: str) -> bool:
    return module not in sys.modules and (
        package(module) not in PROCESS_PACKAGES or package(module) in sys.stdlib_module_names
    )


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    # The streams themselves stay, since a library's log handler takes hold of them at import.
    writers = [(stream, vars(stream).get("write")) for stream in (sys.stdout, sys.stderr)]
    for stream, _ in writers:
        vars(stream)["write"] = len
    try:
        yield
    finally:
        for stream, write in writers:  # IPython wraps it to record a cell's output
            vars(stream).pop("write", None)
            vars(stream).update({"write": write} if write else {})
