"""What to do about the operand that disagrees."""

import ast
import math
from dataclasses import dataclass

from torch import nn

from ipycudaguard.diagnose.advice import as_code, in_nn
from ipycudaguard.diagnose.frames import FrameCopy
from ipycudaguard.diagnose.hints.fixes import with_replaced
from ipycudaguard.diagnose.mismatch.comparison import Disagreement
from ipycudaguard.diagnose.mismatch.operands import of_tensor
from ipycudaguard.diagnose.names import Names, children, members, modules_on, submodules
from ipycudaguard.introspection import attributes, is_a
from ipycudaguard.report import Hint
from ipycudaguard.report.messages import hint

_TABLES = ("_parameters", "_buffers")
_CASTS = {"float32": "float", "float64": "double", "float16": "half", "int64": "long"}
# The setting that says how large a layer's input must be, and the input's axis that it is about.
_INPUT_SIZES = {"in_features": -1, "input_size": -1, "in_channels": 1, "num_features": 1}


@dataclass
class Evidence:
    """`name` is the odd operand's. `brought` is the part of the user's `call` that brought it."""

    found: Disagreement
    name: str
    names: Names
    stack: list[FrameCopy]
    call: ast.AST | None = None
    brought: ast.expr | None = None
    brought_name: str | None = None

    def applying(self, method: str) -> str | None:
        """Code that calls the method on the odd operand."""
        if self.brought_name:
            return f"{self.brought_name} = {self.brought_name}.{method}"
        if not (self.call and self.brought):
            return None
        return with_replaced(self.call, self.brought, f"({ast.unparse(self.brought)}).{method}")


def owner_of(e: Evidence) -> tuple[nn.Module, bool] | None:
    """The running module that has the odd operand, and whether it has registered it."""
    for module in modules_on(e.stack):
        if any(held is e.found.odd.tensor for _, held in children(module)):
            tables = (members(module, table).values() for table in _TABLES)
            return module, any(own is e.found.odd.tensor for table in tables for own in table)
    return None


def unregistered(e: Evidence) -> tuple[str, bool] | None:
    """The plain list or dict in which a model keeps a running layer, and whether it is a dict."""
    running = modules_on(e.stack)
    for place, inner in enumerate(running[:-1]):
        for outer in running[place + 1 :]:
            if any(part is inner for part in submodules(outer)):
                break
            for step, held in children(outer):
                is_plain = is_a(held, (list, tuple, dict))
                if is_plain and any(part is inner for _, part in children(held)):
                    name = e.names.shortest(outer)
                    return (as_code(name) + step, is_a(held, dict)) if name else None
    return None


def for_device(e: Evidence) -> Hint | None:
    odd, wanted = e.found.odd, e.found.wanted
    if wanted == "cpu":
        return hint("to-host", e.applying("detach().cpu()"), name=e.name)
    move = f'to("{wanted}")'
    if not (owner := owner_of(e)):
        if odd.is_weight:  # A copy on the GPU would no longer be the tensor that is trained.
            return hint("move/parameter", name=e.name)
        return hint("move/tensor", e.applying(move), name=e.name, device=wanted)
    if not owner[1]:
        return hint("move/attribute", f"{as_code(e.name)} = {as_code(e.name)}.{move}", name=e.name)
    if plain := unregistered(e):
        name, kind = plain[0], "ModuleDict" if plain[1] else "ModuleList"
        fix = f"{name} = {in_nn(e.stack)}.{kind}({name}).{move}"
        return hint("unregistered-layers", fix, name=name, kind=kind)
    # A model may be spread over devices on purpose, so only a part that is all misplaced is moved.
    misplaced = [m for m in modules_on(e.stack) if _devices(m) == {odd.device}] or [owner[0]]
    module = e.names.shortest(misplaced[-1])
    moved = module and f"{as_code(module)}.{move}"
    return hint("move/module", moved, name=module or e.name, device=wanted)


def _devices(module: nn.Module) -> set[str]:
    tables = (members(part, table) for part in submodules(module) for table in _TABLES)
    return {of_tensor(*pair).device for table in tables for pair in table.items()}


def for_dtype(e: Evidence) -> Hint | None:
    odd, wanted = e.found.odd, e.found.wanted
    if wanted is None or odd.is_weight:
        return None
    cast = f"{_CASTS[wanted]}()" if wanted in _CASTS else f"to(torch.{wanted})"
    fix = f"{as_code(e.name)} = {as_code(e.name)}.{cast}" if owner_of(e) else e.applying(cast)
    if "float" in odd.dtype and "float" not in wanted:
        # Only the values could show that nothing is lost, and reading them would wait for the GPU.
        return hint("cast/whole", fix, name=e.name, dtype=wanted)
    return hint("cast/numpy" if odd.dtype == "float64" else "cast", fix, name=e.name, dtype=wanted)


def for_shape(e: Evidence) -> Hint | None:
    odd, other = e.found.odd, e.found.other
    running = modules_on(e.stack[-2:])[:1]
    for setting, axis in _INPUT_SIZES.items() if running else ():
        if type(size := attributes(running[0]).get(setting)) is int and len(odd.shape) > axis:
            return _for_layer(e, running[0], setting, size)
    if not other or other.is_weight or not odd.shape:
        return None
    # Labels in a column are the one case in which a size of 1 is all that differs.
    if odd.shape == [*other.shape, 1] or (odd.code == "target" and odd.shape[1:] == [1]):
        return hint("reshape/column", e.applying("squeeze(-1)"), name=e.name)
    if other.shape == [*odd.shape, 1]:
        return hint("reshape/flat", e.applying("unsqueeze(-1)"), name=e.name)
    return None


def _for_layer(e: Evidence, layer: nn.Module, setting: str, size: int) -> Hint | None:
    shape, axis, name = e.found.odd.shape, _INPUT_SIZES[setting], e.names.shortest(layer)
    own, weights = attributes(layer), members(layer, "_parameters").get("weight")
    kernel = own.get("kernel_size")
    is_ranked = len(shape) == len(kernel) + 2 if type(kernel) is tuple else len(shape) > 1
    if not (name and is_ranked) or shape[axis] == size:
        return None
    facts = {"layer": name, "setting": setting, "size": size, "shape": shape}
    if axis == -1 and len(shape) > 2 and math.prod(shape[1:]) == size:
        return hint("layer-size/flatten", e.applying("flatten(1)"), **facts)
    if len(shape) > 2 and shape[1:].count(size) == 1:
        source = shape.index(size, 1)
        return hint("layer-size/axis", e.applying(f"movedim({source}, {axis})"), at=source, **facts)
    fix = None
    if type(layer) is nn.Linear and weights is not None and len(shape) == 2:
        bias = "" if "bias" in members(layer, "_parameters") else ", bias=False"
        made = f"{in_nn(e.stack)}.Linear({shape[-1]}, {own['out_features']}{bias})"
        fix = f"{as_code(name)} = {made}.to({as_code(name)}.weight)"
    return hint("layer-size", fix, given=shape[axis], **facts)
