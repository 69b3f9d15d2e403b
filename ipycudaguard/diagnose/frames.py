"""Python frames as they stood at a fault: whose they are, and which one is the cell's line."""

import itertools
import linecache
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType, TracebackType
from typing import Any

from ipycudaguard.compat.cpython import frame_locals
from ipycudaguard.diagnose.exceptions import chain
from ipycudaguard.diagnose.exceptions import field as error_field
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.installed import is_installed
from ipycudaguard.introspection import attributes, package
from ipycudaguard.report import Frame, Report, SourceLine
from ipycudaguard.report.messages import note

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_GENERATED = ("<frozen ", "<string>", "<eval_with_key>")
_MOST_FRAMES = 120
_MOST_COLUMNS = 500
_LINES_BEFORE, _LINES_AFTER = 2, 8

Trail = Sequence[tuple[FrameType, int, int]]  # each frame with its line and instruction
Span = tuple[int, int, int, int]  # first line, last line, and their UTF-8 offsets


@dataclass
class FrameCopy:
    """One frame, copied, since the real one moves on."""

    file: str
    line: int
    function: str
    user: bool
    locals: dict[str, Any] = field(default_factory=dict)
    globals: dict[str, Any] = field(default_factory=dict)
    span: Span | None = None
    # Whether the frame is of the thread that started the faulting one, and went on meanwhile.
    elsewhere: bool = False
    # Where IPython has rewritten a cell: its lines as compiled and as typed, both numbered as in
    # the editor. `span` counts columns in the first.
    compiled: list[str] | None = None
    typed: list[str] | None = None

    def code(self) -> list[str]:
        return self.compiled or [line.rstrip("\n") for line in linecache.getlines(self.file)]

    def text(self, number: int) -> str:
        if self.typed is None:
            return linecache.getline(self.file, number).rstrip()
        return "".join(self.typed[number - 1 : number]).rstrip()

    def frame(self) -> Frame:
        source = shortened(self.text(self.line).strip())
        return Frame(self.file, self.line, self.function, source, self.user)


def shortened(line: str) -> str:
    return line if len(line) <= _MOST_COLUMNS else line[:_MOST_COLUMNS] + "…"


def is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE)


def is_library(file: str) -> bool:
    if file.startswith("<"):
        return file.startswith(_GENERATED)
    return "torchinductor_" in file or is_installed(file)


def is_users(frame: FrameType, scope: Scope) -> bool:
    file = frame.f_code.co_filename
    if frame.f_globals is scope.namespace:
        return True
    return not (is_library(file) or is_ours(file) or _is_generated(frame.f_globals.get("__name__")))


def _is_generated(module: object) -> bool:
    """A library may write a module of its own to a temporary file, as PyG does for each layer."""
    if type(module) is not str or "." not in module:
        return False
    file = attributes(sys.modules.get(package(module))).get("__file__")
    return type(file) is str and is_installed(file)


def of_thread(frame: FrameType | None) -> list[tuple[FrameType, int, int]]:
    """`frame` and its callers, outermost first, each with its line and instruction."""
    found = []
    while frame is not None:
        found.append((frame, frame.f_lineno or 0, frame.f_lasti))
        frame = frame.f_back
    return found[::-1]


def of_traceback(traceback: TracebackType | None) -> list[tuple[FrameType, int, int]]:
    found = []
    while traceback is not None:
        found.append((traceback.tb_frame, traceback.tb_lineno or 0, traceback.tb_lasti))
        traceback = traceback.tb_next
    return found


def of_error(error: BaseException) -> list[tuple[FrameType, int, int]]:
    return of_traceback(error_field(error, "__traceback__"))


def with_magics(
    error: BaseException, namespace: dict[str, Any]
) -> list[tuple[FrameType, int, int]]:
    """The error's frames, after those of the cell if a magic such as `%%capture` caught it."""
    trail = of_error(error)
    callers = of_thread(trail[0][0].f_back) if trail else []
    return [*itertools.dropwhile(lambda one: one[0].f_globals is not namespace, callers), *trail]


def hide_ours(error: BaseException) -> None:
    """Take our own frames out of the error's traceback, and out of those of its causes."""
    for link in chain(error):
        kept = None
        for frame, line, instruction in reversed(of_error(link)):
            if not is_ours(frame.f_code.co_filename):
                kept = TracebackType(kept, frame, instruction, line)
        BaseException.with_traceback(link, kept)


def places(frames: Iterable[tuple[FrameType, int, int]], scope: Scope) -> list[FrameCopy]:
    return from_the_cell(copied(frames, scope), scope)


def copied(frames: Iterable[tuple[FrameType, int, int]], scope: Scope) -> list[FrameCopy]:
    found, hidden = [], False
    for frame, line, instruction in frames:
        code = frame.f_code
        # Our frames, and a module that hides from tracebacks, hide the libraries they call.
        hides = frame.f_globals.get("__tracebackhide__") is True
        user = is_users(frame, scope) and not hides
        hidden = hides or is_ours(code.co_filename) or (hidden and not user)
        if hidden:
            continue
        span = None
        if instruction >= 0:
            ends: Any = next(itertools.islice(code.co_positions(), instruction // 2, None))
            span = None if None in ends else ends
        variables = frame_locals(frame)
        file, function = code.co_filename, code.co_qualname
        found.append(FrameCopy(file, line, function, user, variables, frame.f_globals, span))
    return found


def from_the_cell(stack: list[FrameCopy], scope: Scope) -> list[FrameCopy]:
    """Without the shell or test runner that called the user's code."""
    in_cell = (n for n, place in enumerate(stack) if place.file == scope.filename)
    in_scope = (n for n, place in enumerate(stack) if place.globals is scope.namespace)
    by_user = (n for n, place in enumerate(stack) if place.user)
    return stack[next(itertools.chain(in_cell, in_scope, by_user), len(stack)) :]


def cell_frame(stack: list[FrameCopy], scope: Scope) -> FrameCopy | None:
    """The innermost frame of the failed cell."""
    for place in reversed(stack):
        if place.file == scope.filename or (scope.filename is None and place.user):
            return place
    return None


def locate(report: Report, stack: list[FrameCopy], scope: Scope) -> None:
    """Fill in the report's stack, line and source."""
    shown = stack
    if len(stack) > _MOST_FRAMES:
        shown = stack[: _MOST_FRAMES // 2] + stack[-_MOST_FRAMES // 2 :]
        report.notes.append(note("stack-cut", count=len(stack) - len(shown)))
    report.stack = [place.frame() for place in shown]
    if place := cell_frame(stack, scope):
        report.line = place.line
        report.source = source_lines(place)


def source_lines(place: FrameCopy) -> list[SourceLine]:
    last = place.span[1] if place.span else place.line
    lines: list[SourceLine] = []
    numbers = range(max(1, place.line - _LINES_BEFORE), min(last, place.line + _LINES_AFTER) + 1)
    for number in numbers:
        text = place.text(number)
        if text or (lines and number <= place.line):
            lines.append(SourceLine(number, shortened(text), _marked(place, number)))
    return lines


def _marked(place: FrameCopy, number: int) -> list[int] | None:
    """The characters of one line that the frame's span covers."""
    if place.span is None or number < place.span[0]:
        return None
    first, last, start, end = place.span
    text = place.text(number)
    code = place.compiled[number - 1].rstrip() if place.compiled else text
    data, indent = code.encode(errors="replace"), len(code) - len(code.lstrip())
    # IPython may have taken an indent, a prompt or a magic's name off the line as it was typed.
    if not text.endswith(code.lstrip()):
        return None
    shift = len(text) - len(code)
    left = len(data[:start].decode(errors="ignore")) if number == first else indent
    right = len(data[:end].decode(errors="ignore")) if number == last else len(code)
    left, right = left + shift, min(right + shift, _MOST_COLUMNS)
    return [left, right] if left < right else None
