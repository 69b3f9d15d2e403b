"""Hints for bad probabilities, and for NaN wherever it shows."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ipycudaguard.compat import bare
from ipycudaguard.diagnose import values
from ipycudaguard.diagnose.hints import fixes
from ipycudaguard.diagnose.hints.evidence import Evidence
from ipycudaguard.diagnose.names import members, submodules
from ipycudaguard.introspection import is_a, name_of
from ipycudaguard.report import Hint
from ipycudaguard.report.messages import REPLAY_TRACE, hint, note

_MOST_NODES = 20_000
_RAW_SCORES = ("Addmm", "Mm", "Bmm", "Convolution", "Mv", "Dot")
_RESHAPES = ("View", "UnsafeView", "Squeeze", "Unsqueeze", "Reshape", "Select", "Slice", "Clone")


def _weights(e: Evidence, tensor: Tensor) -> list[Tensor]:
    """The parameters that `tensor` was computed from, or else those of the modules at hand."""
    found: list[Tensor] = []
    pending: list[Any] = [bare.attribute(tensor, "grad_fn")]
    visited: dict[int, Any] = {id(None): None}
    while pending and len(visited) < _MOST_NODES:
        if id(node := pending.pop()) not in visited:
            visited[id(node)] = node
            pending += [earlier for earlier, _ in node.next_functions]
            if name_of(type(node)) == "AccumulateGrad" and is_a(node.variable, Parameter):
                found.append(node.variable)
    if found:
        return found
    at_hand = [*e.modules, *(named.value for named in e.names.instances(Module) if named.on_line)]
    parts = (part for module in at_hand for part in submodules(module))
    return list(
        {id(w): w for part in parts for w in members(part, "_parameters").values()}.values()
    )


def _inputs(e: Evidence, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The real tensors that the cell's line passes to a module which is still running."""
    outermost = next((p for p in e.stack if is_a(p.locals.get("self"), Module)), None)
    if outermost is not None:
        given = outermost.locals.get("args", ()), outermost.locals.get("kwargs", {})
        if type(given[0]) is tuple and type(given[1]) is dict:
            for value in (*given[0], *given[1].values()):
                name = e.names.of(value) if is_a(value, Tensor) else None
                if name and value is not tensor and bare.attribute(value, "grad_fn") is None:
                    yield name, bare.plain(value)


def _scores_beside(e: Evidence, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Tensors of the same shape where the op was called, such as the logits of probabilities."""
    if e.fault.op != "multinomial":
        return
    for place in e.stack[-2:]:
        for name, value in place.locals.items():
            if not is_a(value, Tensor) or value is tensor:
                continue
            scores, shape = bare.plain(value), bare.attribute(tensor, "shape")
            if values.has_values(scores) and scores.is_floating_point() and scores.shape == shape:
                yield name, scores


def not_finite(e: Evidence) -> Hint | None:
    tensor = e.fault.requirement.tensor
    if e.has_cast_nan:
        return hint("nan-cast", REPLAY_TRACE, value=min(map(int, e.bad_values)))
    table = e.requirement.table
    if e.requirement.role == "index" and e.bad_values in ([-1], [e.size]) and table is not None:
        # A search through NaN finds nothing, and so ends one place outside.
        ends = values.extent(table) if Tensor.is_floating_point(table) else None
        if not ends or ends[0] == ends[0] or not _in_bad_rows(e, bare.plain(table)):
            return None
        tensor, fact = table, note("rows-hold-nan")
    elif "nan" in e.bad_values or "inf" in e.bad_values:
        fact = note("values-are-nan" if "nan" in e.bad_values else "values-are-infinite")
    else:
        return None
    sources = list(_scores_beside(e, tensor))
    for name, scores in sources:
        masked = (scores == -torch.inf).all(-1).cpu()
        if masked.any() and torch.equal(masked, Tensor.isnan(tensor).all(-1).cpu()):
            return hint("masked-row", fact=fact, name=name)
    weights = _weights(e, tensor)
    if broken := [weight for weight in weights if not values.is_finite(weight)]:
        first = next(filter(None, map(e.names.of, broken)), None)
        code = "nan-weights/named" if first else "nan-weights/unnamed"
        counts = {"broken": len(broken), "weights": len(weights)}
        return hint(code, REPLAY_TRACE, fact=fact, name=first, **counts)
    for name, given in _inputs(e, tensor):
        ends = values.extent(given) if given.is_floating_point() else None
        if ends and not ends[1] < torch.inf:  # -inf alone is an ordinary mask
            fix = f"torch.isfinite({name}).logical_not().nonzero()"
            return hint("nan-input", fix, fact=fact, name=name)
    half = (
        sum(bare.attribute(weight, "dtype") == torch.float16 for weight in weights)
        > len(weights) / 2
    )
    if half and not any(values.is_finite(scores) for _, scores in sources):
        owner = next(filter(None, map(e.names.of, reversed(e.modules))), "model")
        return hint("float16-overflow", f"{owner}.to(torch.bfloat16)", fact=fact)
    return hint("nan/weights" if weights else "nan", REPLAY_TRACE, fact=fact)


def _in_bad_rows(e: Evidence, table: Tensor) -> bool:
    index = bare.plain(e.fault.requirement.tensor)
    if not e.fault.op.startswith("gather") or index.dim() != table.dim():
        return False
    holds_nan = table.isnan().any(e.requirement.dim, keepdim=True)
    bad = ((index < 0) | (index >= e.size)).any(e.requirement.dim, keepdim=True)
    return holds_nan.shape == bad.shape and bool(holds_nan[bad].all())


def _last_op(tensor: Tensor) -> str:
    node: Any = bare.attribute(tensor, "grad_fn")
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return node.name() if node is not None else ""


def logits(e: Evidence) -> Hint | None:
    low, high = e.seen
    if e.requirement.role != "probability" or e.requirement.argument == "target":
        return None
    made_by = _last_op(e.fault.requirement.tensor)
    if made_by.startswith("LogSoftmax"):
        return hint("log-probabilities", f"{e.name}.exp()", name=e.name)
    if made_by.startswith("Tanh"):
        return hint("tanh", f"({e.name} + 1) / 2", name=e.name)
    from_layer = made_by.startswith(_RAW_SCORES)
    if not from_layer and not (low < -0.25 and high > 0 and (low < -1 or high > 1)):
        return None
    if e.fault.op == "binary_cross_entropy":
        fix = fixes.with_logits(e)
    else:
        fix = f"{e.name}.softmax(-1)" if e.fault.op == "multinomial" else f"{e.name}.sigmoid()"
    code = "logits/layer" if from_layer else "logits/range"
    return hint(code, fix, name=e.name, low=values.spell(low), high=values.spell(high))


def unscaled(e: Evidence) -> Hint | None:
    low, high = e.seen
    if e.requirement.argument != "target" or e.requirement.role != "probability":
        return None
    whole = bool((e.sample % 1 == 0).all())
    if whole and low >= 0 and 200 <= high <= 255:
        if high == 255 and set(e.sample.ravel().tolist()) == {0, 1, 255}:
            return hint("ignore-value/targets", f"keep = {e.name} != 255")
        return hint("unscaled", f"{e.name} / 255", high=high)
    if set(e.sample.ravel().tolist()) == {-1, 1}:
        return hint("two-valued-labels/targets", f"({e.name} > 0).float()")
    return None


def slightly_outside(e: Evidence) -> Hint | None:
    low, high = e.seen
    wanted = e.requirement
    if wanted.role != "probability" or wanted.high is None or wanted.argument == "target":
        return None
    if not (low >= 0 and 1 < high <= 1.25 and (e.sample <= 1).mean() > 0.5):
        return None
    rounded = high - 1 <= 8 * torch.finfo(wanted.tensor.dtype).eps
    code = "slightly-outside/rounding" if rounded else "slightly-outside"
    return hint(code, f"{e.name}.clamp(0, 1)", high=values.spell(high))
