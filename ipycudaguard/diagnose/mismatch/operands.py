"""The tensors that a failed call was given, read from its frame with nothing run again."""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ipycudaguard.compat import bare, inspection
from ipycudaguard.diagnose import context, expressions, syntax
from ipycudaguard.diagnose.frames import FrameCopy
from ipycudaguard.diagnose.names import children, members
from ipycudaguard.introspection import MISSING, is_a, items

# These only view or convert a tensor, so a stand-in with no values shows what they gave.
_VIEWS = frozenset(
    """view reshape flatten squeeze unsqueeze t transpose permute contiguous detach clone float
    double half bfloat16 long int bool""".split()
)
_MOST_NODES = 8


class Given(NamedTuple):
    """`tensor` is the operand, or the tensor that it was viewed or converted from."""

    code: str
    tensor: Tensor
    shape: list[int]
    dtype: str
    device: str

    @property
    def is_weight(self) -> bool:
        return is_a(self.tensor, torch.nn.Parameter)


def of_tensor(code: str, tensor: Tensor) -> Given:
    found = context.operand(code, tensor)
    return Given(code, tensor, found.shape or [], found.dtype or "", found.device or "")


def of_failure(place: FrameCopy) -> list[Given]:
    """`place` is the innermost frame. It is empty if no op of PyTorch's has raised the error."""
    node, in_torch = syntax.running(place), str(place.globals.get("__name__")).startswith("torch.")
    if place.function == "_engine_run_backward":
        found = _saved(place.locals.get("t_outputs"))
    elif in_torch and not isinstance(node, (ast.Call, ast.BinOp)):
        # It has checked its arguments in Python, so they are the operands.
        found = (one for name, value in place.locals.items() for one in _inside(name, value))
    else:
        parts = _parts(node)
        if isinstance(getattr(node, "ctx", None), ast.Store):  # as in `x[mask] = y`
            parts += syntax.statement(place)[-1:]
        found = (one for part in parts for one in _read(part, place))
    return list({(id(one.tensor), one.code): one for one in found}.values())


def unread(place: FrameCopy) -> list[ast.expr]:
    """The operands of the user's own expression that were computed there, and are gone by now."""
    parts = _parts(syntax.running(place)) if place.user else []
    flat = (one for part in parts for one in getattr(part, "elts", [part]))
    computed = (one for one in flat if isinstance(one, (ast.Call, ast.BinOp, ast.Subscript)))
    gone = (one for one in computed if syntax.evaluate(one, place) is MISSING)
    return [n for n in gone if not _derived(n, place) and expressions.number(n, place) is None]


def _parts(node: ast.AST | None) -> list[Any]:
    match node:
        case ast.Call(ast.Attribute(owner), given, named):
            return [owner, *given, *(keyword.value for keyword in named)]
        case ast.Call(_, given, named):
            return [*given, *(keyword.value for keyword in named)]
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
            return [left, right]
        case ast.Compare(left, _, others):
            return [left, *others]
        case ast.Subscript(owner, index):
            return [owner, index]
    return []


def _read(node: ast.AST, place: FrameCopy) -> Iterator[Given]:
    if isinstance(node, (ast.List, ast.Tuple)):
        yield from (one for part in node.elts for one in _read(part, place))
    elif isinstance(node, ast.Starred):
        yield from _read(node.value, place)
    elif (value := syntax.evaluate(node, place)) is not MISSING:
        yield from _inside(ast.unparse(node), value) if not is_a(value, Module) else ()
    elif derived := _derived(node, place):
        yield derived


def _inside(code: str, value: Any) -> Iterator[Given]:
    if is_a(value, Tensor):
        yield of_tensor(code, value)
    elif is_a(value, Module):
        tables = (members(value, table).items() for table in ("_parameters", "_buffers"))
        yield from (of_tensor(f"{code}.{name}", own) for table in tables for name, own in table)
    elif is_a(items(value), (list, tuple, dict)):
        parts = (pair for pair in children(value) if is_a(pair[1], Tensor))
        yield from (of_tensor(code + step, part) for step, part in parts)


def _derived(node: ast.AST, place: FrameCopy) -> Given | None:
    """Such as `labels.view(-1, 1).to(device)`, whose value was freed as the error rose."""
    if is_a(value := syntax.evaluate(node, place), Tensor):
        return of_tensor(ast.unparse(node), value)
    given: list[ast.expr]
    match node:
        case ast.Attribute(owner, "T"):
            method, given = "t", []
        case ast.Call(ast.Attribute(owner, method), given, []):
            pass
        case _:
            return None
    if not (source := _derived(owner, place)):
        return None
    source, arguments = source._replace(code=ast.unparse(node)), [_plain(n, place) for n in given]
    match method, arguments:
        case "cpu", []:
            return source._replace(device="cpu")
        case "cuda", []:
            return source._replace(device=_numbered("cuda"))
        case "to", [str() | torch.device() as device]:
            return source._replace(device=_numbered(str(device)))
    if method not in _VIEWS or any(type(one) is not int for one in arguments):
        return None
    stand_in = torch.empty(source.shape, dtype=getattr(torch, source.dtype), device="meta")
    result = getattr(stand_in, method)(*arguments)
    return source._replace(shape=list(result.shape), dtype=context.dtype_name(result))


def _plain(node: ast.AST, place: FrameCopy) -> Any:
    match node:
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return -number
    value = syntax.evaluate(node, place)
    return value if type(value) in (int, str, torch.device) else None


def _numbered(device: str) -> str:
    return f"cuda:{torch.cuda.current_device()}" if device == "cuda" else device


def _saved(roots: Any) -> Iterator[Given]:
    """In backward, the operands are what the nodes that had not yet run have saved."""
    nodes = [bare.attribute(root, "grad_fn") for root in roots or () if is_a(root, Tensor)]
    for count, node in enumerate(nodes):
        saved = [part for part in inspection.saved_by(node) if is_a(part, Tensor)] if node else []
        if saved or count > _MOST_NODES:
            yield from (of_tensor(f"a tensor that {node.name()} saved", part) for part in saved)
            return
        nodes += [earlier for earlier, _ in node.next_functions if earlier] if node else []
