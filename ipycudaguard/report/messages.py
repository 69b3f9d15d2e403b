"""Notes and hints as data: a code and its fields. Their wording is in `catalogue/`."""

import functools
import tomllib
from pathlib import Path
from typing import Any

from ipycudaguard.report.model import Hint, Report

REPLAY_TRACE, REPLAY_CPU = "%cudaguard replay --trace", "%cudaguard replay --cpu"
REPLAY_SANITIZER = "%cudaguard replay --sanitizer"


class Note(str):
    """A sentence for the user. Code that must tell notes apart looks at `code`, not the text."""

    code: str
    fields: dict[str, Any]


@functools.cache
def catalogue() -> dict[str, dict[str, str]]:
    """The sections of all the files, merged."""
    sections: dict[str, dict[str, str]] = {}
    for file in sorted(Path(__file__).with_name("catalogue").glob("*.toml")):
        for name, texts in tomllib.loads(file.read_text("utf-8")).items():
            sections.setdefault(name, {}).update(texts)
    return sections


def _worded(section: str, code: str, fields: dict[str, Any]) -> Note:
    made = Note(catalogue()[section][code].format(**catalogue()["phrases"], **fields))
    made.code, made.fields = code, fields
    return made


def note(code: str, /, **fields: Any) -> Note:
    return _worded("notes", code, fields)


def hint(code: str, fix: str | None = None, /, **fields: Any) -> Hint:
    """`code` is the hint's name, followed by `/variant` where it has several wordings."""
    return Hint(code.partition("/")[0], _worded("hints", code, fields), fix)


def code_of(text: str) -> str | None:
    """None for a note that was read from JSON, which keeps only the text."""
    return text.code if isinstance(text, Note) else None


def drop_fix(report: Report, command: str) -> None:
    """The report of a replay must not advise the command that has just been run."""
    for found in report.hints:
        if found.fix == command:
            found.fix = None


def add_once(report: Report, code: str) -> bool:
    """Add a note that has no fields. Returns False if the report has it already."""
    if missing := code not in map(code_of, report.notes):
        report.notes.append(note(code))
    return missing
