"""Install as a user would, into a new environment, from a copy of the checkout."""

import shutil
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from browser.lab import Lab, chromium, find_chromium, kernelspec, require, serve
from install.installing import call

WHERE = "import ipycudaguard; print(ipycudaguard.__file__, get_ipython().magics_manager.lsmagic())"


def files(folder):
    return {path for path in folder.rglob("*") if not path.is_dir()}


def test_from_the_source_to_the_button_and_back_out(
    repository, environment, without_node, tmp_path
):
    pytest.importorskip("jupyterlab")
    require(shutil.which("npm"), "npm")
    require(find_chromium(), "Chromium")
    for name in ("lab", "labextensions/@jupyter-widgets"):
        data = Path("share/jupyter", name)
        shutil.copytree(sys.prefix / data, environment / data)
    python = str(environment / "bin" / "python")
    pip = [python, "-m", "pip", "--disable-pip-version-check"]
    before = files(environment)

    # Only the first step has Node.js. The archive carries the extension, and the wheel after it.
    source = shutil.copytree(repository, tmp_path / "source")
    call(python, "-m", "build", "--sdist", "--no-isolation", "--outdir", tmp_path, source)
    (archive,) = tmp_path.glob("*.tar.gz")
    wheel_from = [*pip, "wheel", "--no-deps", "--no-cache-dir", "--no-build-isolation"]
    call(*wheel_from, archive, cwd=tmp_path, PATH=without_node)
    (wheel,) = tmp_path.glob("*.whl")
    call(*pip, "install", "--no-index", wheel, PATH=without_node)

    ipython = [python, "-m", "IPython", "--no-term-title"]
    shown = call(*ipython, "-c", WHERE, cwd=tmp_path, IPYTHONDIR=str(tmp_path))
    assert shown.startswith(str(environment)) and "cudaguard'" in shown

    with serve({"python3": kernelspec([python])}, python) as server, chromium() as context:
        lab = Lab(server, context.new_page())
        lab.open(["import torch\ntorch.ones(3)[torch.tensor([5])]"])
        lab.run(0)
        lab.replay_button(0).click()
        expect(lab.output(0).locator(".cg-live")).to_contain_text("-3 … 2")

    call(*pip, "uninstall", "--yes", "ipycudaguard")
    assert files(environment) == before
    assert not list(environment.rglob("*ipycudaguard*"))


@pytest.mark.parametrize("old_node", [None, "v18.19.1"])
def test_without_node_all_but_the_button_installs(repository, environment, without_node, old_node):
    for tool in ("node", "npm") if old_node else ():
        Path(without_node, tool).write_text(f"#!/bin/sh\necho {old_node}")
        Path(without_node, tool).chmod(0o755)
    python = str(environment / "bin" / "python")
    install = [python, "-m", "pip", "install", "--verbose", "--no-index", "--no-build-isolation"]
    said = call(*install, "--no-cache-dir", f"git+{repository.as_uri()}", PATH=without_node)
    assert "no Replay button" in said
    assert list(environment.rglob("ipycudaguard-autoload.pth"))
    assert not (environment / "share/jupyter/labextensions/ipycudaguard").exists()

    sdist = [python, "-m", "build", "--sdist", "--no-isolation", "--outdir", environment]
    assert "needs Node.js" in call(*sdist, repository, check=False, PATH=without_node)
    assert not list(environment.glob("*.tar.gz"))
