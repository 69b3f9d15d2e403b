"""The environment that makes a new Python check its launches."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ipycudaguard.children.identity import VARIABLE, Process
from ipycudaguard.children.startup import send_forks_to

_SITE = str(Path(__file__).with_name("site"))


def for_inbox(folder: str) -> dict[str, str]:
    """The variables with which a new Python is checked, and reports to `folder`."""
    # Where the package is installed, its `.pth` file looks for the variable.
    if getattr(sys.modules.get("_ipycudaguard_autoload"), "INBOX", None) == VARIABLE:
        return {VARIABLE: folder}
    paths = filter(None, [_SITE, os.environ.get("PYTHONPATH")])
    return {VARIABLE: folder, "PYTHONPATH": os.pathsep.join(paths)}


@contextlib.contextmanager
def checking_children(folder: str) -> Iterator[None]:
    """Every Python process that the block starts or forks reports to `folder`."""
    ours, before = for_inbox(folder), (Process.inbox, os.environ.get(VARIABLE))
    os.environ.update(ours)
    send_forks_to(folder)
    try:
        yield
    finally:
        Process.inbox = before[0]
        _set_variable(VARIABLE, before[1])
        if "PYTHONPATH" in ours:  # The block may have added to it.
            paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
            _set_variable("PYTHONPATH", os.pathsep.join(p for p in paths if p != _SITE))


def _set_variable(name: str, value: str | None) -> None:
    if value:
        os.environ[name] = value
    else:
        os.environ.pop(name, None)
