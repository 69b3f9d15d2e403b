"""`%cudaguard scan`: reads the failed batch's dataset, and adds what it finds to the report."""

import sys
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from ipycudaguard.compat.batches import Loader
from ipycudaguard.diagnose.dataset import last_fault
from ipycudaguard.diagnose.dataset.scanner import Scanner
from ipycudaguard.diagnose.exceptions import summary
from ipycudaguard.diagnose.hints.datasets import from_dataset
from ipycudaguard.report import Dataset, Report, latest, wording
from ipycudaguard.report.error import GuardRefused
from ipycudaguard.report.messages import code_of, note

_BAR = 24
# A batch's range alone suggests these, so whatever the dataset shows takes their place.
_GUESSES = ("too-few-classes", "too-few-rows", "start-at-one", "renumber", "raw-ids")
_OWN = ("stray-rows", "hidden-folder")


def scan(namespace: dict[str, Any], name: str | None, limit: int | None) -> Report:
    """The failure's report with what was found, or a copy if that report must stay as it is."""
    if (asked := last_fault.latest()) is None:
        raise GuardRefused(note("nothing-to-scan-for"))
    loader, name = _loader(namespace, name, asked)
    is_own = loader.dataset is asked.dataset() or id(loader.dataset) == asked.identity
    scanner = Scanner(loader, asked.symptom, is_own)
    try:
        reason = scanner.run(limit, _draw)
        _draw(found := scanner.final_result())
    finally:
        print(file=sys.stderr)
    found.name, report, before = name, asked.report, asked.report.dataset
    notes = [text for text in report.notes if not (code_of(text) or "").startswith("scan-")]
    if reason:
        notes.append(note("scan-ended", rows=wording.count(found.scanned, "row"), reason=reason))
    if asked.symptom.field is None:
        notes.append(note("scan-untied"))
    if is_own and reason and before and _knows_more(before, found):
        notes.append(note("scan-found-less", before=wording.dataset_summary(before)))
        return replace(report, dataset=found, notes=notes, hints=[], replayed=None)
    if not is_own:  # Another dataset says nothing about the cause of this failure.
        report = replace(report, hints=[], replayed=None)
    report.dataset, report.notes = found, notes
    latest.put(report)
    if is_own:
        revise(report, before, is_complete=not (reason or found.error_count))
    return report


def _knows_more(before: Dataset, found: Dataset) -> bool:
    return before.scanned > found.scanned if before.basis != "batch" else not found.bad_count


def _loader(
    namespace: dict[str, Any], name: str | None, asked: last_fault.Inquiry
) -> tuple[Loader, str | None]:
    """What to read and how, and the code that reaches its dataset."""
    if name is None:
        dataset = _evaluated(asked.name, namespace) if asked.identity else asked.dataset()
        if dataset is None or asked.identity not in (None, id(dataset)):
            raise GuardRefused(note("no-dataset"))
        return Loader(dataset, asked.collate(), asked.batched), asked.name
    value = _evaluated(name, namespace)
    if isinstance(value, DataLoader):
        loader = Loader(value.dataset, value.collate_fn, value.batch_sampler is not None)
        return loader, last_fault.variable_of(value.dataset, namespace) or f"{name}.dataset"
    is_indexed = hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__")
    if isinstance(value, (str, bytes, dict)) or not (is_indexed or hasattr(value, "__iter__")):
        reason = f"it is a {type(value).__name__}, and no dataset or loader"
        raise GuardRefused(note("scan-bad-name", name=name, reason=reason))
    return Loader(value, asked.collate(), asked.batched), name


def _evaluated(name: str | None, namespace: dict[str, Any]) -> Any:
    try:
        return eval(str(name), dict(namespace))
    except Exception as error:
        raise GuardRefused(note("scan-bad-name", name=name, reason=summary(error))) from None


def _draw(found: Dataset) -> None:
    done = _BAR * found.scanned // found.size if found.size else 0
    bar = f"[{'#' * done}{'.' * (_BAR - done)}] " if found.size else ""
    of = f"/{found.size:,}" if found.size else ""
    line = f"[cudaguard] {bar}{found.scanned:,}{of} rows read, {found.bad_count:,} bad"
    print(f"\r{line}", end="", file=sys.stderr, flush=True)


def revise(report: Report, before: Dataset | None, is_complete: bool) -> None:
    """After a scan, drop the advice that rested on other rows, and add what these rows show."""
    assert report.dataset
    better, now = from_dataset(report), report.dataset
    has_changed = before and before.basis != "batch" and before.indices != now.indices
    outdated = better or has_changed or (is_complete and not now.bad_count)
    dropped = (*_OWN, *_GUESSES) if outdated else _OWN
    report.hints = [found for found in report.hints if found.name not in dropped]
    if better:
        report.hints.append(better)
