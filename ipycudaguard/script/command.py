"""Reads the command line, and ends as the script has ended."""

import argparse
import contextlib
import os
import resource
import signal
import sys
from pathlib import Path
from typing import NoReturn

from ipycudaguard.children.identity import NAN_VARIABLE
from ipycudaguard.compat import python_for_worker
from ipycudaguard.script.supervisor import Supervisor


def main(arguments: list[str]) -> NoReturn:
    parser = argparse.ArgumentParser(
        "python -m ipycudaguard",
        "%(prog)s [--nan] [--report FILE] (SCRIPT | -m MODULE | -c CODE) [ARG ...]",
        "Run a script as `python` would, with checks on, and explain a fault that ends it. "
        "Everything after the script's name is the script's.",
        allow_abbrev=False,
    )
    parser.add_argument("--report", metavar="FILE", help="save the first report there, as JSON")
    parser.add_argument("--nan", action="store_true", help="stop at the first NaN loss or gradient")
    ours, program = split(arguments)
    asked = parser.parse_args(ours)
    report_file = asked.report
    if asked.nan:
        os.environ[NAN_VARIABLE] = "1"
    if not program:
        parser.error("name a script, or a module after -m")
    if sys.flags.no_site or sys.flags.ignore_environment:
        parser.error("the script cannot be checked under Python's -E, -I or -S")
    if report_file is not None:
        report_file = os.path.abspath(os.path.expanduser(report_file))
        if problem := _why_not_writable(Path(report_file)):
            parser.error(f"--report {report_file}: {problem}")
    unbuffered = ["-u"] if getattr(sys.stdout, "write_through", False) else []
    command = [sys.executable, *python_for_worker.interpreter_flags(), *unbuffered, *program]
    _exit_as(Supervisor(command, report_file).run())


def split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Our own arguments, and Python's. `torchrun` may put the script's `--local-rank` first."""
    ours: list[str] = []
    rest, early = list(arguments), []
    while rest and rest[0].startswith("-") and rest[0][:2] not in ("-", "-m", "-c", "-u"):
        word = rest.pop(0)
        if word == "--":
            break
        if word.startswith(("--local-rank=", "--local_rank=")):
            early.append(word)
        else:
            ours += [word, *([rest.pop(0)] if word == "--report" and rest else [])]
    if rest:
        name = next((n for n, word in enumerate(rest) if word not in ("-m", "-c", "-u")), len(rest))
        rest[name + 1 : name + 1] = early
    return ours, rest


def _why_not_writable(path: Path) -> str | None:
    """This is asked now, since the fault may be hours away."""
    if path.is_dir():
        return "this is a folder"
    if path.suffix == ".py":
        return "the report would overwrite a script. Write `--report report.json SCRIPT`"
    if path.is_file() and path.stat().st_size and not _is_report(path):
        return "this file holds something else than a report, which would be lost"
    if not path.parent.is_dir():
        return "its folder does not exist"
    return None if os.access(path if path.exists() else path.parent, os.W_OK) else "it is read-only"


def _is_report(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return b'"kind"' in (start := file.read(100)) and b'"headline"' in start
    return False


def _exit_as(returncode: int) -> NoReturn:
    """A shell or a launcher tells death by a signal from an exit with any status."""
    if returncode < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the script's core.
        if -returncode != signal.SIGKILL:
            signal.signal(-returncode, signal.SIG_DFL)
        signal.raise_signal(-returncode)
    sys.exit(returncode if returncode >= 0 else 128 - returncode)
