"""Gives frames the line numbers that the user sees in the editor.

IPython drops a cell's leading blank lines and joins a magic's continued lines. It also compiles
the body of `%%time` or `%%capture` as a file of its own, which starts again at line 1.
"""

import ast
import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ipycudaguard.cell_files import cell_number
from ipycudaguard.diagnose import syntax
from ipycudaguard.diagnose.frames import FrameCopy
from ipycudaguard.introspection import running_shell

REWRITTEN = "get_ipython()"


class MagicCall(NamedTuple):
    name: str
    line: str
    cell: str | None = None


def renumbered(stack: list[FrameCopy]) -> list[FrameCopy]:
    """A frame stays as it is unless its code can be matched with the text that was typed."""
    shell = running_shell()
    if shell is None:
        return stack
    found: list[FrameCopy] = []
    # The innermost frame so far that has called a magic.
    caller: tuple[FrameCopy, MagicCall] | None = None
    for place in stack:
        if place.user:
            in_body = _in_body(place, *caller, shell) if caller else None
            place = in_body or in_cell(place, shell) or place
            if call := magic_call(place):
                caller = place, call
        found.append(place)
    return found


def magic_call(place: FrameCopy) -> MagicCall | None:
    """The magic that the frame is running, from the call that IPython wrote in its place."""
    for part in syntax.statement(place):
        match part:
            case ast.Call(ast.Attribute(attr="run_cell_magic" | "run_line_magic"), arguments):
                texts: list[Any] = [getattr(argument, "value", None) for argument in arguments]
                if len(texts) in (2, 3) and all(type(text) is str for text in texts):
                    return MagicCall(*texts)
    return None


def in_cell(place: FrameCopy, shell: Any) -> FrameCopy | None:
    number = cell_number(place.file)
    if number is None:
        return None
    history, code = shell.history_manager.input_hist_raw, place.code()
    # `%reset` empties the history, and after that a cell's number is no longer its position.
    for raw in [*history[number : number + 1], *reversed(history)]:
        typed = raw.splitlines()
        if numbers := typed_lines(code, typed):
            return _moved(place, place.file, code, numbers, typed)
    return None


def as_typed(place: FrameCopy, typed: list[str]) -> FrameCopy:
    """The frame as the editor numbers it, given the text of its cell."""
    numbers = None if place.typed else typed_lines(place.code(), typed)
    return (numbers and _moved(place, place.file, place.code(), numbers, typed)) or place


def _in_body(place: FrameCopy, caller: FrameCopy, call: MagicCall, shell: Any) -> FrameCopy | None:
    typed = caller.typed or caller.code()
    if call.cell is None:
        body, above = call.line, caller.line - 1
    else:
        body, above = call.cell, caller.line
        if caller.typed is None:
            typed = [*typed[: above - 1], f"%%{call.name} {call.line}", *body.splitlines()]
    code = shell.input_transformer_manager.transform_cell(body).splitlines()
    numbers = typed_lines(code, body.splitlines())
    if not numbers or not _runs(place, code):
        return None
    return _moved(place, caller.file, code, [above + number for number in numbers], typed)


def _runs(place: FrameCopy, code: list[str]) -> bool:
    """Whether the frame was compiled from `code`."""
    if own := place.code():
        return own == code
    # `%%time` and its kin keep no source, and use one file name for all of their cells.
    nodes: Iterator[Any] = ast.walk(syntax.tree(dataclasses.replace(place, compiled=code)))
    located = (node for node in nodes if hasattr(node, "lineno"))
    spans = ((n.lineno, n.end_lineno, n.col_offset, n.end_col_offset) for n in located)
    # The span of a method's call starts on the line of its name, which may not be the call's first.
    return bool(place.span) and any(_same_call(span, place.span) for span in spans)


def _same_call(node: Any, running: Any) -> bool:
    return bool(node == running or (node[1::2] == running[1::2] and node[0] < running[0]))


def typed_lines(code: list[str], typed: list[str]) -> list[int] | None:
    """The typed line that each line of `code` came from, or None if `code` is of another text."""
    numbers = []
    at = next((n for n, line in enumerate(typed) if line.strip()), 0)
    for line in code:
        text = "".join(typed[at : at + 1]).rstrip()
        numbers.append(at + 1)
        at += 1
        if text.endswith(line.strip()) and bool(text) == bool(line.strip()):
            continue
        if REWRITTEN not in line or not _is_rewritten(text, line):
            return None
        if text.lstrip().startswith("%%"):
            at = len(typed)
        while at < len(typed) and typed[at - 1].rstrip().endswith("\\"):
            at += 1
    return None if "".join(typed[at:]).strip() else numbers


def _is_rewritten(typed: str, line: str) -> bool:
    """A magic or a shell command keeps its words when IPython turns it into a call."""
    return bool(re.search("[%!?]", typed)) and all(w in line for w in re.findall(r"\w+", typed))


def _moved(
    place: FrameCopy, file: str, code: list[str], numbers: list[int], typed: list[str]
) -> FrameCopy | None:
    span = place.span
    if not 0 < place.line <= len(numbers) or (span and span[1] > len(numbers)):
        return None
    compiled = [""] * numbers[-1]
    for number, line in zip(numbers, code, strict=True):
        compiled[number - 1] = line
    if span:
        span = numbers[span[0] - 1], numbers[span[1] - 1], span[2], span[3]
    return dataclasses.replace(
        place, file=file, line=numbers[place.line - 1], span=span, compiled=compiled, typed=typed
    )
