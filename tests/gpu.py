"""Where CUDA tests run: on a real GPU if there is one, else on the simulated one."""

import functools
import importlib.metadata
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

SIMULATOR = Path(__file__).parent / "simcuda" / "run"


@functools.cache
def real():
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return bool(shutil.which("nvidia-smi")) and not subprocess.call([sys.executable, "-c", probe])


def launcher(device="cuda", simulated_only=False):
    """The command that starts a Python in which `device` works. Skips where there is none."""
    if device == "cpu" or (real() and not simulated_only):
        return [sys.executable]
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("no GPU, and the simulated one needs Linux and a C compiler")
    if not any("cu13" in need for need in importlib.metadata.requires("torch")):
        pytest.skip("no GPU, and the simulated one needs PyTorch's CUDA 13 build")
    return [str(SIMULATOR), sys.executable]


def run_python(source, device="cuda", simulated_only=False, **env):
    """Run `source` in a fresh process with `device` defined, and return its stdout."""
    program = f"device = {device!r}\n{textwrap.dedent(source)}"
    done = subprocess.run(
        [*launcher(device, simulated_only), "-c", program],
        env=os.environ | {"OMP_WAIT_POLICY": "PASSIVE"} | env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
