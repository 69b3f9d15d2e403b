"""Runs a cell of the kernel's history as it first ran, and notices where it departs from that."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ipycudaguard.compat import random_streams
from ipycudaguard.diagnose import exceptions, frames, health
from ipycudaguard.diagnose.checker import find_report
from ipycudaguard.installed import is_installed
from ipycudaguard.introspection import attributes
from ipycudaguard.protocol.to_worker import Job, Outcome, PastCell, Restore
from ipycudaguard.report import wording
from ipycudaguard.report.messages import note
from ipycudaguard.state import effects
from ipycudaguard.state.graph import stored
from ipycudaguard.state.graph.memory import BlobFile
from ipycudaguard.state.graph.table import ObjectTable
from ipycudaguard.state.provenance import is_user_module
from ipycudaguard.worker.shell import WorkerShell

# The kernel has these objects' originals, so no copy may be finalized before this process ends.
_restored: list[ObjectTable] = []
# The files that the running cell has opened.
_opened: list[set[str]] = []
_MOST_NAMED = 3


@contextlib.contextmanager
def as_it_ran(
    cell: PastCell, job: Job, shell: WorkerShell, table: ObjectTable, outcome: Outcome
) -> Iterator[None]:
    if cell.directory:
        with contextlib.suppress(OSError):  # The cell will say what it cannot find.
            os.chdir(cell.directory)
    for restore in cell.restores:
        _restore(restore, ObjectTable(table.resolver), job.mode == "cpu", outcome)

    def goes_on(error: BaseException) -> bool:
        ends_cell = type(error).__name__ == cell.raised or not isinstance(error, Exception)
        if ends_cell or find_report(error) or health.fatal_error(wait=True):
            return False
        return was_expected(cell, error, outcome, shell.user_ns)

    shell.goes_on = goes_on
    try:
        with _noting_drift(cell, job.folder, outcome.drift):
            yield
    finally:
        shell.goes_on = None
    for result in shell.results:
        shell.displayhook.update_user_ns(result)
    shell.results.clear()


def was_expected(
    cell: PastCell, error: BaseException, outcome: Outcome, namespace: dict[str, Any]
) -> bool:
    """Whether the replay may go on: the cell raised this before, or the user has allowed it."""
    if type(error).__name__ == cell.raised:
        return True
    if cell.keeps_going:
        trail = frames.of_traceback(error.__traceback__)
        line = next((line for frame, line, _ in trail if frame.f_globals is namespace), 1)
        said = exceptions.summary(error).replace("`", "'")
        outcome.passed_over.append(
            note("statement-passed-over", line=line, number=cell.number, error=said)
        )
    return cell.keeps_going


def _restore(restore: Restore, table: ObjectTable, on_cpu: bool, outcome: Outcome) -> None:
    _restored.append(table)
    if on_cpu:
        table.makers["torch.storage"] = lambda size, _: torch.UntypedStorage(size, device="cpu")
    if directory := restore.facts.get("directory"):
        with contextlib.suppress(OSError):
            os.chdir(directory)
    with contextlib.closing(BlobFile(os.open(restore.path, os.O_RDONLY))) as blob_file:
        built, failed = stored.load(table, restore.payload, blob_file, restore.facts)
    outcome.not_restored |= failed
    table.namespace.update({name: built[name] for name in restore.names if name in built})


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and _opened and isinstance(args[0], (str, os.PathLike)):
        _opened[-1].add(os.path.abspath(args[0]))


@contextlib.contextmanager
def _noting_drift(cell: PastCell, scratch: str, found: list[str]) -> Iterator[None]:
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
