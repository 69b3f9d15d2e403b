"""Hints for bad indices, labels and counts."""

from __future__ import annotations

import re

import numpy as np
from torch import Tensor

from ipycudaguard.diagnose import values
from ipycudaguard.diagnose.hints.evidence import Evidence
from ipycudaguard.diagnose.syntax import attributes
from ipycudaguard.report import Hint
from ipycudaguard.rules.requirement import CHUNK

_POSITIONAL = re.compile(r"(^|_)(pos|position|positions|positional|wpe|pe)(_|$)|^pos_?emb")
_MOST_ADDED_TOKENS = 16
_CHANCE = 0.1


def changed_since_forward(e: Evidence) -> Hint | None:
    builtin = e.stack and e.stack[-1].function == "_engine_run_backward"
    saved = re.match(
        r"(Gather|Index|Embedding|NllLoss|Take|Scatter)\w*Backward\d", e.backward or ""
    )
    if not (builtin and saved):
        return None
    cause = (
        f"The forward pass accepted `{e.name}`, so it was overwritten before `backward` read it, "
        "as through `.data` or NumPy. Pass a copy, or write to it after `backward`."
    )
    return Hint("changed-since-forward", cause, f"{e.name}.clone()")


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
            cause = f"`{named.name}` has {tokens} tokens, and the table has {e.size} rows."
            if tokens - e.size > max(_MOST_ADDED_TOKENS, len(named.value.get_added_vocab())):
                cause += " Added tokens do not explain that: is it this model's tokenizer?"
                return Hint("tokenizer-too-large", cause)
            cause += " Tokens were added to the tokenizer, but not to the model."
            owner = model is not None and e.names.of(model)
            fix = f"{owner}.resize_token_embeddings(len({named.name}))" if owner else None
            return Hint("tokenizer-too-large", cause, fix)
    return None


def added_token(e: Evidence) -> Hint | None:
    low, high = e.seen
    model = e.language_model if e.requirement.role == "row" else None
    if model is None or low < 0 or e.size not in e.bad_values:
        return None
    if high >= e.size + len(e.bad_values) or len(e.bad_values) > 4:
        return None
    cause = f"{e.size} is the first id past the vocabulary, which is the id of an added token."
    fix = f"{e.names.of(model) or 'model'}.resize_token_embeddings({high + 1})"
    return Hint("added-token", cause, fix)


def segment_ids(e: Evidence) -> Hint | None:
    if e.requirement.role != "row" or "token_type" not in e.layer or e.seen != (0, 1):
        return None
    cause = "This model has one segment type, and the batch marks two. Leave out `token_type_ids`."
    return Hint("segment-ids", cause, "tokenizer(..., return_token_type_ids=False)")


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
    words = re.split(
        r"\W+", f"{e.layer} {table.removesuffix('.weight').rpartition('.')[2]} {e.name}".lower()
    )
    named = any(map(_POSITIONAL.search, words))
    if named and e.sample.shape[-1] == 1 and high == e.size:
        cause = f"Generation has reached position {high}, and the table has {e.size} positions."
        cause += f" The prompt and the new tokens together must fit in {e.size}."
        return Hint("too-long", cause, f"max_new_tokens={e.size} - prompt_length")
    if not _counts_up(e) or not (named or (low == 0 and e.requirement.role == "row")):
        return None
    room = e.size - int(e.sample[..., 0].max()) if e.sample.shape[-1] > e.size // 2 else e.size
    if named:
        cause = f"The sequence reaches position {high}, and the table has {e.size} positions."
        cause += " Cut or split it."
    else:
        cause = f"The indices count from 0 to {high}, as positions do: a sequence of {high + 1} "
        cause += f"is longer than the table of {e.size}. Cut or split it, or enlarge the table."
    return Hint(
        "too-long", cause, f"ids[..., :{room}]" if named and 0 < room >= e.size - 4 else None
    )


def two_valued_labels(e: Evidence) -> Hint | None:
    if e.requirement.role != "class" or e.size != 2 or e.used.size < 8:
        return None
    distinct = np.unique(e.used).tolist()
    if distinct == [-1, 1]:
        cause = "The labels are only -1 and 1, and the two classes are numbered 0 and 1."
    elif distinct == [0, 255]:
        cause = (
            "The labels are only 0 and 255, as in a mask saved as an image. Classes are 0 and 1."
        )
    else:
        return None
    return Hint("two-valued-labels", cause, f"({e.name} > 0).long()")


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
    cause = f"The only bad value is {value}, which usually marks what a loss should ignore"
    if not e.fault.op.startswith("nll_loss"):
        cause += f". `{e.fault.op}` ignores nothing, so replace it first and mask the result."
        return Hint("ignore-value", cause, f"{e.name}.masked_fill({e.name} == {value}, 0)")
    ignored = e.fault.arguments["ignore_index"]
    cause += f", but this loss ignores {ignored}."
    in_library = any(hasattr(type(module), "resize_token_embeddings") for module in e.modules)
    if in_library or (e.sample == ignored).any():
        return Hint("ignore-value", cause, f"{e.name}.masked_fill({e.name} == {value}, {ignored})")
    return Hint("ignore-value", cause, f"ignore_index={value}")


def reserved_zero(e: Evidence) -> Hint | None:
    arguments = e.fault.arguments
    if e.bad_values != [e.size] or 0 not in (arguments.get("blank"), arguments.get("padding_idx")):
        return None
    kept_for, what = ("the blank", "classes") if "blank" in arguments else ("padding", "rows")
    cause = (
        f"0 is kept for {kept_for}, so ids up to {e.size} need {e.size + 1} {what}, not {e.size}."
    )
    return Hint("reserved-zero", cause)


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
            cause = (
                f"`{name}` has {e.size} distinct labels, as many as there are classes, but they "
            )
            cause += f"run from {low} to {high}. Renumber them from 0."
            shift = f"{e.name} {'-' if low > 0 else '+'} {abs(low)}"
            lookup = f"torch.searchsorted(all_labels.unique(), {e.name})"
            return Hint("renumber", cause, shift if high - low + 1 == e.size else lookup)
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
                cause = f"`{named.name}` holds exactly 1.0, and 1.0 × {e.size} is one past the end."
                return Hint("on-the-edge", cause, f"{e.name}.clamp(max={e.size - 1})")
    return None


def start_at_one(e: Evidence) -> Hint | None:
    low, high = e.seen
    if not e.indexes or low < 1 or high != e.size or e.size < 2:
        return None
    datasets = list(e.datasets())
    whole = [(name, distinct) for name, distinct in datasets if distinct[0] == 1]
    if any(distinct[0] < 1 for _, distinct in datasets):
        return None
    if whole and len(whole[0][1]) > e.size / 2:
        evidence = f"`{whole[0][0]}` runs from 1 to {e.size}"
    elif low == 1 and e.size >= 10 and len(np.unique(e.used)) == e.size:
        evidence = f"Every value from 1 to {e.size} occurs, and 0 does not"
    elif low == 1 and (e.size / (e.size + 1)) ** e.used.size < _CHANCE:
        evidence = f"The {e.used.size} values run from 1 to {e.size}, with no 0"
    else:
        return None
    cause = f"{evidence}: they are numbered from 1, and PyTorch numbers from 0."
    return Hint("start-at-one", cause, f"{e.name} - 1")


def raw_ids(e: Evidence) -> Hint | None:
    low, high = e.seen
    if not e.indexes or low < 0 or high < 4 * e.size + 16 or len(e.bad_values) < 2:
        return None
    distinct = len(np.unique(e.used))
    few = distinct <= e.size and (distinct <= 0.6 * e.used.size or low > 10 * e.size)
    # Consecutive values are numbered already, and the table is too small for them.
    if not few or (low < e.size and high - low < 4 * distinct) or e.language_model is not None:
        return None
    cause = (
        f"There are only {distinct} distinct values, but they reach {high}: they look like raw "
        f"ids, not places in a list of {e.size}. Renumber them, the same way for every batch."
    )
    return Hint("raw-ids", cause, f"torch.searchsorted(all_ids.unique(), {e.name})")


def too_few_classes(e: Evidence) -> Hint | None:
    low, high = e.seen
    if e.requirement.role != "class" or low < 0 or not 0 < e.size <= high < 4 * e.size + 100:
        return None
    if low >= e.size or (high == 255 and e.size <= 200):
        return None  # no label fits, or the greatest may be a marker
    if high == e.size and low > 0 and not any(distinct[0] == 0 for _, distinct in e.datasets()):
        return None  # they may as well start at 1
    configs = (attributes(module).get("config") for module in e.modules)
    head = "`num_classes` is" if e.fault.op == "one_hot" else "the head has"
    cause = f"Labels up to {high} need {high + 1} classes, and {head} {e.size}."
    cause += " It is too narrow, unless the labels are wrong or their numbering has gaps."
    fix = None
    if any(getattr(config, "num_labels", None) == e.size for config in configs):
        fix = f"from_pretrained(..., num_labels={high + 1})"
    elif e.fault.op.startswith("nll_loss_"):
        fix = f"nn.Linear(..., {high + 1})"
    return Hint("too-few-classes", cause, fix)


def negative_row(e: Evidence) -> Hint | None:
    low, high = e.seen
    if e.requirement.role != "row" or low >= 0 or high >= e.size or low < -(2**31):
        return None
    cause = "A table takes no negative index: it does not count from the end, as `x[-1]` does."
    cause += " Clamp or shift the values, or give them a row of their own."
    return Hint("negative-row", cause, f"{e.name}.clamp(min=0)")


def stale_offsets(e: Evidence) -> Hint | None:
    low, high = e.seen
    if e.requirement.role != "offset" or low < 0 or (np.diff(e.sample) < 0).any():
        return None
    cause = (
        f"The offsets describe at least {high} values, and there are {e.size}: they were computed "
        "for longer data. Compute them after any filtering or truncation."
    )
    return Hint("stale-offsets", cause)


def too_many_slots(e: Evidence) -> Hint | None:
    source, total = e.requirement.table, e.requirement.total
    if not e.fault.op.startswith("masked_scatter") or source is None or total is None:
        return None
    width = source.size(-1) if source.dim() > 1 else 0
    if width < 2 or e.fault.arguments["self"].shape[-1:] != (width,) or int(total) % width:
        return None
    cause = (
        f"The mask has places for {int(total) // width} vectors of {width}, and the source has "
        f"{e.size // width}. There must be a vector for each placeholder."
    )
    return Hint("too-many-slots", cause)
