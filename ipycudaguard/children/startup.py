"""What a child process does as it starts, so that its faults reach its parent's inbox.

A new Python runs this before its script. A module that we imported now could take the place of one
of the script's own, so everything else waits for torch, or for a fault.
"""

import faulthandler
import os
import sys

from ipycudaguard.autoload import ImportWatcher
from ipycudaguard.children.identity import VARIABLE, Process, rank
from ipycudaguard.compat import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CHECKER = "ipycudaguard.diagnose.checker"


def start() -> None:
    """Watch a new interpreter, if its parent has asked for that."""
    if Process.inbox or not os.environ.get(VARIABLE):
        return
    Process.inbox = os.environ[VARIABLE]
    Process.records_crashes = not faulthandler.is_enabled()  # The user's own choice stands.
    _open_crash_file()
    _after_import("multiprocessing.process", _watch_runs)
    _after_import("torch", _check_launches)
    _after_import(_CHECKER, _observe_faults)


def send_forks_to(inbox: str | None) -> None:
    """For a kernel or a worker, whose forks inherit its checks."""
    Process.inbox = inbox
    if not Process.watches_forks and sys.platform != "win32":
        Process.watches_forks = True
        os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    if Process.inbox and (module := sys.modules.get("multiprocessing.process")):
        _watch_runs(module)


def _after_import(name: str, callback: "Any") -> None:
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        ImportWatcher(name, callback).start()


def _open_crash_file() -> None:
    if not Process.records_crashes:
        return
    # In a child of `multiprocessing`, the rank that its parent has is not its own.
    number = rank() if Process.spawn_index is None else Process.spawn_index
    path = f"{Process.inbox}/{os.getpid()}.{'' if number is None else number}.crash"
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError:  # The parent has stopped listening.
        return
    if Process.crash_file is None:
        Process.crash_file = fd
        faulthandler.enable(fd)
    else:
        os.dup2(fd, Process.crash_file, inheritable=False)
        os.close(fd)


def _check_launches(torch: "Any") -> None:
    # This runs inside the user's `import torch`, which must not fail on our account.
    try:
        from ipycudaguard.children import watch

        watch.install()
    except Exception as error:
        print(f"cudaguard: this process is not checked ({error!r}).", file=sys.stderr)


def _observe_faults(checker: "Any") -> None:
    if _launch_stopped not in checker.observers:
        checker.observers.append(_launch_stopped)


def _launch_stopped(error: "Any", context: "Any") -> None:
    from ipycudaguard.children import endings

    endings.launch_stopped(error, context.stack)


def _watch_runs(module: "Any") -> None:
    processes.before_each_run(module, _watch_run)


def _watch_run(process: "Any") -> None:
    """`multiprocessing` catches what ends its child, so `sys.excepthook` never hears of that."""
    Process.spawn_index, usual = processes.spawn_index(process), process.run
    _open_crash_file()
    _after_import(_CHECKER, _observe_faults)

    def run() -> None:
        try:
            usual()
        except BaseException as error:
            _ended(error)
            raise
        _ended(None)

    process.run = run


def _ended(error: "BaseException | None") -> None:
    torch = sys.modules.get("torch")
    if torch and (_CHECKER in sys.modules or torch.cuda.is_initialized()):
        from ipycudaguard.children import endings

        endings.process_ended(error)
