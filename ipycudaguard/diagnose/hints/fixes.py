"""The code after `Try:`. It must run as pasted at the failed line, so it uses the user's names."""

import ast
import copy
from typing import Any

from torch import nn

from ipycudaguard.diagnose import syntax
from ipycudaguard.diagnose.advice import as_code, in_nn
from ipycudaguard.diagnose.hints.evidence import Evidence
from ipycudaguard.introspection import MISSING, attributes, class_member, name_of


def running_module(e: Evidence) -> str | None:
    """The name of the loss module that was called, if one was."""
    is_loss = e.modules and name_of(type(e.modules[0])).endswith("Loss")
    return (is_loss and e.names.of(e.modules[0])) or None


def failed_call(e: Evidence, *functions: str) -> ast.Call | None:
    """The user's own call of one of these functions, if that is what failed."""
    for place in [place for place in e.stack if place.user][-1:]:
        for node in (n for part in syntax.statement(place) for n in ast.walk(part)):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(functions):
                return node
    return None


def ignoring(e: Evidence, value: int) -> str | None:
    if call := failed_call(e, "cross_entropy", "nll_loss"):
        return with_keyword(call, "ignore_index", value)
    name = running_module(e)
    return name and f"{as_code(name)}.ignore_index = {value}"


def with_logits(e: Evidence) -> str | None:
    if call := failed_call(e, "binary_cross_entropy"):
        return ast.unparse(call).replace(
            "binary_cross_entropy", "binary_cross_entropy_with_logits", 1
        )
    name = running_module(e)
    return name and f"{as_code(name)} = {in_nn(e.stack)}.BCEWithLogitsLoss()"


def wider_head(e: Evidence, classes: int) -> str | None:
    """Only where one layer can be meant, and no configuration holds the number too."""
    layers = ((named.name, attributes(named.value)) for named in e.names.instances(nn.Linear))
    heads = [(name, own) for name, own in layers if _integer(own, "out_features") == e.size]
    if len(heads) != 1 or any(map(_has_config, e.modules)):
        return None
    name, inputs = as_code(heads[0][0]), _integer(heads[0][1], "in_features")
    layer = f"{in_nn(e.stack)}.Linear({inputs}, {classes})"
    return f"{name} = {layer}.to({name}.weight)" if inputs else None


def _integer(own: dict[str, Any], name: str) -> int | None:
    return value if type(value := own.get(name)) is int else None


def _has_config(module: nn.Module) -> bool:
    return "config" in attributes(module) or class_member(module, "config") is not MISSING


def with_replaced(node: ast.AST, part: ast.AST, code: str) -> str:
    new = ast.parse(code, mode="eval").body
    return ast.unparse(copy.deepcopy(node, {id(part): new}))


def with_keyword(call: ast.Call, name: str, value: int) -> str:
    others = [keyword for keyword in call.keywords if keyword.arg != name]
    return ast.unparse(
        ast.Call(call.func, call.args, [*others, ast.keyword(name, ast.Constant(value))])
    )
