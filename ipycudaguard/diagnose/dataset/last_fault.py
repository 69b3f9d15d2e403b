"""What a scan needs to know of the latest fault. It keeps none of the user's objects alive."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ipycudaguard.report import Report

if TYPE_CHECKING:
    from ipycudaguard.compat.batches import Loader
    from ipycudaguard.diagnose.dataset.symptom import Symptom


@dataclass
class Inquiry:
    """`dataset` and `collate` give None once those are gone.

    A list takes no weak reference, so it is found again by its `name` and its `identity`.
    """

    report: Report
    symptom: "Symptom"
    name: str | None = None
    dataset: Callable[[], Any] = lambda: None
    collate: Callable[[], Any] = lambda: None
    batched: bool = True
    identity: int | None = None


_latest: list[Inquiry] = []


def remember(
    report: Report, symptom: "Symptom", loader: "Loader | None" = None, name: str | None = None
) -> None:
    """The loader, its dataset and its collate function are None where they are not known."""
    _latest[:] = [asked := Inquiry(report, symptom, name)]
    if loader is None:
        return
    from ipycudaguard.compat.batches import weak_function  # This imports torch.

    asked.collate, asked.batched = weak_function(loader.collate), loader.batched
    try:
        asked.dataset = weakref.ref(loader.dataset)
    except TypeError:
        asked.identity = id(loader.dataset) if name and loader.dataset is not None else None


def latest() -> Inquiry | None:
    return _latest[0] if _latest else None


def can_scan(report: Report) -> bool:
    asked = latest()
    if asked is None or asked.report is not report or asked.symptom.field is None:
        return False
    return asked.dataset() is not None or asked.identity is not None


def forget() -> None:
    _latest.clear()


def variable_of(value: Any, namespace: dict[str, Any]) -> str | None:
    return next((n for n, held in list(namespace.items()) if held is value and n[0] != "_"), None)
