"""What a scan needs to know of a worker's fault, on its way to the kernel."""

from typing import TYPE_CHECKING, Any, NamedTuple

from ipycudaguard.diagnose.dataset.last_fault import latest, remember, variable_of
from ipycudaguard.introspection import defining_module
from ipycudaguard.report import Report

if TYPE_CHECKING:
    from ipycudaguard.diagnose.dataset.symptom import Symptom


class Packed(NamedTuple):
    """An inquiry on its way from a worker to the kernel."""

    symptom: "Symptom"
    name: str | None
    dataset: int | None
    collate: Any
    batched: bool


def for_kernel(report: Report, table: Any) -> Packed | None:
    """In a worker: the report's inquiry, with each object as its index in the shared `table`."""
    if (asked := latest()) is None or asked.report is not report:
        return None
    dataset, collate = asked.dataset(), asked.collate()
    index = table.at_address(asked.identity) if asked.identity else table.find(dataset)
    # PyTorch's own collate functions are in no table, and are pickled by their names.
    if not defining_module(collate).startswith("torch.utils.data."):
        collate = table.find(collate)
    return Packed(asked.symptom, asked.name, index, collate, asked.batched)


def adopt(report: Report, packed: Packed, objects: Any, namespace: dict[str, Any]) -> None:
    """Take over a worker's inquiry, with the kernel's `objects` in the place of their copies."""
    from ipycudaguard.compat.batches import Loader  # This imports torch.

    dataset, name = objects.get(packed.dataset), packed.name
    collate = objects.get(packed.collate) if type(packed.collate) is int else packed.collate
    # The worker had only the variables that the cell uses, and so may lack the shortest name.
    if dataset is not None:
        name = variable_of(dataset, namespace) or name
    if report.dataset and name != packed.name:
        report.dataset.name = name
        for found in report.hints:
            found.fix = found.fix and found.fix.replace(f"{packed.name}[", f"{name}[")
    remember(report, packed.symptom, Loader(dataset, collate, packed.batched), name)
