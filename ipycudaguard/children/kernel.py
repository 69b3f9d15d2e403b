"""The inbox of a cell that runs in the kernel, for children such as `notebook_launcher`'s ranks.

Most cells start no process, so the inbox is made only when one does.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable

from ipycudaguard.log import only_logged


class _CellInbox:
    def __init__(self) -> None:
        self._folder: str | None = None
        self._listener: int | None = None  # The kernel's pid, which a fork does not match.
        if sys.platform != "win32":
            os.register_at_fork(before=self._before_fork)

    def listen_to_forks(self) -> None:
        self._listener = os.getpid()

    def open(self) -> str:
        from ipycudaguard.children.startup import send_forks_to

        self._folder = self._folder or tempfile.mkdtemp(prefix="ipycudaguard-")
        send_forks_to(self._folder)
        return self._folder

    def close(self, read: Callable[[str], None]) -> None:
        """`read` gets the folder, if a child has left anything in it."""
        folder, self._folder, self._listener = self._folder, None, None
        if folder is None:
            return
        from ipycudaguard.children.startup import send_forks_to

        send_forks_to(None)
        try:
            if os.path.isdir(folder) and os.listdir(folder):
                read(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _before_fork(self) -> None:
        if self._listener == os.getpid() and "torch" in sys.modules:
            with only_logged("Making the inbox of a cell's children"):
                self.open()


cell_inbox = _CellInbox()
