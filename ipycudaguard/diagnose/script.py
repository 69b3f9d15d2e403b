"""Tells of a fault where no report can be shown: in a script's traceback, or in a forked child."""

import ast
import builtins
import itertools
import os
import sys

from torch.utils.data import get_worker_info

from ipycudaguard.diagnose.frames import FrameCopy
from ipycudaguard.diagnose.syntax import around, covers, evaluate, tree
from ipycudaguard.introspection import MISSING, bases_of
from ipycudaguard.report import Report
from ipycudaguard.report.traceback import details


def may_be_lost(error: BaseException, stack: list[FrameCopy]) -> bool:
    """Whether an error in this child process might never reach the user.

    A launcher reports the first rank that fails. That is often a bystander, whose peer has gone.
    """
    if get_worker_info() is not None:  # a DataLoader raises its workers' errors in the parent
        return False
    # The frames above the fork are copies of the parent's, and the child never returns to them.
    own = itertools.takewhile(lambda place: not place.function.endswith("._bootstrap"), stack[::-1])
    return not any(place.user and handles(place, error) for place in own)


def write_to_stderr(report: Report) -> None:
    rank = f"rank {os.environ['RANK']}, " if "RANK" in os.environ else ""
    lines = [f"cudaguard: a launch was stopped in a child process ({rank}pid {os.getpid()})."]
    lines.append(report.headline)
    for frame in [frame for frame in report.stack if frame.user][-1:]:
        lines.append(f"In {frame.function}, line {frame.line}: {frame.source}")
    # One write keeps the lines of several ranks apart.
    sys.stderr.write("\n".join([*lines, *details(report), ""]))
    sys.stderr.flush()


def handles(place: FrameCopy, error: BaseException) -> bool:
    """Whether the frame's line is in a `try` that will catch `error` and raise nothing further."""
    for node in around(tree(place), place.line):
        if isinstance(node, ast.Try) and any(covers(step, place.line) for step in node.body):
            matching = (h for h in node.handlers if h.type is None or _names(h.type, place, error))
            handler = next(matching, None)
            if handler and not any(isinstance(step, ast.Raise) for step in ast.walk(handler)):
                return True
    return False


def _names(node: ast.AST, place: FrameCopy, error: BaseException) -> bool:
    if isinstance(node, ast.Tuple):
        return any(_names(part, place, error) for part in node.elts)
    kind = evaluate(node, place)
    if kind is MISSING and isinstance(node, ast.Name):
        kind = getattr(builtins, node.id, None)
    return any(kind is base for base in bases_of(type(error)))
