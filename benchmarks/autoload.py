"""What auto-load adds to a kernel's start.

Two whole starts differ by more from noise than from auto-load, so the work is timed where it
happens, inside a real kernel: the import hook's module, every call of the hook, and the load.
"""

import os
import tempfile
import time
from pathlib import Path

from jupyter_client.manager import KernelManager

# Runs in the kernel's process. The `.pth` file has done its work by now, so that is done again.
_TIMED_KERNEL = """
import sys, time

spent = 0.0

def timed(function):
    def call(*args):
        global spent
        start = time.perf_counter()
        try:
            return function(*args)
        finally:
            spent += time.perf_counter() - start
    return call

sys.meta_path.remove(sys.modules.pop("_ipycudaguard_autoload")._shell_watcher)
hook = timed(__import__)("_ipycudaguard_autoload")
hook.install()
hook._shell_watcher.find_spec = timed(hook._shell_watcher.find_spec)
load = timed(hook._load)

def load_and_record(manager):
    load(manager)
    with open("spent", "w") as file:
        file.write(repr(spent))

hook._load = load_and_record
from ipykernel.kernelapp import launch_new_instance
launch_new_instance()
"""


def measure(starts: int = 7) -> tuple[float, float]:
    """The seconds of auto-load, and from launch to first reply, where their ratio is the median."""
    runs = sorted((_start() for _ in range(starts)), key=lambda run: run[0] / run[1])
    return runs[starts // 2]


def _start() -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as defining_module:
        manager = KernelManager(
            transport="ipc", ip=f"{defining_module}/s", connection_file=f"{defining_module}/c.json"
        )
        assert manager.kernel_spec is not None
        manager.kernel_spec.argv[1:] = ["-c", _TIMED_KERNEL, "-f", "{connection_file}"]
        env = os.environ | {"IPYTHONDIR": defining_module, "IPYCUDAGUARD_AUTOLOAD": "1"}
        start = time.perf_counter()
        manager.start_kernel(env=env, cwd=defining_module)
        client = manager.blocking_client()
        try:
            client.start_channels()
            client.kernel_info(reply=True, timeout=60)
            whole = time.perf_counter() - start
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
        return float(Path(defining_module, "spent").read_text()), whole
