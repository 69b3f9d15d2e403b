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
# `scripts/gpu-check` sets this to "real" or "simulated". The other kind is then never used.
CHOSEN = os.environ.get("IPYCUDAGUARD_TEST_GPU")


@functools.cache
def real():
    if CHOSEN:
        return CHOSEN == "real"
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return bool(shutil.which("nvidia-smi")) and not subprocess.call([sys.executable, "-c", probe])


def _no_simulator():
    """Why the simulated GPU cannot run here, if it cannot."""
    if CHOSEN == "real":
        return "only the real GPU may be used"
    if sys.platform != "linux" or not shutil.which("cc"):
        return "the simulated GPU needs Linux and a C compiler"
    if not any("cu13" in need for need in importlib.metadata.requires("torch")):
        return "the simulated GPU needs PyTorch's CUDA 13 build"
    return None


def best(simulated_only=False):
    """The device for a test that is worth most on a GPU, and still worth running without one."""
    return "cuda" if (real() and not simulated_only) or not _no_simulator() else "cpu"


def require(simulated_only=False):
    if best(simulated_only) == "cpu":
        pytest.skip(_no_simulator())


def launcher(device="cuda", simulated_only=False):
    """The command that starts a Python in which `device` works. Skips where there is none."""
    if device == "cpu" or (real() and not simulated_only):
        return [sys.executable]
    require(simulated_only)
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
