"""A cell's text, turned into Python whose line numbers are the editor's."""

import ast
import dataclasses
import inspect
import io
import tokenize
import types
from dataclasses import dataclass
from typing import Any

from ipycudaguard import cell_files
from ipycudaguard.cell_files import cell_number
from ipycudaguard.compat import cuda_start
from ipycudaguard.diagnose import editor, frames
from ipycudaguard.diagnose.editor import REWRITTEN, in_cell
from ipycudaguard.diagnose.frames import FrameCopy
from ipycudaguard.introspection import running_shell
from ipycudaguard.kernel.history import HEADER, Source
from ipycudaguard.report import Frame, Report

# What `%%time`, `%%timeit` and a worker's `%%capture` call the file of their body.
_MAGIC_BODIES = ("<timed ", "<magic-timeit>", "<ipython-input-")


@dataclass
class Cell:
    """Python source, padded so that its line numbers are the editor's."""

    source: str
    filename: str
    number: int
    interactivity: str
    awaits: bool
    typed: str


def prepare(shell: Any, source: Source, number: int) -> Cell:
    """Raises SyntaxError as a plain cell would."""
    cuda_start.settle_count()
    header = "\n" * (source.offset - 1) + f"{HEADER}\n" if source.offset else ""
    text = header + as_python(shell, source.body)
    filename = cell_files.for_guarded_cell(shell, text, number)
    awaits = bool(_compile(shell, text, filename).co_flags & inspect.CO_COROUTINE)
    interactivity = "none" if _ends_in_semicolon(text) else shell.ast_node_interactivity
    return Cell(text, filename, number, interactivity, awaits, source.raw)


def _ends_in_semicolon(text: str) -> bool:
    """That hides a cell's result. IPython 7 has no function that says so of any text."""
    blank = (tokenize.ENDMARKER, tokenize.NL, tokenize.NEWLINE, tokenize.COMMENT)
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    return [token.string for token in tokens if token.type not in blank][-1:] == [";"]


def as_python(shell: Any, typed: str) -> str:
    """IPython drops leading blank lines and joins a magic's lines. This puts each line back."""
    text: str = shell.transform_cell(typed)
    code = text.splitlines()
    numbers = editor.typed_lines(code, typed.splitlines())
    if not numbers:
        return "\n" * Source(typed).blank + text
    placed = dict(zip(numbers, code, strict=True))
    return "".join(f"{placed.get(number, '')}\n" for number in range(1, numbers[-1] + 1))


def compiled(shell: Any, cell: Cell) -> types.CodeType:
    return _compile(shell, cell.source, cell.filename)


def _compile(shell: Any, text: str, filename: str) -> types.CodeType:
    flags = shell.compile.flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    code: types.CodeType = compile(text, filename, "exec", flags, dont_inherit=True)
    return code


def show_as_typed(report: Report, cell: Cell) -> None:
    """Correct a worker's report, since only the kernel knows what was typed in each cell."""
    source, file, typed = Source(cell.typed), cell.filename, cell.typed.splitlines()
    body_offset = source.lines_above_code if source.has_magic else None
    shell = running_shell()
    for frame in [*report.stack, *(step.frame for step in report.trace if step.frame)]:
        _retype(frame, file, typed, body_offset, shell)
    line = next((frame.line for frame in reversed(report.stack) if frame.file == file), None)
    if line and line != report.line:
        report.line = line
        report.source = frames.source_lines(FrameCopy(file, line, "", True, typed=typed))
    for shown in report.source:
        if REWRITTEN in shown.text and REWRITTEN not in "".join(typed[shown.number - 1 :][:1]):
            shown.text, shown.span = "".join(typed[shown.number - 1 :][:1]).rstrip(), None


def _retype(frame: Frame, file: str, typed: list[str], body_offset: int | None, shell: Any) -> None:
    top_level = frame.function == "<module>" and cell_number(frame.file) is None
    if body_offset is not None and top_level and frame.file.startswith(_MAGIC_BODIES):
        frame.file, frame.line = file, frame.line + body_offset
    place = FrameCopy(frame.file, frame.line, frame.function, frame.user, typed=typed)
    if frame.file == file:
        frame.source = place.frame().source
    elif moved := in_cell(dataclasses.replace(place, typed=None), shell):
        frame.line, frame.source = moved.line, moved.frame().source
