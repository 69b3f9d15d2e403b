"""A real Jupyter kernel, driven as a front end drives it."""

import ast
import os
import queue
import tempfile
import textwrap
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_client import KernelManager

import gpu
from ipycudaguard.report import MIME_TYPE

CELL_SECONDS = 300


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
        return "\n".join(line for c in self.contents("error") for line in c["traceback"])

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

    def send(self, source, metadata=None, stdin=False):
        content = {
            "code": textwrap.dedent(source).lstrip("\n"),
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
            if answers and self.client.stdin_channel.msg_ready():
                outcome.messages.append(("input_request", self.client.get_stdin_msg()["content"]))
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

    def run(self, source, answers=(), metadata=None):
        return self.collect(self.send(source, metadata, bool(answers)), answers=answers)

    def ok(self, source, **options):
        outcome = self.run(source, **options)
        assert outcome.status == "ok", outcome.traceback or outcome.stderr
        return outcome

    def value(self, expression):
        return ast.literal_eval(self.ok(f"print(repr(({expression})))").stdout)


@contextmanager
def kernel(device="cpu", simulated_only=False, **env):
    """A fresh kernel with the extension loaded and `device` defined."""
    with tempfile.TemporaryDirectory() as home:
        manager = KernelManager(transport="ipc", ip=f"{home}/s", connection_file=f"{home}/c.json")
        manager.kernel_spec.argv[:1] = gpu.launcher(device, simulated_only)
        # ipykernel stops capturing descriptors when it sees PYTEST_CURRENT_TEST.
        inherited = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
        env = inherited | {"IPYTHONDIR": home, "OMP_WAIT_POLICY": "PASSIVE"} | env
        with open(f"{home}/log", "w") as log:
            manager.start_kernel(env=env, cwd=home, stdout=log, stderr=log)
        started = Kernel(manager, home)
        try:
            started.ok(f"%load_ext ipycudaguard\ndevice = {device!r}")
            yield started
        finally:
            started.client.stop_channels()
            manager.shutdown_kernel(now=True)
