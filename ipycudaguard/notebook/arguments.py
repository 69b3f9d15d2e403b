"""The flags of `%%cudaguard`, and the commands of `%cudaguard`."""

import argparse
import functools
import inspect
import math
import re
import shlex
from typing import Any, NoReturn, get_args

from IPython.core.error import UsageError

from ipycudaguard.kernel.options import Options, ReplayMode

_WORKER_ONLY = ("timeout", "lend", "blocking", "save_every")


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, **options: Any) -> None:
        super().__init__(prog, add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. Nothing ran; `{self.prog.split()[0]}?` is the manual.")

    def read(self, line: str, magic: object = None) -> argparse.Namespace:
        """The docstring of `magic` is the answer to `--help`."""
        # Word processors and chat tools turn two hyphens into one dash.
        line = re.sub(r"(?<!\S)[\u2013\u2014]-?(?=\w)", "--", line.replace("\xa0", " "))
        try:
            # The dataset to scan is code, such as `splits["train"]`, whose quotes must stay.
            words = shlex.split(line, comments=True, posix=not line.lstrip().startswith("scan"))
        except ValueError as error:
            self.error(str(error).lower())
        if {"-h", "--help"} & set(words):
            raise UsageError(f"Nothing ran. This is the manual.\n\n{inspect.getdoc(magic)}")
        if not self.prog.startswith("%%") and words and words[0].startswith("--"):
            self.error(
                f"`{words[0]}` is no command. A cell's flags follow `%%cudaguard`, with two signs"
            )
        return self.parse_args(words)


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text.removesuffix("s"))) < math.inf:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _cell(text: str) -> int:
    if (digits := text.strip("[]")).isdecimal():
        return int(digits)
    raise argparse.ArgumentTypeError(f"{text!r} is not a cell's number")


def _rows(text: str) -> int:
    if (digits := re.sub("[_,]", "", text)).isdecimal() and int(digits):
        return int(digits)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of rows")


@functools.cache
def _cell_parser() -> _Parser:
    parser = _Parser("%%cudaguard")
    for flag in ("--inline", "--checks", "--blocking", "--lend", "--nan"):
        parser.add_argument(flag, action=argparse.BooleanOptionalAction)
    parser.add_argument("--timeout", type=_seconds)
    parser.add_argument("--save-every", type=_seconds)
    return parser


def cell_options(line: str, defaults: Options, magic: object) -> Options:
    parser = _cell_parser()
    given = {k: v for k, v in vars(parser.read(line, magic)).items() if v is not None}
    if worker_only := [flag.replace("_", "-") for flag in _WORKER_ONLY if flag in given]:
        if given.get("inline"):
            parser.error(f"--inline has no worker, which `{worker_only[0]}` is about")
        given["inline"] = False
    return defaults._replace(**given)


@functools.cache
def line_parser() -> _Parser:
    parser = _Parser("%cudaguard")
    commands = parser.add_subparsers(dest="command", parser_class=_Parser)
    commands.add_parser("status")
    commands.add_parser("on").add_argument("--worker", action="store_true")
    for command in ("off", "memory", "stop"):
        commands.add_parser(command)
    commands.add_parser("free").add_argument("--force", action="store_true")
    scan = commands.add_parser("scan")
    scan.add_argument("name", nargs="*")
    scan.add_argument("--limit", type=_rows)
    keep = commands.add_parser("keep")
    keep.add_argument("cell", nargs="?", type=_cell)
    keep.add_argument("--force", action="store_true")
    replay = commands.add_parser("replay")
    replay.add_argument("cell", nargs="?", type=_cell)
    replay.add_argument("--yes", "-y", action="store_true")
    replay.add_argument("--keep-going", action="store_true")
    replay.add_argument("--skip", nargs="+", default=[])
    modes = replay.add_mutually_exclusive_group()
    for mode in sorted({*get_args(ReplayMode)} - {"plain"}):
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode)
    recover = commands.add_parser("recover")
    recover.add_argument("path", nargs="?")
    recover.add_argument("--new", action="store_true")
    commands.add_parser("restore").add_argument("path", nargs="?")
    return parser
