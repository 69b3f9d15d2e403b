"""A real Jupyter kernel, driven as a front end drives it."""

import ast
import os
import queue
import re
import sys
import tempfile
import textwrap
import time
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from jupyter_client import KernelManager

import gpu
from ipycudaguard.report import MIME_TYPE

CELL_SECONDS = 300
# Python 3.14 no longer forks by default, and only a fork can use a notebook's own classes.
FORK = "\n__import__('multiprocessing').set_start_method('fork')" * (sys.version_info >= (3, 14))


@dataclass
class Outcome:
    """All that one cell showed. `messages` keeps it in order, as (type, content)."""

    messages: list = field(default_factory=list)
    status: str = ""

    def contents(self, *kinds):
        return [content for kind, content in self.messages if kind in kinds]

    def stream(self, name):
        return "".join(c["text"] for c in self.contents("stream") if c["name"] == name)

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def stderr(self):
        return self.stream("stderr")

    @property
    def result(self):
        return next((c["data"]["text/plain"] for c in self.contents("execute_result")), None)

    @property
    def displays(self):
        return [c["data"] for c in self.contents("display_data")]

    @property
    def error(self):
        return next((f"{c['ename']}: {c['evalue']}" for c in self.contents("error")), None)

    @property
    def traceback(self):
        lines = (line for c in self.contents("error") for line in c["traceback"])
        return re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(lines))

    @property
    def notes(self):
        """What the guard said was not exact."""
        return [line for line in self.stderr.splitlines() if line.startswith("cudaguard: ")]

    @property
    def evidence(self):
        """What must not depend on whether the cell was guarded."""
        shown = ("display_data", "update_display_data", "clear_output", "execute_result")
        rich = [(kind, sorted(c.get("data", ()))) for kind, c in self.messages if kind in shown]
        return self.stdout, self.result, rich, self.error

    @property
    def said(self):
        """The text of its notices and reports."""
        return "\n".join(data["text/plain"] for data in self.displays)

    @property
    def report(self):
        return next((data[MIME_TYPE] for data in self.displays if MIME_TYPE in data), None)


class Kernel:
    def __init__(self, manager, home):
        self.manager, self.home, self.client = manager, Path(home), manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(CELL_SECONDS)

    @property
    def pid(self):
        return self.manager.provisioner.pid

    def send(self, source, metadata=None, stdin=False, as_typed=False):
        content = {
            "code": source if as_typed else textwrap.dedent(source).lstrip("\n"),
            "silent": False,
            "store_history": True,
            "allow_stdin": stdin,
            "stop_on_error": False,
        }
        message = self.client.session.msg("execute_request", content, metadata=metadata)
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def collect(self, sent, until=None, answers=(), outcome=None):
        """Gather a cell's output up to its end, or until its stdout holds `until`."""
        outcome, answers = outcome or Outcome(), list(answers)
        deadline = time.monotonic() + CELL_SECONDS
        while until is None or until not in outcome.stdout:
            assert time.monotonic() < deadline, f"the cell hangs: {outcome}"
            if answers:
                with suppress(queue.Empty):
                    asked = self.client.get_stdin_msg(timeout=0)
                    outcome.messages.append(("input_request", asked["content"]))
                    self.client.input(answers.pop(0))
            try:
                message = self.client.get_iopub_msg(timeout=0.1)
            except queue.Empty:
                assert self.manager.is_alive(), (self.home / "log").read_text()[-3000:]
                continue
            if message["parent_header"].get("msg_id") != sent:
                continue
            if message["content"].get("execution_state") == "idle":
                assert until is None, f"the cell ended before it printed {until!r}: {outcome}"
                while (reply := self.client.get_shell_msg())["parent_header"]["msg_id"] != sent:
                    pass
                outcome.status = reply["content"]["status"]
                break
            outcome.messages.append((message["msg_type"], message["content"]))
        return outcome

    def run(self, source, answers=(), metadata=None, as_typed=False):
        return self.collect(self.send(source, metadata, bool(answers), as_typed), answers=answers)

    def ok(self, source, **options):
        outcome = self.run(source, **options)
        assert outcome.status == "ok", outcome.traceback or outcome.stderr
        return outcome

    def family(self):
        """Every process that descends from the kernel."""
        return psutil.Process(self.pid).children(recursive=True)

    def worker_pid(self):
        return int(self.ok("%%cudaguard\nprint(__import__('os').getpid())").stdout)

    def restart(self):
        self.manager.restart_kernel(now=True)
        self.client.wait_for_ready(CELL_SECONDS)
        self.ok(f"%load_ext ipycudaguard{FORK}")

    def value(self, expression):
        return ast.literal_eval(self.ok(f"print(repr(({expression})))").stdout)


@contextmanager
def bare_kernel(python, arguments=(), **env):
    """A fresh kernel that has run no cell. `python` is the command that starts its interpreter."""
    with tempfile.TemporaryDirectory() as home, open(f"{home}/log", "w") as log:
        manager = KernelManager(transport="ipc", ip=f"{home}/s", connection_file=f"{home}/c.json")
        manager.kernel_spec.argv[:] = [*python, *manager.kernel_spec.argv[1:], *arguments]
        # ipykernel stops capturing descriptors when it sees PYTEST_CURRENT_TEST.
        inherited = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
        env = inherited | {"IPYTHONDIR": home, "OMP_WAIT_POLICY": "PASSIVE"} | env
        manager.start_kernel(env=env, cwd=home, stdout=log, stderr=log)
        started = Kernel(manager, home)
        try:
            yield started
        finally:
            started.client.stop_channels()
            started.client.context.destroy(linger=0)  # jupyter_client 7 leaves it to a warning.
            manager.shutdown_kernel(now=True)


@contextmanager
def kernel(device="cpu", simulated_only=False, protected=True, **env):
    """A fresh kernel with the extension loaded and `device` defined."""
    with bare_kernel(gpu.launcher(device, simulated_only), **env) as started:
        switch = "" if protected else "%cudaguard off\n"
        started.ok(f"%load_ext ipycudaguard\n{switch}device = {device!r}{FORK}")
        yield started


# After set_default_device(None), torch 2.9.0's get_default_device() raises in every later notebook.
_FORGET_DEFAULT_DEVICE = """import sys
held = getattr(sys.modules.get("torch"), "_GLOBAL_DEVICE_CONTEXT", None)
if getattr(held, "device_context", True) is None: del held.device_context"""
# `%reset` collects garbage twice, which takes a second once the libraries are in. So after imports,
# what has outlived a reset is hidden from the collector.
FREEZE_IMPORTS = "import gc, torch._dynamo; gc.collect(); gc.freeze()"
_EMPTY = f"""{_FORGET_DEFAULT_DEVICE}
%reset -f
import gc
if len(gc.get_objects()) > 100_000:
    __import__("ipycudaguard.diagnose.exceptions").diagnose.exceptions.forget_last_error()
    gc.collect(); gc.freeze()
del gc"""


class Fleet(AbstractContextManager):
    """Kernels by device and name, each started on first use and emptied at every later one.

    The one named "plain" has no protection, so that it shows what PyTorch does by itself. It and
    the one with no name serve many files. Any other lasts for one file, and so begins with no past.
    """

    def __init__(self):
        self.kernels, self._stacks = {}, {}

    def __exit__(self, *error):
        self._close()

    def _close(self, but=()):
        for key in [key for key in self.kernels if key[1] not in but]:
            del self.kernels[key]
            self._stacks.pop(key).close()

    def end_file(self):
        self._close(but=("", "plain"))
        for book in self.kernels.values():
            book.ok(f"__import__('os').chdir({str(book.home)!r})")

    def get(self, device, name=""):
        if (device, name) not in self.kernels:
            stack = ExitStack()
            self.kernels[device, name] = stack.enter_context(kernel(device))
            self._stacks[device, name] = stack
        found = self.kernels[device, name]
        protect = "" if name == "plain" else "\n%config CudaGuard.protect = True"
        found.ok(f"{_EMPTY}\ndevice = {device!r}\n%cudaguard off{protect}")
        return found

    def both(self, device, before=(), cells=(), after=""):
        """Run a notebook plain and guarded. Returns each one's outcomes."""
        runs = []
        for name, magic in (("plain", ""), ("", "%%cudaguard\n")):
            book = self.get(device, name)
            for source in before:
                book.ok(source)
            runs.append([book.run(magic + textwrap.dedent(cell).lstrip("\n")) for cell in cells])
            runs[-1].append(book.run(after))
        return runs

    def assert_same(self, device, before=(), cells=(), after=""):
        plain, guarded = self.both(device, before, cells, after)
        assert plain[-1].stdout, plain[-1].traceback
        assert [o.evidence for o in guarded] == [o.evidence for o in plain], [
            o.stderr + o.traceback for o in guarded
        ]
        return guarded
