"""A cell's text, turned into Python whose line numbers are the editor's."""

import ast
import inspect
import io
import tokenize
import types
from dataclasses import dataclass
from typing import Any

from ipycudaguard import cell_files
from ipycudaguard.compat import cuda_start
from ipycudaguard.diagnose import editor
from ipycudaguard.kernel.history import HEADER, Source
from ipycudaguard.report import Report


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


def show_as_typed(report: Report, cell: Cell) -> None:
    source = Source(cell.typed)
    offset = source.lines_above_code if source.has_magic else None
    editor.show_as_typed(report, cell.filename, cell.typed.splitlines(), offset)


def compiled(shell: Any, cell: Cell) -> types.CodeType:
    return _compile(shell, cell.source, cell.filename)


def _compile(shell: Any, text: str, filename: str) -> types.CodeType:
    flags = shell.compile.flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    code: types.CodeType = compile(text, filename, "exec", flags, dont_inherit=True)
    return code
