"""The report as data, and nothing else."""

from ipycudaguard.report.error import GuardError
from ipycudaguard.report.model import (
    MIME_TYPE,
    VERSION,
    Assert,
    Example,
    Frame,
    Hint,
    Histogram,
    Kind,
    Number,
    Offender,
    Operand,
    Replay,
    Report,
    SourceLine,
    Step,
    Window,
)

__all__ = [
    "MIME_TYPE",
    "VERSION",
    "Assert",
    "Example",
    "Frame",
    "GuardError",
    "Hint",
    "Histogram",
    "Kind",
    "Number",
    "Offender",
    "Operand",
    "Replay",
    "Report",
    "SourceLine",
    "Step",
    "Window",
]
