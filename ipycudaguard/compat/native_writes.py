"""Notices the files that torch writes from native code."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ipycudaguard.compat.probe import private


@private("noticing the files that `torch.save` writes", None)
def _opener() -> tuple[Any, Any]:
    owner = sys.modules["torch.serialization"]._open_zipfile_writer_file
    return owner, owner.__init__


@contextlib.contextmanager
def before_torch_writes(callback: Callable[[str], None]) -> Iterator[None]:
    """Call back with the path, before `torch.save` opens a file."""
    if not (found := _opener()):
        yield
        return
    owner, usual = found

    def announcing(self: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        callback(name)
        usual(self, name, *args, **kwargs)

    owner.__init__ = announcing
    try:
        yield
    finally:
        owner.__init__ = usual
