import contextlib
import sys

import pytest

import gpu
from browser.lab import TESTS, Lab, chromium, find_chromium, kernelspec, require, serve

WITHOUT_PACKAGE = """
import sys

class Missing:
    def find_spec(name, path, target=None):
        if name == "ipycudaguard":
            raise ModuleNotFoundError(f"No module named {name!r}")

sys.meta_path.insert(0, Missing)
from ipykernel.kernelapp import launch_new_instance
launch_new_instance()
"""


@contextlib.contextmanager
def one_tab():
    """One tab serves all these tests, since loading JupyterLab takes longer than most of them."""
    pytest.importorskip("jupyterlab")
    require(find_chromium(), "Chromium")
    python = [sys.executable]
    kernels = {
        "python3": kernelspec(python, PYTHONPATH=str(TESTS)),
        "manual": kernelspec(python, IPYCUDAGUARD_AUTOLOAD="0"),
        "bare": kernelspec(python, start=["-c", WITHOUT_PACKAGE]),
        "julia": kernelspec(python, language="julia"),
    }
    with serve(kernels) as server, chromium() as context:
        yield Lab(server, context.new_page())


@pytest.fixture
def lab(group):
    tab = group.once(one_tab)
    tab.errors.clear()
    yield tab
    tab.close()
    assert not [error for error in tab.errors if "extensions/ipycudaguard" in error]


@pytest.fixture
def gpu_kernel(lab):
    """The name of a kernel in which `cuda` works."""
    lab.add_kernel("gpu", kernelspec(gpu.launcher()))
    return "gpu"
