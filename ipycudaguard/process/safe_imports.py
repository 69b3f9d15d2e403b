"""Imports all that leaves a process fit to fork. Each worker imports the rest for itself.

An import is harmful if it touches the CUDA driver or leaves a thread running. Neither can be
undone, so a child tries the imports. If none does harm, it carries on in its parent's place.
Otherwise it goes on to the end, to learn which modules lead to the harmful one, and the next child
leaves those out. A file remembers them for later kernels, which saves only time.
"""

import contextlib
import functools
import importlib
import importlib.util
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import xxhash
from IPython.paths import get_ipython_dir

from ipycudaguard.compat import driver
from ipycudaguard.compat.cuda_answers import answered_by_children
from ipycudaguard.compat.imports import around_imports
from ipycudaguard.introspection import package
from ipycudaguard.state.reruns import importing_again

# For each module: the one that does harm, which is itself or one that it imports. That is "" if
# the module has only crashed, which is not remembered.
Harmful = dict[str, str]


def _file() -> Path:
    environment = xxhash.xxh3_64_hexdigest(sys.prefix.encode())
    return Path(get_ipython_dir(), "cudaguard", f"imports-{environment}.json")


@functools.cache
def _version(name: str) -> str:
    """Any install rewrites a package's first file. Finding its distribution would take a second."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        if (spec := importlib.util.find_spec(name)) and spec.origin:
            return f"{spec.origin} {os.stat(spec.origin).st_mtime_ns}"
    return ""


def _versions(module: str, cause: str) -> list[str]:
    return [_version(package(name)) for name in (module, cause, "torch", "ipycudaguard")]


def recall() -> Harmful:
    """Those entries whose packages are still the same. A damaged file has none."""
    try:
        entries = json.loads(_file().read_text("utf-8")).items()
        return {name: cause for name, (cause, *was) in entries if was == _versions(name, cause)}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def remember(harmful: Harmful) -> None:
    known = recall() | {name: cause for name, cause in harmful.items() if cause}
    entries = {name: [cause, *_versions(name, cause)] for name, cause in known.items()}
    with contextlib.suppress(OSError):  # The home folder may be read-only.
        (file := _file()).parent.mkdir(mode=0o700, exist_ok=True)
        draft = file.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(entries), "utf-8")
        draft.replace(file)


class _LeftOut(BaseException):
    """No `except ImportError` may take this for a package that is not installed."""


class Status:
    """A line in a file, by which the kernel sees what the template is doing."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def write(self, text: str) -> None:
        os.pwrite(self.fd, f"{text}\n".encode(errors="replace"), 0)

    def read(self) -> str:
        return os.pread(self.fd, 300, 0).decode(errors="replace").partition("\n")[0]


def import_safely(modules: list[str], harmful: Harmful, status: Status) -> None:
    """It returns in another process than the one that called it. `harmful` grows."""
    while wanted := [n for n in modules if n not in sys.modules and not _cause(n, harmful)]:
        verdict, report = os.pipe()
        if not (child := os.fork()):
            os.close(verdict)
            found = _Trial(harmful, status).run(wanted)
            with open(report, "w") as pipe:
                pipe.write(json.dumps(found) + "\n")
            if not found:
                return
            os._exit(0)
        os.close(report)
        with open(verdict) as pipe:
            answer = pipe.readline()
        if answer and not json.loads(answer):
            os._exit(0)
        os.waitpid(child, 0)
        if answer:
            harmful |= json.loads(answer)
            remember(harmful)
        else:  # An import has killed the child, perhaps only this once.
            last = package(status.read().rpartition(" ")[2])
            fresh = last in map(package, wanted)
            harmful[last if fresh else package(wanted[0])] = ""


def _cause(name: str, harmful: Harmful) -> str | None:
    """Why a module, or a package that it lies in, is left out."""
    while name and name not in harmful:
        name = name.rpartition(".")[0]
    return (harmful[name] or name) if name else None


class _Trial:
    def __init__(self, harmful: Harmful, status: Status) -> None:
        self.harmful, self.found, self.status = dict(harmful), Harmful(), status
        self._importing: list[str] = []
        self._thread, self._threads, self._touched = threading.get_ident(), _threads(), False

    def run(self, modules: list[str]) -> Harmful:
        """Returns the modules that must be left out besides."""
        with answered_by_children(), importing_again(), around_imports(self._load):
            for name in modules:
                if name not in sys.modules:
                    # A module that the cell needs will fail again, aloud.
                    with contextlib.suppress(Exception, SystemExit, _LeftOut):
                        importlib.import_module(name)
        return self.found

    def _load(self, usual: Callable[..., Any], name: str, *args: Any) -> Any:
        if name in sys.modules or threading.get_ident() != self._thread:
            return usual(name, *args)
        self._judge()  # What has happened so far is the doing of the module that imports this one.
        if cause := _cause(name, self.harmful):
            self._leave_out(cause)
        self._importing.append(name)
        try:
            self.status.write(f"importing {package(name)}")
            return usual(name, *args)
        finally:
            with self._finishing(name):
                self._judge()

    @contextlib.contextmanager
    def _finishing(self, name: str) -> Iterator[None]:
        try:
            yield
        finally:
            self._importing.pop()
            if self._importing:
                self.status.write(f"importing {package(self._importing[-1])}")
            if name in self.harmful:  # Whoever imports it next must be found out too.
                for loaded in [n for n in sys.modules if f"{n}.".startswith(f"{name}.")]:
                    del sys.modules[loaded]
                raise _LeftOut

    def _judge(self) -> None:
        touched, threads = self._touched or _driver_touched(), _threads()
        if threads > self._threads:
            _fork_once()
            threads = _threads()
        did_harm = touched != self._touched or threads > self._threads
        self._touched, self._threads = touched, threads
        if did_harm and self._importing:
            self._leave_out(self._importing[-1])

    def _leave_out(self, cause: str) -> None:
        new = {name: cause for name in self._importing if name not in self.harmful}
        self.harmful |= new
        self.found |= new
        raise _LeftOut


def _threads() -> int:
    """A fork would lack them. jemalloc's are harmless, since its library starts them again."""
    return _count(tuple(os.listdir("/proc/self/task")))


@functools.lru_cache(maxsize=1)
def _count(tasks: tuple[str, ...]) -> int:
    time.sleep(0.002 * (len(tasks) > 1))  # A new thread has its parent's name until it takes one.
    count = 0
    for task in tasks:
        with contextlib.suppress(OSError):
            count += "jemalloc" not in Path(f"/proc/self/task/{task}/comm").read_text()
    return count


def _fork_once() -> None:
    """This ends the threads of the libraries that prepare for a fork, as OpenBLAS does."""
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)


def _driver_touched() -> bool:
    """Whether a fork of this process would be refused by the CUDA driver, or by ROCm's."""
    if os.path.exists("/dev/kfd"):
        return any(os.path.realpath(fd) == "/dev/kfd" for fd in Path("/proc/self/fd").glob("*"))
    return driver.has_started()
