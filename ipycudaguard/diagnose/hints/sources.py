"""Hints from the code that made the bad value, as its slice or a trace has found it."""

import ast

from ipycudaguard.diagnose import values
from ipycudaguard.diagnose.hints import fixes
from ipycudaguard.diagnose.hints.evidence import Evidence
from ipycudaguard.diagnose.origins.program import last_name
from ipycudaguard.diagnose.origins.quoting import without_secrets
from ipycudaguard.introspection import attributes, is_exactly
from ipycudaguard.report import Hint
from ipycudaguard.report.messages import hint

_CLAMPS = ("clamp", "clip", "clamp_max")
_FILLS = ("where", "full", "full_like", "masked_fill", "fill")
_TINY = 1e-3


def limit_is_written(e: Evidence) -> Hint | None:
    """The size itself has been put among the indices, by a clamp or as a null label."""
    for ref, number in e.numbers() if e.indexes and e.bad_values == [e.size] else ():
        user = ref.run.text.parent(ref.node)
        user = ref.run.text.parent(user) if isinstance(user, ast.keyword) else user
        called = last_name(user.func).rstrip("_") if isinstance(user, ast.Call) else None
        is_item = isinstance(user, ast.Assign) and isinstance(user.targets[0], ast.Subscript)
        if number != e.size or not (is_item or called in _CLAMPS + _FILLS):
            continue
        code = without_secrets(ast.unparse(user))[:120]
        if called in _CLAMPS:
            fix = fixes.with_replaced(user, ref.node, f"{ast.unparse(ref.node)} - 1")
            return hint("clamped-to-size", fix, code=code, size=e.size, last=e.size - 1)
        if e.requirement.role == "row":
            return hint("extra-label", code=code, size=e.size, needed=e.size + 1)
    return None


def tiny_temperature(e: Evidence) -> Hint | None:
    if e.fault.op != "multinomial" or not {"nan", "inf"} & set(e.bad_values):
        return None
    settings = (attributes(place.locals.get("generation_config")) for place in e.stack)
    divisors = [("temperature", held.get("temperature")) for held in settings]
    for ref, number in e.numbers():
        match ref.run.text.parent(ref.node):
            case ast.BinOp(_, ast.Div(), divisor) if divisor is ref.node:
                divisors.append((ast.unparse(divisor), number))
    for name, value in divisors:
        if value is not None and is_exactly(value, int, float) and 0 <= value < _TINY:
            return hint("tiny-temperature", name=name, value=values.spell(value))
    return None
