"""Tracebacks with the user's lines and none of ours, and their crossing to the kernel."""

import os
import types
from collections.abc import Iterator
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def chain(error: BaseException) -> list[BaseException]:
    errors = [error]
    for link in errors:
        grouped = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        linked = (link.__cause__, link.__context__, *grouped)
        errors += [e for e in linked if e is not None and not any(e is seen for seen in errors)]
    return errors


def entries(traceback: types.TracebackType | None) -> Iterator[types.TracebackType]:
    while traceback:
        yield traceback
        traceback = traceback.tb_next


def without_our_frames(error: BaseException) -> None:
    for link in chain(error):
        kept = None
        for entry in reversed(list(entries(link.__traceback__))):
            if not entry.tb_frame.f_code.co_filename.startswith(_PACKAGE):
                kept = types.TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        link.__traceback__ = kept


def frames(error: BaseException, namespace: dict[str, Any]) -> list[tuple[Any, ...]]:
    """What `rebuild` needs. Only the user's frames bring their variables, for `%debug`."""
    found = []
    for entry in entries(error.__traceback__):
        frame, code = entry.tb_frame, entry.tb_frame.f_code
        own = frame.f_globals is namespace
        variables = dict(frame.f_locals) if own and frame.f_locals is not namespace else None
        found.append((code.co_filename, code.co_name, entry.tb_lineno, own, variables))
    return found


def rebuild(found: list[tuple[Any, ...]], namespace: dict[str, Any]) -> types.TracebackType | None:
    """A real traceback, made by raising once in a stand-in for each frame."""
    below = None
    for filename, function, line, own, variables in reversed(found):
        code = compile("\n" * ((line or 1) - 1) + "1 / 0", filename, "exec")
        scope = namespace if own else {}
        try:
            exec(code.replace(co_name=function), scope, scope if variables is None else variables)
        except ZeroDivisionError as raised:
            entry = list(entries(raised.__traceback__))[-1]
            below = types.TracebackType(below, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return below
