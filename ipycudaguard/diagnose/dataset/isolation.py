"""Runs the dataset's code so that the user's files, random streams and caches stay as they were."""

import contextlib
import gc
import io
import multiprocessing
import os
import signal
import stat
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from ipycudaguard.compat import random_streams
from ipycudaguard.diagnose.exceptions import summary
from ipycudaguard.introspection import attributes, is_a
from ipycudaguard.report.error import GuardRefused
from ipycudaguard.report.messages import note

# Only Linux can fork safely, and then open each of its files a second time.
CAN_FORK = sys.platform == "linux"
# Every kind of file inherits from this, while `io.IOBase` only has them registered.
_FILE = io.IOBase.__base__

Work = Callable[[], Iterator[Any]]


def in_child(work: Work) -> Generator[Any, None, None]:
    """What `work` yields in a forked process. If that process dies, this raises `EOFError`."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def run() -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        torch.set_num_threads(1)  # The parent's OpenMP threads are missing here.
        try:
            _own_file_positions()
            for item in _refusing(work):
                theirs.send(item)
        except GuardRefused as error:
            theirs.send(error)
        theirs.send(None)

    child = context.Process(target=run)
    child.start()
    theirs.close()
    try:
        while (message := ours.recv()) is not None:
            if isinstance(message, GuardRefused):
                raise message
            yield message
    finally:
        child.kill()
        child.join()
        ours.close()


def _refusing(work: Work) -> Iterator[Any]:
    try:
        yield from work()
    except GuardRefused:
        raise
    except (Exception, SystemExit) as error:
        raise GuardRefused(note("scan-failed", reason=summary(error))) from None


def _own_file_positions() -> None:
    """A forked process shares each open file's position with its parent, until it reopens it."""
    import fcntl

    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if stat.S_ISREG(os.fstat(descriptor).st_mode) and not flags & os.O_WRONLY:
                own = os.open(f"/proc/self/fd/{descriptor}", flags & (os.O_RDWR | os.O_APPEND))
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor)
                os.close(own)


def in_this_process(work: Work) -> Generator[Any, None, None]:
    """What `work` yields. Files' positions, generators and datasets' attributes are put back."""
    objects = gc.get_objects()
    datasets = [value for value in objects if is_a(value, torch.utils.data.Dataset)]
    # The collector does not list PyTorch's generators, only what holds them.
    held = [*gc.get_referents(*objects), *(v for d in datasets for v in attributes(d).values())]
    generators = {id(value): value for value in held if type(value) is torch.Generator}
    with contextlib.ExitStack() as stack:
        stack.enter_context(random_streams.kept([*objects, *generators.values()]))
        for dataset in datasets:
            stack.callback(_put_back, attributes(dataset), dict(attributes(dataset)))
        _keep_positions([value for value in objects if is_a(value, _FILE)], stack)
        del objects, held
        yield from _refusing(work)


def _put_back(current: dict[str, Any], before: dict[str, Any]) -> None:
    current.clear()
    current.update(before)


def _keep_positions(files: list[Any], stack: contextlib.ExitStack) -> None:
    # A text or a compressed file knows its place within its buffer, so only that layer is moved.
    parts = gc.get_referents(*files)
    inner = {*map(id, parts), *(id(v) for file in files for v in attributes(file).values())}
    for file in (file for file in files if id(file) not in inner):
        with contextlib.suppress(OSError, ValueError):  # It is closed, or has no position.
            if file.readable() and file.seekable():
                try:
                    position = file.tell()
                except OSError:  # Python does not know the position within a loop over lines.
                    name = getattr(file, "name", file)
                    raise GuardRefused(note("scan-would-move", file=name)) from None
                stack.callback(_seek, file, position, _size(file))


def _size(file: Any) -> int | None:
    """The size of a file that can be written to, which another thread may be doing."""
    if not file.writable():
        return None
    if isinstance(file, (io.StringIO, io.BytesIO)):
        return len(file.getvalue())
    file.flush()
    return os.fstat(file.fileno()).st_size


def _seek(file: Any, position: int, size: int | None) -> None:
    if not file.closed and _size(file) == size:
        file.seek(position)
