"""Notices where a replayed cell of the history departs from its first run."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from ipycudaguard.compat import random_streams
from ipycudaguard.installed import is_installed
from ipycudaguard.introspection import attributes
from ipycudaguard.protocol.to_worker import PastCell
from ipycudaguard.report import wording
from ipycudaguard.report.messages import note
from ipycudaguard.state import effects
from ipycudaguard.state.provenance import is_user_module

_MOST_NAMED = 3
_opened: list[set[str]] = []


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and _opened and isinstance(args[0], (str, os.PathLike)):
        _opened[-1].add(os.path.abspath(args[0]))


@contextlib.contextmanager
def watching(cell: PastCell, scratch: str, found: list[str]) -> Iterator[None]:
    """Adds a note to `found` for each difference. The replay's own files are in `scratch`."""
    if not _opened:
        sys.addaudithook(_audit)
    _opened[:] = [set()]
    modules = set(sys.modules)
    random_streams.restore(cell.random)
    before = random_streams.read()
    yield
    new = (name for name in set(sys.modules) - modules if is_user_module(name))
    sources = (attributes(sys.modules[name]).get("__file__") for name in new)
    files = sorted(
        file for file in {*_opened[-1], *filter(None, sources)} if _is_data(file, scratch)
    )
    if changed := [os.path.relpath(file) for file in files if os.path.getmtime(file) > cell.ended]:
        found.append(
            note("drift/files", number=cell.number, names=wording.names(changed[:_MOST_NAMED]))
        )
    # Two processes begin with different seeds, so only a stream that was drawn from must agree.
    after = random_streams.read()
    drawn = (
        name for name in cell.random_after if before.get(name) not in (None, [], after.get(name))
    )
    if any(after[name] != cell.random_after[name] for name in drawn):
        found.append(note("drift/random", number=cell.number))


def _is_data(file: str, scratch: str) -> bool:
    is_ours = file.startswith(scratch) or is_installed(file) or effects.CACHES.search(file)
    return not is_ours and os.path.isfile(file)
