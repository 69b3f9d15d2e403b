"""Reads what a dataset has stored, in bulk, and runs none of the user's code to do so."""

import ast
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils import data

from ipycudaguard.compat import bare
from ipycudaguard.compat.batches import is_field, is_numbers, row_numbers
from ipycudaguard.diagnose import expressions, syntax
from ipycudaguard.diagnose.frames import FrameCopy
from ipycudaguard.diagnose.values import as_array
from ipycudaguard.introspection import (
    attributes,
    class_member,
    existing_file,
    is_a,
    is_exactly,
    items,
    qualified,
)

# Some rows' values one after another, and how many of them each row has.
Rows = tuple[np.ndarray, np.ndarray]

_MOST_DEPTH, _MOST_COLUMNS = 8, 64


class Store(NamedTuple):
    """One column. It is `direct` if only PyTorch's or Arrow's code stands before the loader."""

    key: tuple[Any, ...]
    read: Callable[[np.ndarray], Rows]
    direct: bool = True


def is_arrow(value: Any) -> bool:
    return qualified(type(value)) == "datasets.arrow_dataset.Dataset"


def _plain(value: Any) -> Any:
    """A table as a class that has none of the user's overrides."""
    if is_a(value, Tensor):
        return bare.plain(value)
    if is_a(value, np.ndarray):
        return bare.array(value)
    if is_a(value, (list, tuple)) and not is_exactly(value, list, tuple):
        return list.copy(value) if is_a(value, list) else tuple(tuple.__iter__(value))
    return value


def _is_pandas(value: Any, name: str) -> bool:
    return type(value) is getattr(sys.modules.get("pandas"), name, None)


def _is_table(value: Any) -> bool:
    is_array = is_a(value, (Tensor, np.ndarray)) and _plain(value).ndim > 0
    is_frame = _is_pandas(value, "DataFrame") or _is_pandas(value, "Series")
    return is_array or is_frame or is_exactly(value, list, tuple, range) or is_arrow(value)


def length(dataset: Any, depth: int = 0) -> int | None:
    """The number of rows. A `__len__` of one line is read and not run, and any other gives None."""
    if _is_table(dataset):
        return len(_plain(dataset))
    own, method = attributes(dataset), class_member(dataset, "__len__")
    if method is data.ConcatDataset.__len__:
        return int(own["cumulative_sizes"][-1])
    if type(method) is not types.FunctionType or depth > _MOST_DEPTH:
        return len(_plain(dataset)) if is_a(dataset, (list, tuple)) else None
    code = method.__code__
    variables = dict.fromkeys(code.co_varnames[:1], dataset)
    place = FrameCopy(
        code.co_filename, code.co_firstlineno, "", True, variables, method.__globals__
    )
    for node in syntax.around(syntax.tree(place), place.line):
        if isinstance(node, ast.FunctionDef) and node.name == "__len__":
            match node.body[ast.get_docstring(node) is not None :]:
                case [ast.Return(ast.Call(ast.Name("len"), [inner]))] | [
                    ast.Return(ast.Subscript(ast.Attribute(inner, "shape"), ast.Constant(0)))
                ]:
                    return length(syntax.evaluate(inner, place), depth + 1)
                case [ast.Return(ast.expr() as value)]:
                    return size if type(size := expressions.number(value, place)) is int else None
    return None


def _parts(dataset: Any) -> Iterator[tuple[Any, Any]]:
    """A table's columns. Of any other dataset, the attributes and entries as long as itself."""
    if _is_pandas(dataset, "DataFrame"):
        for place in range(min(dataset.shape[1], _MOST_COLUMNS)):
            yield place, dataset.iloc[:, place]
    elif type(dataset) is data.TensorDataset:
        yield from enumerate(dataset.tensors)
    elif size := length(dataset):
        for key, part in list(attributes(dataset).items()):
            inside = dict.values(items(part)) if is_a(items(part), dict) else [part]
            for place, held in enumerate(inside) if len(inside) <= _MOST_COLUMNS else ():
                if length(held) == size:
                    yield (key, place), held


def _chosen_rows(subset: Any) -> np.ndarray:
    return np.asarray(row_numbers(subset.indices) or [], np.int64)


def stores(dataset: Any, key: tuple[Any, ...] = ()) -> Iterator[Store]:
    if len(key) > _MOST_DEPTH:
        return
    if type(dataset) is data.Subset:
        chosen = _chosen_rows(dataset)
        for store in stores(dataset.dataset, key):
            yield store._replace(read=functools.partial(_chosen, store, chosen))
    elif type(dataset) is data.ConcatDataset:
        yield from _joined(dataset, key)
    elif is_arrow(dataset):
        yield from _arrow(dataset, key)
    elif _is_pandas(dataset, "Series"):
        yield from stores(dataset.to_numpy(), key) if is_a(dataset.dtype, np.dtype) else ()
    elif is_a(dataset, (list, tuple, Tensor, np.ndarray)):
        yield from _table(_plain(dataset), key)
    else:
        is_direct = type(dataset) is data.TensorDataset
        for step, part in _parts(dataset):
            for store in stores(part, (*key, step)):
                yield store._replace(direct=store.direct and is_direct)


def _chosen(store: Store, chosen: np.ndarray, rows: np.ndarray) -> Rows:
    return store.read(chosen[rows])


def _joined(dataset: Any, key: tuple[Any, ...]) -> Iterator[Store]:
    groups = [{store.key: store for store in stores(part, key)} for part in dataset.datasets]
    ends = [0, *dataset.cumulative_sizes]

    def read(parts: list[Store], rows: np.ndarray) -> Rows:
        # The rows may come in any order, so they are read part by part and then put back in it.
        owners = np.searchsorted(ends, rows, "right") - 1
        pieces = [parts[n].read(rows[owners == n] - ends[n]) for n in np.unique(owners)]
        flat, lengths = (np.concatenate(halves) for halves in zip(*pieces, strict=True))
        places = np.argsort(owners, kind="stable")
        return flat[np.argsort(places.repeat(lengths), kind="stable")], lengths[places.argsort()]

    for name in groups[0]:
        if all(name in group for group in groups):
            parts = [group[name] for group in groups]
            yield Store(name, functools.partial(read, parts), all(part.direct for part in parts))


def _table(table: Any, key: tuple[Any, ...]) -> Iterator[Store]:
    if is_a(table, (list, tuple)) or table.dtype == object:
        yield from _listed(table, key, ()) if len(table) else ()
    elif table.ndim:
        yield Store(key, functools.partial(_rectangular, table))
        columns = table.shape[1] if table.ndim == 2 else 0
        for place in range(columns) if 1 < columns <= _MOST_COLUMNS else ():
            yield Store((*key, place), functools.partial(_rectangular, table[:, place]))


def _rectangular(table: Any, rows: np.ndarray) -> Rows:
    if rows.max() >= len(table):  # On the GPU, this would be a fault of our own.
        raise IndexError
    flat = as_array(table[rows]).ravel()
    return flat, np.full(len(rows), flat.size // len(rows))


def _cells(record: Any) -> dict[Any, Any]:
    if is_a(record, dict):
        return {key: cell for key, cell in dict.items(record) if is_exactly(key, str, int)}
    return dict(enumerate(_plain(record)[:_MOST_COLUMNS])) if is_a(record, (list, tuple)) else {}


def _listed(table: Any, key: tuple[Any, ...], steps: tuple[Any, ...]) -> Iterator[Store]:
    def cell(row: int) -> Any:
        return functools.reduce(lambda record, step: _cells(record)[step], steps, table[row])

    def read(rows: np.ndarray) -> Rows:
        cells = [cell(row) for row in rows.tolist()]
        if is_numbers(cells):
            return as_array(cells), np.ones(len(rows), np.int64)
        if not all(map(is_field, cells)):
            raise TypeError
        parts = [as_array(part).ravel() for part in cells]
        return np.concatenate(parts), np.array([part.size for part in parts])

    if is_field(cell(0)):
        yield Store((*key, *steps), read)
    elif len(steps) < 2:
        for step in list(_cells(cell(0)))[:_MOST_COLUMNS]:
            yield from _listed(table, key, (*steps, step))


def _arrow_column(dataset: Any, name: str, rows: Any) -> Any:
    """Indexing the dataset itself would run the user's transform."""
    from datasets.formatting import query_table

    order = attributes(dataset).get("_indices")
    return query_table(dataset.data.select([name]), rows, order)[name].combine_chunks()


def _arrow(dataset: Any, key: tuple[Any, ...]) -> Iterator[Store]:
    import pyarrow.compute

    def read(name: str, rows: np.ndarray) -> Rows:
        column, ends = _arrow_column(dataset, name, rows.tolist()), np.arange(len(rows) + 1)
        while not pyarrow.types.is_primitive(column.type):
            lengths = pyarrow.compute.list_value_length(column).fill_null(0)
            column, ends = column.flatten(), np.append(0, np.cumsum(lengths))[ends]
        return as_array(column.to_numpy(zero_copy_only=False)), np.diff(ends)

    for column in dataset.data.schema:
        inner = column.type
        while hasattr(inner, "value_type") and not pyarrow.types.is_dictionary(inner):
            inner = inner.value_type
        if pyarrow.types.is_integer(inner) or pyarrow.types.is_floating(inner):
            is_direct = dataset.format["type"] != "custom"
            yield Store((*key, column.name), functools.partial(read, column.name), is_direct)


def has_rows_of(whole: Any, part: Any) -> bool:
    """Whether one Arrow dataset is the other with columns removed, as `Trainer` makes it."""
    if not (is_arrow(whole) and is_arrow(part) and {*part.column_names} <= {*whole.column_names}):
        return False
    orders = [getattr(attributes(one).get("_indices"), "table", None) for one in (whole, part)]
    return bool(
        orders[0] == orders[1] and whole.data.table.select(part.column_names) == part.data.table
    )


def owner(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset beneath PyTorch's wrappers that holds this row, and the row's index in it."""
    if type(dataset) is data.Subset:
        return owner(dataset.dataset, int(_plain(dataset.indices)[index]))
    if type(dataset) is data.ConcatDataset:
        part = int(np.searchsorted(dataset.cumulative_sizes, index, "right"))
        return owner(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return dataset, index


def stored_files(dataset: Any, index: int, depth: int = 0) -> set[str]:
    """The existing files whose paths are stored at a row's place."""
    dataset, index = owner(dataset, index)
    if is_arrow(dataset):
        texts = (c.name for c in dataset.data.schema if str(c.type).endswith("string"))
        cells = [_arrow_column(dataset, name, index)[0].as_py() for name in texts]
    elif _is_pandas(dataset, "Series") or is_a(dataset, (list, tuple, np.ndarray)):
        row = (dataset.iloc if _is_pandas(dataset, "Series") else _plain(dataset))[index]
        cells = [str(row) if type(row) is np.str_ else row, *_cells(row).values()]
    else:
        parts = _parts(dataset) if depth < _MOST_DEPTH else ()
        return {file for _, part in parts for file in stored_files(part, index, depth + 1)}
    return {file for cell in cells if (file := existing_file(cell))}


def classes(dataset: Any) -> list[str]:
    """The class names of an image folder."""
    names = attributes(owner(dataset, 0)[0]).get("classes")
    return [name for name in names[:64] if type(name) is str] if type(names) is list else []
