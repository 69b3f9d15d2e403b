"""The origins of a variable that has a name, such as a holder of a full GPU's memory."""

import ast

from ipycudaguard.diagnose.frames import FrameCopy
from ipycudaguard.diagnose.origins import quoting
from ipycudaguard.diagnose.origins.find import VALUE_LINES
from ipycudaguard.diagnose.origins.program import SAME, Ref
from ipycudaguard.diagnose.origins.ranking import Goal, Slice
from ipycudaguard.diagnose.origins.seeds import Stack
from ipycudaguard.diagnose.origins.slicer import Slicer
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.report import Memory, Origin

_MOST_HOLDERS, _HOLDER_LINES = 4, 2
_LARGE = 0.05  # of the memory that is allocated


def of_variable(name: str, frames: list[FrameCopy], scope: Scope) -> list[Origin]:
    """The lines that made a variable of the innermost of the user's frames, or a global."""
    stack = Stack(frames, scope)
    function = getattr(stack.runs[-1].function, "name", None) if stack.runs else None
    seeds = list(filter(None, [stack.named(name, function)]))
    return Slice(stack.slicer, Goal("value", (), VALUE_LINES), seeds).origins()


def of_memory(memory: Memory, frames: list[FrameCopy], scope: Scope) -> list[Origin]:
    """The lines that made or grew each large holder."""
    stack, found = Stack(frames, scope), list[Origin]()
    for holder in memory.holders[:_MOST_HOLDERS]:
        ref = stack.named(holder.name, holder.where)
        if ref and holder.bytes >= _LARGE * memory.allocated and holder.kind != "unfinished":
            for write in _writes(stack.slicer, ref)[:_HOLDER_LINES]:
                origin = quoting.origin(stack.slicer, "holder", [write])
                origin.holder = holder.name
                found += [origin] if origin.frame not in (one.frame for one in found) else []
    return found


def _writes(s: Slicer, holder: Ref) -> list[Ref]:
    """The statements that gave the holder its contents, past any that only hand them on."""
    pending, found = [edge.ref for edge in s.edges(holder)], []
    for ref in pending:
        edges = s.edges(ref)
        if isinstance(ref.node, ast.arg) or (ref.path and [e.cost for e in edges] == [SAME]):
            pending += [edge.ref for edge in edges if edge.ref not in pending]
        else:
            found.append(ref)
    return found
