"""Works out from a fault what makes a row of a dataset bad, and has such rows looked for."""

from typing import TYPE_CHECKING

from ipycudaguard.diagnose import syntax
from ipycudaguard.diagnose.dataset import last_fault
from ipycudaguard.diagnose.dataset.symptom import Symptom
from ipycudaguard.diagnose.hints.evidence import Evidence
from ipycudaguard.diagnose.hints.models import longest_row
from ipycudaguard.diagnose.values import as_array

if TYPE_CHECKING:
    from ipycudaguard.compat.batches import Batch


def inquire(e: Evidence, batches: "list[Batch]") -> None:
    """Fill in the report's `dataset`, and remember what a scan will need."""
    last_fault.forget()
    wanted = e.requirement
    if wanted.bad is not None or wanted.role in ("offset", "other"):
        return
    offender = as_array(wanted.tensor)
    symptom = Symptom(wanted.low, wanted.high, wanted.exempt, offender.dtype.kind != "f")
    bad = symptom.is_bad(offender)
    # If the kernel skips some values that are out of range, the range does not say what is bad.
    if not bad.any() or (wanted.only is not None and (bad & (as_array(wanted.only) == 0)).any()):
        return
    if fits := longest_row(e):
        symptom = Symptom(0, fits, None, True, too_long=True)
    last_fault.remember(e.report, symptom)
    # A batch comes from a loader, or from a loop that slices a table.
    if batches or any(syntax.loop_names(place) for place in e.stack if place.user):
        from ipycudaguard.diagnose.dataset.rows import name_rows

        name_rows(e, batches, offender, symptom)
