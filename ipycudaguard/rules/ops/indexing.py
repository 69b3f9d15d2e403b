"""Lookups, gathers and scatters."""

import math

import torch
from torch import Tensor

from ipycudaguard.rules.requirement import Requirement, unexpanded
from ipycudaguard.rules.rule import (
    INDEX_TYPES,
    Arguments,
    Rule,
    indexes,
    never_decreasing,
    offsets_into,
    within,
)

_MASKS = (torch.bool, torch.uint8)
_EITHER = (IndexError, RuntimeError)  # the CPU's choice depends on the shapes
_REROUTED = "In deterministic mode, CUDA also takes -n to -1."


def _rows(index: Tensor, weight: Tensor, *, wraps: bool = False) -> list[Requirement]:
    if weight.dim() != 2 or index.dtype not in INDEX_TYPES:
        return []
    size = weight.size(0)
    headline = "Index {value} is out of range for {table}, which has {size} row{s}"
    low = -size if wraps else 0
    return [Requirement("indices", index, low, size - 1, headline, "index", "row", weight, 0, size)]


def _embedding_backward(a: Arguments, cuda: bool) -> list[Requirement]:
    size = a["num_weights"]
    requirements = within("indices", a["indices"], 0, size - 1, f"a table of {size} rows")
    for requirement in requirements:
        if not 0 <= a["padding_idx"] < size:
            requirement.exempt = a["padding_idx"]
    return requirements


def _bag(a: Arguments, cuda: bool) -> list[Requirement]:
    indices, offsets = a["indices"], a["offsets"]
    if indices.dim() != 1 or offsets.dim() != 1 or not offsets.numel():
        return []
    rows = _rows(indices, a["weight"])
    if a["include_last_offset"] and cuda:
        offsets = offsets[:-1]
    elif a["include_last_offset"] and a["mode"] != 2 and rows:  # max mode reads every index
        rows[0].only = torch.arange(len(indices), device=indices.device) < offsets[-1]
    if cuda and offsets.numel():  # its kernel takes the first offset to be 0
        read = torch.arange(len(offsets), device=offsets.device) > 0
        bounds = offsets_into("offsets", offsets, len(indices), "indices")
        bounds.only = read | (offsets == 0)
        return [bounds, never_decreasing("offsets", offsets * read), *rows]
    bounds = offsets_into("offsets", offsets, len(indices), "indices")
    return [bounds, never_decreasing("offsets", offsets), *rows]


def _advanced(a: Arguments, cuda: bool) -> list[Requirement]:
    table = a["self"]
    sorts = a.get("accumulate") or torch.are_deterministic_algorithms_enabled()
    if cuda and sorts and a.get("unsafe"):
        return []
    requirements, masks, dim = [], [], 0
    for place, index in enumerate(a["indices"]):
        if index is None:
            dim += 1
        elif not index.numel():
            return []
        elif index.dtype in _MASKS:
            masks.append(index)
            dim += index.dim()
        else:
            requirements += indexes(f"indices[{place}]", index, table, dim, wraps=True)
            dim += 1
    if not table.numel() or dim > table.dim():
        return []
    for requirement in requirements if masks else ():
        # A mask that selects nothing broadcasts the other indices away.
        selects = torch.stack([mask.any().bool().to(requirement.tensor.device) for mask in masks])
        requirement.only = selects.all().expand(requirement.tensor.shape)
    return requirements


def _along(a: Arguments, cuda: bool) -> list[Requirement]:
    return indexes("index", a["index"], a["self"], a["dim"])


def _along_wrapping(a: Arguments, cuda: bool) -> list[Requirement]:
    return indexes("index", a["index"], a["self"], a["dim"], wraps=True)


def _along_if_any(a: Arguments, cuda: bool) -> list[Requirement]:
    return _along(a, cuda) if a["self"].numel() else []


def _rerouted(a: Arguments, cuda: bool) -> list[Requirement]:
    if "source" in a and not a["source"].numel():
        return []
    wraps = (
        cuda
        and torch.are_deterministic_algorithms_enabled()
        and a.get("reduce", "add") in ("add", "sum", "mean")
        and a.get("include_self", True)
    )
    return indexes("index", a["index"], a["self"], a["dim"], wraps=wraps)


def _flat(a: Arguments, cuda: bool) -> list[Requirement]:
    size = a["self"].numel()
    return within("index", a["index"], -size, size - 1, f"a tensor of {size} elements")


def _masked_scatter(a: Arguments, cuda: bool) -> list[Requirement]:
    mask, source = a["mask"], a["source"]
    shape = torch.broadcast_shapes(mask.shape, a["self"].shape)
    if mask.dtype != torch.bool or not math.prod(shape):
        return []
    stored = unexpanded(mask)
    total = stored.count_nonzero() * (math.prod(shape) // stored.numel())
    headline = "The mask selects {total} elements, but {table} has only {size}"
    size = source.numel()
    enough = Requirement(
        "mask", mask, 0, size, headline, "count", table=source, size=size, total=total
    )
    return [enough]


def _repeats(a: Arguments, cuda: bool) -> list[Requirement]:
    repeats, size = a["repeats"], a["output_size"]
    if size is None or repeats.dtype not in INDEX_TYPES or not repeats.numel():
        return []
    negative = "Repeat count {value} in {name} is negative"
    unequal = "The repeat counts add up to {total}, but `output_size` is {size}"
    return [
        Requirement("repeats", repeats, 0, None, negative, "value"),
        Requirement(
            "repeats", repeats, size, size, unequal, "count", size=size, total=repeats.sum()
        ),
    ]


def _segments(a: Arguments, cuda: bool) -> list[Requirement]:
    lengths, offsets, size = a["lengths"], a["offsets"], a["data"].size(a["axis"])
    if offsets is not None:
        bounds = offsets_into("offsets", offsets, size, "elements")
        return [bounds, never_decreasing("offsets", offsets)]
    if lengths is None or not a["unsafe"] or not lengths.numel():
        return []
    negative = "Segment length {value} in {name} is negative"
    overrun = "The segment lengths add up to {total}, but the data has {size} elements"
    total = lengths.sum(-1).max()
    return [
        Requirement("lengths", lengths, 0, None, negative, "value"),
        Requirement("lengths", lengths, 0, size, overrun, "count", size=size, total=total),
    ]


RULES = (
    Rule(
        "embedding embedding.out",
        "`nn.Embedding`",
        "0 ≤ index < rows",
        lambda a, cuda: _rows(a["indices"], a["weight"]) if a["weight"].numel() else [],
        (IndexError,),
    ),
    Rule(
        "embedding_renorm_ embedding_renorm",
        "`max_norm=`",
        "-rows ≤ index < rows",
        lambda a, cuda: _rows(a["indices"], a["self"], wraps=True),
        (IndexError,),
    ),
    Rule(
        "embedding_dense_backward",
        "backward of `nn.Embedding`",
        "0 ≤ index < rows, or `padding_idx`",
        _embedding_backward,
        differs="The CPU skips bad indices, so only CUDA is checked.",
        keys=("CUDA",),
    ),
    Rule(
        "_embedding_bag _embedding_bag_forward_only",
        "`nn.EmbeddingBag`",
        "0 ≤ index < rows; offsets never decrease, and stay within the indices",
        _bag,
        differs="CUDA reads neither the first offset nor, with `include_last_offset`, the last.",
    ),
    Rule(
        "index_select index_select.out", "`index_select`", "0 ≤ index < n", _along_if_any, _EITHER
    ),
    Rule(
        "index.Tensor index.Tensor_out _unsafe_index.Tensor",
        "`x[index]`",
        "-n ≤ index < n, for each integer index",
        _advanced,
        (IndexError,),
    ),
    Rule(
        "index_put_ index_put index_put.out _unsafe_index_put _index_put_impl_",
        "`x[index] = v`, backward of `x[index]`",
        "-n ≤ index < n, for each integer index",
        _advanced,
        (IndexError,),
        "With `unsafe=True`, CUDA's accumulating kernel wraps any index.",
    ),
    Rule(
        "index_add index_add_ index_add.out",
        "`index_add`",
        "0 ≤ index < n",
        _rerouted,
        _EITHER,
        _REROUTED,
    ),
    Rule(
        "index_copy index_copy_ index_copy.out",
        "`index_copy`, static KV caches",
        "0 ≤ index < n",
        _rerouted,
        (IndexError,),
        _REROUTED,
    ),
    Rule(
        "index_reduce index_reduce_ index_reduce.out",
        "`index_reduce`",
        "0 ≤ index < n",
        _along_if_any,
        (IndexError,),
    ),
    Rule(
        "index_fill.int_Scalar index_fill_.int_Scalar index_fill.int_Scalar_out "
        "index_fill.int_Tensor index_fill_.int_Tensor index_fill.int_Tensor_out",
        "`index_fill`",
        "-n ≤ index < n",
        lambda a, cuda: _along_wrapping(a, cuda) if a["self"].numel() else [],
        (IndexError,),
    ),
    Rule(
        "take take.out put put_ put.out",
        "`take`, `put_`",
        "-numel ≤ index < numel",
        _flat,
        (IndexError,),
    ),
    Rule("gather gather.out", "`gather`, `take_along_dim`", "0 ≤ index < n", _along),
    Rule(
        "scatter.src scatter_.src scatter.src_out scatter.reduce scatter_.reduce "
        "scatter.reduce_out scatter_add scatter_add_ scatter_add.out scatter_reduce.two "
        "scatter_reduce_.two scatter_reduce.two_out",
        "`scatter` of a tensor, `scatter_add`, `scatter_reduce`",
        "0 ≤ index < n",
        _rerouted,
        differs="In deterministic mode, CUDA also takes -n to -1 where it copies or adds.",
    ),
    Rule(
        "scatter.value scatter_.value scatter.value_out scatter.value_reduce "
        "scatter_.value_reduce scatter.value_reduce_out",
        "`scatter` of a number",
        "0 ≤ index < n",
        _along,
    ),
    Rule(
        "masked_scatter masked_scatter_ masked_scatter.out",
        "`masked_scatter`",
        "the mask selects no more elements than the source has",
        _masked_scatter,
    ),
    Rule(
        "repeat_interleave.Tensor",
        "`repeat_interleave(output_size=)`",
        "repeats ≥ 0, and they add up to `output_size`",
        _repeats,
    ),
    Rule(
        "segment_reduce",
        "`segment_reduce`",
        "segments run forward, and stay within the data",
        _segments,
        on_request=True,
    ),
    Rule(
        "index_select",
        "`index_select` of a sparse tensor",
        "-n ≤ index < n",
        lambda a, cuda: _along_wrapping(a, cuda) if a["self"].is_sparse else [],
        (IndexError,),
        keys=("SparseCPU", "SparseCUDA"),
    ),
)
