"""Hints that weigh the whole dataset. They need only the report, so a later scan can give them."""

from ipycudaguard.report import Dataset, Hint, Report, wording
from ipycudaguard.report.messages import hint

# A bad value that is this much rarer than an average good one is no class like the others.
_RARE = 0.25
_MARKERS = (-1, -100, 255)


def from_dataset(report: Report) -> Hint | None:
    found = report.dataset
    if not (found and found.bad_count and found.histogram and found.seen and found.valid):
        return None
    if found.basis == "batch" or found.measure == "length" or report.kind != "index":
        return None
    return _hidden_folder(found) or _stray_rows(found)


def _hidden_folder(found: Dataset) -> Hint | None:
    hidden = [name for name in found.classes if name.startswith((".", "__"))]
    assert found.valid
    if not hidden or len(found.classes) - len(hidden) > int(found.valid[1] or 0) + found.shift + 1:
        return None
    return hint("hidden-folder", names=wording.names(hidden), count=len(found.classes))


def _stray_rows(found: Dataset) -> Hint | None:
    assert found.histogram
    counts, bad = found.histogram.counts, found.histogram.bad_counts
    kinds = (found.distinct or len(counts)) - len(bad)
    typical = sum(counts) / max(kinds, 1)
    # With no 0, the numbering may start at 1, and the last class may just be a rare one.
    assert found.seen and found.valid
    low, high = (float(end) + found.shift for end in found.seen)
    size = int(found.valid[1] or 0) + found.shift + 1
    if (low > 0 and high == size) or found.bad_count > 0.1 * found.scanned:
        return None
    # Where every value is rare, as coordinates are, a stray one shows by lying far from the rest.
    is_apart = found.bad_count <= 0.02 * found.scanned and high - size > 10 * sum(bad)
    if max(bad) > _RARE * typical and not is_apart:
        return None
    if found.histogram.bad_values[0] in _MARKERS and len(bad) == 1:
        return None
    code = "stray-rows/one" if found.bad_count == 1 else "stray-rows"
    return hint(code, wording.inspecting_code(found), bad=found.bad_count, rows=found.scanned)
