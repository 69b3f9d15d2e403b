"""Hints for bad indices, labels and counts."""

import re

import numpy as np
from torch import Tensor

from ipycudaguard.diagnose import values
from ipycudaguard.diagnose.hints.evidence import Evidence
from ipycudaguard.introspection import attributes
from ipycudaguard.report import Hint
from ipycudaguard.report.messages import hint
from ipycudaguard.rules.requirement import CHUNK

_POSITIONAL = re.compile(r"(^|_)(pos|position|positions|positional|wpe|pe)(_|$)|^pos_?emb")
_MOST_ADDED_TOKENS = 16
_CHANCE = 0.1


def changed_since_forward(e: Evidence) -> Hint | None:
    builtin = e.stack and e.stack[-1].function == "_engine_run_backward"
    nodes = r"(Gather|Index|Embedding|NllLoss|Take|Scatter)\w*Backward\d"
    saved = re.match(nodes, e.backward or "")
    if not (builtin and saved):
        return None
    return hint("changed-since-forward", f"{e.name}.clone()", name=e.name)


def tokenizer_too_large(e: Evidence) -> Hint | None:
    low, high = e.seen
    if e.requirement.role != "row" or low < 0 or _counts_up(e):
        return None
    model = e.language_model
    if model is None and any(hasattr(type(m), "resize_token_embeddings") for m in e.modules):
        return None
    for named in e.names.all:
        if not hasattr(type(named.value), "convert_ids_to_tokens"):
            continue
        tokens = len(named.value)
        if e.size <= high < tokens and (model is not None or tokens < 2 * e.size):
            facts = {"name": named.name, "tokens": tokens, "size": e.size}
            if tokens - e.size > max(_MOST_ADDED_TOKENS, len(named.value.get_added_vocab())):
                return hint("tokenizer-too-large/other", None, **facts)
            owner = model is not None and e.names.of(model)
            fix = f"{owner}.resize_token_embeddings(len({named.name}))" if owner else None
            return hint("tokenizer-too-large/added", fix, **facts)
    return None


def added_token(e: Evidence) -> Hint | None:
    low, high = e.seen
    model = e.language_model if e.requirement.role == "row" else None
    if model is None or low < 0 or e.size not in e.bad_values:
        return None
    if high >= e.size + len(e.bad_values) or len(e.bad_values) > 4:
        return None
    fix = f"{e.names.of(model) or 'model'}.resize_token_embeddings({high + 1})"
    return hint("added-token", fix, size=e.size)


def segment_ids(e: Evidence) -> Hint | None:
    if e.requirement.role != "row" or "token_type" not in e.layer or e.seen != (0, 1):
        return None
    return hint("segment-ids", "tokenizer(..., return_token_type_ids=False)")


def _counts_up(e: Evidence) -> bool:
    """Whether the row with the greatest value counts up by one to it."""
    rows = e.sample.reshape(-1, e.sample.shape[-1])
    row = rows[rows.max(1).argmax()]
    row = row[max(0, row.argmax() - 7) : row.argmax() + 1]
    return len(row) >= min(8, e.size + 1) and bool((np.diff(row) == 1).all())


def too_long(e: Evidence) -> Hint | None:
    low, high = e.seen
    if e.requirement.role not in ("row", "index") or low < 0 or e.language_model is not None:
        return None
    table = e.names.of(e.requirement.table) or ""
    attribute = table.removesuffix(".weight").rpartition(".")[2]
    words = re.split(r"\W+", f"{e.layer} {attribute} {e.name}".lower())
    named = any(map(_POSITIONAL.search, words))
    if named and e.sample.shape[-1] == 1 and high == e.size:
        fix = f"max_new_tokens={e.size} - prompt_length"
        return hint("too-long/generation", fix, high=high, size=e.size)
    if not _counts_up(e) or not (named or (low == 0 and e.requirement.role == "row")):
        return None
    if not named:
        return hint("too-long/counting", high=high, length=high + 1, size=e.size)
    fits = e.size - int(e.sample[..., 0].max()) if e.sample.shape[-1] > e.size // 2 else e.size
    cut = f"ids[..., :{fits}]" if 0 < fits >= e.size - 4 else None
    return hint("too-long/positions", cut, high=high, size=e.size)


def two_valued_labels(e: Evidence) -> Hint | None:
    if e.requirement.role != "class" or e.size != 2 or e.used.size < 8:
        return None
    variant = {(-1, 1): "signs", (0, 255): "mask"}.get(tuple(np.unique(e.used).tolist()))
    return hint(f"two-valued-labels/{variant}", f"({e.name} > 0).long()") if variant else None


def ignore_value(e: Evidence) -> Hint | None:
    if not e.indexes or len(e.bad_values) != 1:
        return None
    (value,) = e.bad_values
    labels = e.requirement.role == "class"
    labelish = labels or e.fault.op.startswith(("gather", "scatter"))
    some_good = bool((e.used != value).any())
    if not (
        value == -100
        or (value == -1 and labels and some_good and e.seen[1] != e.size - 2)  # or all one too low
        or (value == 255 and labelish and e.size <= 200 and some_good)
    ):
        return None
    if not e.fault.op.startswith("nll_loss"):
        fix = f"{e.name}.masked_fill({e.name} == {value}, 0)"
        return hint("ignore-value/op", fix, value=value, op=e.fault.op)
    ignored, fix = e.fault.arguments["ignore_index"], f"ignore_index={value}"
    in_library = any(hasattr(type(module), "resize_token_embeddings") for module in e.modules)
    if in_library or (e.sample == ignored).any():
        fix = f"{e.name}.masked_fill({e.name} == {value}, {ignored})"
    return hint("ignore-value/loss", fix, value=value, ignored=ignored)


def reserved_zero(e: Evidence) -> Hint | None:
    arguments = e.fault.arguments
    if e.bad_values != [e.size] or 0 not in (arguments.get("blank"), arguments.get("padding_idx")):
        return None
    code = "reserved-zero/blank" if "blank" in arguments else "reserved-zero/padding"
    return hint(code, size=e.size, needed=e.size + 1)


def gaps(e: Evidence) -> Hint | None:
    if e.requirement.role != "class" or not e.indexes or e.size < 2 or "blank" in e.fault.arguments:
        return None
    batch = [(e.name, np.unique(e.used))] if e.used.size >= 5 * e.size else []
    datasets = list(e.datasets())
    if any(len(distinct) > e.size for _, distinct in datasets):
        return None
    for name, distinct in (*datasets, *batch):
        if len(distinct) == e.size:
            low, high = distinct[0], distinct[-1]
            shift = f"{e.name} {'-' if low > 0 else '+'} {abs(low)}"
            lookup = f"torch.searchsorted(all_labels.unique(), {e.name})"
            fix = shift if high - low + 1 == e.size else lookup
            return hint("renumber", fix, name=name, size=e.size, low=low, high=high)
    return None


def on_the_edge(e: Evidence) -> Hint | None:
    if not e.indexes or e.bad_values != [e.size] or e.sample.size < 2:
        return None
    for named in e.names.instances(Tensor):
        tensor = named.value
        if not tensor.is_floating_point() or not values.has_values(tensor):
            continue
        if tensor.shape[: e.sample.ndim] != e.sample.shape or tensor.numel() > CHUNK:
            continue
        columns = values.on_host(tensor).reshape(e.sample.size, -1).T[:8]
        for column in columns:
            if column.max() == 1 and (np.floor(column * e.size) == e.sample.ravel()).mean() > 0.95:
                fix = f"{e.name}.clamp(max={e.size - 1})"
                return hint("on-the-edge", fix, name=named.name, size=e.size)
    return None


def start_at_one(e: Evidence) -> Hint | None:
    low, high = e.seen
    if not e.indexes or low < 1 or high != e.size or e.size < 2:
        return None
    datasets = list(e.datasets())
    whole = [(name, distinct) for name, distinct in datasets if distinct[0] == 1]
    if any(distinct[0] < 1 for _, distinct in datasets):
        return None
    fix = f"{e.name} - 1"
    if whole and len(whole[0][1]) > e.size / 2:
        return hint("start-at-one/dataset", fix, name=whole[0][0], size=e.size)
    if low == 1 and e.size >= 10 and len(np.unique(e.used)) == e.size:
        return hint("start-at-one/every", fix, size=e.size)
    if low == 1 and (e.size / (e.size + 1)) ** e.used.size < _CHANCE:
        return hint("start-at-one/many", fix, count=e.used.size, size=e.size)
    return None


def raw_ids(e: Evidence) -> Hint | None:
    low, high = e.seen
    if not e.indexes or low < 0 or high < 4 * e.size + 16 or len(e.bad_values) < 2:
        return None
    distinct = len(np.unique(e.used))
    few = distinct <= e.size and (distinct <= 0.6 * e.used.size or low > 10 * e.size)
    # Consecutive values are numbered already, and the table is too small for them.
    if not few or (low < e.size and high - low < 4 * distinct) or e.language_model is not None:
        return None
    fix = f"torch.searchsorted(all_ids.unique(), {e.name})"
    return hint("raw-ids", fix, distinct=distinct, high=high, size=e.size)


def too_few_classes(e: Evidence) -> Hint | None:
    low, high = e.seen
    if e.requirement.role != "class" or low < 0 or not 0 < e.size <= high < 4 * e.size + 100:
        return None
    if low >= e.size or (high == 255 and e.size <= 200):
        return None  # no label fits, or the greatest may be a marker
    if high == e.size and low > 0 and not any(distinct[0] == 0 for _, distinct in e.datasets()):
        return None  # they may as well start at 1
    configs = (attributes(module).get("config") for module in e.modules)
    code = "too-few-classes/one-hot" if e.fault.op == "one_hot" else "too-few-classes/head"
    fix = None
    if any(getattr(config, "num_labels", None) == e.size for config in configs):
        fix = f"from_pretrained(..., num_labels={high + 1})"
    elif e.fault.op.startswith("nll_loss_"):
        fix = f"nn.Linear(..., {high + 1})"
    return hint(code, fix, high=high, needed=high + 1, size=e.size)


def negative_row(e: Evidence) -> Hint | None:
    low, high = e.seen
    if e.requirement.role != "row" or low >= 0 or high >= e.size or low < -(2**31):
        return None
    return hint("negative-row", f"{e.name}.clamp(min=0)")


def stale_offsets(e: Evidence) -> Hint | None:
    low, high = e.seen
    if e.requirement.role != "offset" or low < 0 or (np.diff(e.sample) < 0).any():
        return None
    return hint("stale-offsets", high=high, size=e.size)


def too_many_slots(e: Evidence) -> Hint | None:
    source, total = e.requirement.table, e.requirement.total
    if not e.fault.op.startswith("masked_scatter") or source is None or total is None:
        return None
    width = source.size(-1) if source.dim() > 1 else 0
    if width < 2 or e.fault.arguments["self"].shape[-1:] != (width,) or int(total) % width:
        return None
    return hint("too-many-slots", places=int(total) // width, width=width, vectors=e.size // width)
