"""`itertools.count`, which Python 3.14 no longer pickles."""

import ast
import itertools
from typing import Any

from ipycudaguard.state.containers import Inline
from ipycudaguard.state.graph.kinds import Description, Unmovable
from ipycudaguard.state.graph.reducers.objects import HOOKED, by_hooks
from ipycudaguard.state.graph.reducers.registry import EncoderView, reduces


@reduces(itertools.count)
def _count(counter: Any, encoder: EncoderView) -> Description:
    if encoder.table.stays:  # A copy could not move the original on.
        raise Unmovable
    try:
        # Only its `repr` shows where it stands: `count(5)`, or with a step `count(5, 2)`.
        numbers = ast.literal_eval(f"[{repr(counter).removeprefix('count(')[:-1]}]")
    except (SyntaxError, ValueError):
        return by_hooks(counter, encoder)
    if type(counter) is not itertools.count:
        return by_hooks(counter, encoder)
    return Description(HOOKED, (itertools.count, Inline(numbers)))
