"""Names the bad rows for a report, from the loaders' record and the dataset's stored values."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate, default_convert

from ipycudaguard.compat import bare
from ipycudaguard.compat.batches import Batch, Loader, row_numbers
from ipycudaguard.diagnose.dataset import last_fault, matching, slicing, stores
from ipycudaguard.diagnose.dataset.matching import Match
from ipycudaguard.diagnose.dataset.stores import Rows, Store
from ipycudaguard.diagnose.dataset.symptom import Field, Symptom
from ipycudaguard.diagnose.dataset.tally import Tally
from ipycudaguard.diagnose.hints.evidence import Evidence
from ipycudaguard.diagnose.names import Names
from ipycudaguard.diagnose.values import as_array, number
from ipycudaguard.introspection import attributes, defining_module, is_a, package
from ipycudaguard.report import Dataset, Row
from ipycudaguard.report.messages import note

SECONDS = 1.5
_VALUES_AT_ONCE, _MOST_TRACED = 1 << 18, 10_000
# Their collate functions keep the order of the rows. The user's own may sort or drop them.
_ORDERLY = ("transformers", "torch_geometric")


def name_rows(e: Evidence, batches: list[Batch], offender: np.ndarray, symptom: Symptom) -> None:
    """Fill in the report's `dataset`, if the bad tensor is a field of a batch."""
    report = e.report
    if symptom.too_long:
        match = _long_input(e, batches)
    else:
        match = matching.find(offender, batches)
        match = match or matching.find(offender, slicing.batches_in(e.making))
    if match is None:
        return
    loader, symptom = match.batch.loader, replace(symptom, shift=match.shift, field=match.field)
    name, named = name_of(loader.dataset, e.names)
    earlier = [batch for batch in batches if batch.loader is loader and batch is not match.batch]
    found, is_direct = _from_stores(match, earlier, symptom) or (_from_batch(match, symptom), False)
    if found and found.bad_count:
        report.dataset, found.name = found, name
        found.field = match.field.path if loader.collate is default_collate else None
    if name and match.is_sure and not is_direct:
        code = "scan-confirms" if found and found.basis == "stored" else "scan-finds-more"
        report.notes.append(note(code if report.dataset else "scan-finds-rows", name=name))
    # A scan needs the values only where it may have to find the field, or the shift, again.
    needs_values = match.field.edited or loader.collate is not default_collate
    kept = match.field.values.copy() if needs_values else np.empty(0)
    symptom.field = replace(match.field, values=kept) if match.is_sure else None
    last_fault.remember(report, symptom, loader._replace(dataset=named), name)


def rows_of(
    operands: list[Tensor], bad: Tensor, batches: list[Batch], names: Names
) -> Dataset | None:
    """The batch's rows for which an op's result is bad, if one of its operands is a field."""
    for match in filter(None, (matching.find(as_array(one), batches) for one in operands)):
        field, loader = match.field, match.batch.loader
        is_rowwise = field.rows and bad.shape[:1] == field.values.shape[:1] == (len(field.rows),)
        if not (field.rows and is_rowwise and loader.collate is default_collate) or field.edited:
            continue
        wrong = bad.reshape(len(bad), -1).cpu().numpy()
        places = np.flatnonzero(wrong.any(1))
        if len(places) == len(wrong) > 1:  # Then the cause may as well be in the model.
            return None
        held = field.values.reshape(len(wrong), -1)
        columns = wrong.argmax(1) if held.shape == wrong.shape else np.abs(held).argmax(1)
        rows = [Row(field.rows[n], number(held[n, columns[n]].item())) for n in places]
        name, size = name_of(loader.dataset, names)[0], stores.length(loader.dataset)
        return Dataset(name, size, len(wrong), len(rows), rows, field.path, basis="batch")
    return None


def name_of(dataset: Any, names: Names) -> tuple[str | None, Any]:
    """The shortest code that reaches the dataset or a table with its rows, and which of those."""
    twins = (named.value for named in names.all if stores.has_rows_of(named.value, dataset))
    if stores.is_arrow(dataset) and not names.shortest(dataset):
        dataset = next(twins, dataset)
    return names.shortest(dataset), dataset


def _long_input(e: Evidence, batches: list[Batch]) -> Match | None:
    """Positions are no field, so look for one among the ids that the running code was given."""
    local = (v for place in reversed(e.stack) if not place.user for v in place.locals.values())
    given = (*local, *(named.value for named in e.names.all if named.on_line))
    for tensor in (bare.plain(value) for value in given if is_a(value, Tensor)):
        if tensor.dim() == 2 and tensor.size(1) == e.sample.shape[-1]:
            match = None if tensor.is_floating_point() else matching.find(as_array(tensor), batches)
            if match and not (match.shift or match.field.cut):
                return match
    return None


def _from_batch(match: Match, symptom: Symptom) -> Dataset | None:
    """The failed batch's own bad rows, if a value's position tells its row."""
    field, loader = match.field, match.batch.loader
    # A value that the loop has written into the batch is no row's.
    if not field.rows or field.edited or symptom.too_long:
        return None
    rows, values = np.array(field.rows), field.values
    if not loader.batched and loader.collate is default_convert and len(rows) == 1:
        values = field.used(values)[None]
    elif len(values) == len(rows) and _keeps_rows(loader.collate, values):
        rows = field.used(rows) if field.cut and not field.cut.axis else rows
        values = field.used(values)
    else:
        return None
    rows, firsts = np.unique(rows, return_index=True)  # A sampler may draw a row twice.
    tally = Tally(symptom)
    tally.add(rows, values[firsts].ravel(), np.full(len(rows), values[0].size))
    found = tally.result(None, stores.length(loader.dataset))
    found.basis = "batch"
    return found


def _keeps_rows(collate: Any, values: np.ndarray) -> bool:
    collate = attributes(collate).get("data_collator", collate)  # `Trainer` wraps it.
    # Where a row has several values, the bad one may be a library's padding.
    is_orderly = package(defining_module(collate)) in _ORDERLY and values.size == len(values)
    return collate is default_collate or is_orderly


def _from_stores(
    match: Match, earlier: list[Batch], symptom: Symptom
) -> tuple[Dataset, bool] | None:
    """The bad rows of the columns that agree with the batches, and whether one is direct."""
    field, loader = match.field, match.batch.loader
    size = stores.length(loader.dataset)
    if not (field.rows and size and match.is_sure):
        return None
    known = [field, *_same_field(field, earlier)]
    deadline, tallies, is_direct = time.monotonic() + SECONDS, [], False
    for store in stores.stores(loader.dataset):
        try:
            if (shift := _agreement(store, known, loader, symptom)) is not None:
                tallies.append(_count(store, shift, size, symptom, deadline))
                is_direct |= store.direct
        except (LookupError, TypeError, ValueError):  # Its later rows are unlike its first.
            continue
    # Two columns may hold the same labels, as an image folder's `targets` and `samples` do.
    tally = max(tallies, key=lambda one: one.count, default=None)
    if not tally or any(t.indices != [n for n in tally.indices if n < t.count] for t in tallies):
        return None
    # Each part of a `ConcatDataset` has code of its own, and a batch vouches only for its parts.
    vouched = {id(stores.owner(loader.dataset, n)[0]) for one in known for n in one.rows or ()}
    owners = (id(stores.owner(loader.dataset, n)[0]) for n in tally.indices[:_MOST_TRACED])
    if not (is_direct or vouched.issuperset(owners)):
        return None
    if tally.may_be_padding or (tally.count < size and not tally.indices):
        return None
    found = tally.result(None, size)
    found.basis, found.classes = "stored", stores.classes(loader.dataset)
    for row in found.rows:
        if len(files := stores.stored_files(loader.dataset, row.index)) == 1:
            row.files, row.source = [*files], files.pop()
    return found, is_direct and tally.count == size


def _same_field(field: Field, batches: list[Batch]) -> Iterator[Field]:
    """The loader's other batch is further evidence, unless the loop may have edited only one."""
    for batch in batches if not field.edited else ():
        value, rows = batch.fields().get(field.path), row_numbers(batch.indices)
        if value is not None and rows and not batch.may_be_edited(field.path, value):
            yield replace(field, values=np.atleast_1d(as_array(value)), rows=rows)


def _within_rows(field: Field, array: np.ndarray) -> np.ndarray:
    return field.used(array) if field.cut and field.cut.axis else array


def _read(store: Store, rows: np.ndarray, field: Field) -> Rows:
    """If the store holds the whole field, it is cut as the user's code cuts the batch."""
    flat, lengths = store.read(rows)
    if field.cut and (lengths == field.values[0].size).all():
        flat = _within_rows(field, flat.reshape(-1, *field.values.shape[1:])).ravel()
        lengths = np.full(len(rows), flat.size // len(rows))
    return flat, lengths


def _agreement(store: Store, known: list[Field], loader: Loader, symptom: Symptom) -> int | None:
    """What the dataset adds to the store's values to make the batches, or None if they differ."""
    pairs = [
        (_read(store, np.array(field.rows), field)[0], _within_rows(field, field.values).ravel())
        for field in known
    ]
    stored, given = (np.concatenate(halves) for halves in zip(*pairs, strict=True))
    is_default = loader.collate is default_collate
    if stored.size < matching.ENOUGH_VALUES and not (store.direct and is_default):
        return None
    shift = matching.shift_between(stored, given)
    if shift is None and not is_default:
        # A row of one value is never padded, and a few such rows are found in any batch of ids.
        is_plausible = stored.size == given.size or stored.size > sum(
            len(f.rows or ()) for f in known
        )
        if is_plausible and all(matching.is_padded(symptom.cast(s), g) for s, g in pairs):
            return 0
    return shift


def _count(store: Store, shift: int, size: int, symptom: Symptom, deadline: float) -> Tally:
    field = symptom.field
    assert field
    if field.edited:  # Then it is the loop that has added the shift, and not the dataset.
        symptom, shift = replace(symptom, shift=symptom.shift + shift), 0
    tally, step = Tally(symptom), 256
    while tally.count < size and (not tally.count or time.monotonic() < deadline):
        rows = np.arange(tally.count, min(tally.count + step, size))
        flat, lengths = _read(store, rows, field)
        tally.add(rows, flat + shift, lengths)
        # Small steps at first keep a slow store within the time.
        step = min(4 * step, 1 + _VALUES_AT_ONCE * len(rows) // max(flat.size, len(rows)))
    return tally
