"""Sorts the changes to a library's state into those that can cross and those that cannot."""

from collections.abc import Collection
from typing import Any

from ipycudaguard.state.graph.encode import Encoder
from ipycudaguard.state.graph.reducers.hooks import moves_whole
from ipycudaguard.state.modules.holders import NAMESPACE, WEAK, Change, referent, spelled
from ipycudaguard.state.modules.library_state import Changes
from ipycudaguard.state.modules.watcher import Path

_DEPTH = 4


def crossing(
    changes: Changes, encoder: Encoder, patched: Collection[Path]
) -> tuple[Changes, list[str]]:
    """The entries to send, and the names of those that cannot move. `patched` go another way."""

    def moves(*values: Any) -> bool:
        return all(moves_whole(value, encoder, _DEPTH) for value in values)

    kept, stuck = Changes(), []
    for place, change in changes.items():
        if place[-1] == WEAK:
            change = _weak_entries(change, encoder)
        if change.keys is None:
            if moves(*change.values):
                kept[place] = change
            else:
                stuck.append(spelled(place))
            continue
        sent = Change([], [], change.removed)
        for key, value in zip(change.keys, change.values, strict=True):
            slot = (*place[:-1], key) if place[-1] == NAMESPACE else None
            if slot in patched:
                continue
            if slot:  # Its name now means something else in the other process.
                encoder.resolver.differing.add(slot)
            if moves(key, value):
                sent.keys.append(key)  # type: ignore[union-attr]
                sent.values.append(value)
            # A private global that holds a connection or a thread is made anew in each process.
            elif not (slot and key.startswith("_")):
                stuck.append(spelled(slot or place))
        if sent.values or sent.removed:
            kept[place] = sent
    return kept, list(dict.fromkeys(stuck))


def _weak_entries(change: Change, encoder: Encoder) -> Change:
    """A weak container lists objects that live elsewhere. Those count that the cell can meet."""
    table = encoder.table
    variables = set(map(id, table.namespace.values()))

    def counts(key: Any, value: Any) -> bool:
        held = referent(key, value)
        if held is None:
            return False
        # The cell may ask for an object by its key, and what the cell has made may be anywhere.
        is_new = not table.stays and id(held) not in table.indexes
        asked_for = type(key) in (str, tuple) and id(held) in variables
        at_hand = id(held) in table.indexes or encoder.resolver.name(held)
        return bool(is_new or asked_for or at_hand) and moves_whole(held, encoder, _DEPTH)

    pairs = [pair for pair in zip(change.keys or (), change.values, strict=True) if counts(*pair)]
    return Change([key for key, _ in pairs], [value for _, value in pairs], change.removed)
