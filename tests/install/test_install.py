"""Install as a user would, into a new environment, from a copy of the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from playwright.sync_api import expect

from browser.lab import Lab, chromium, find_chromium, kernelspec, require, serve

ROOT = Path(__file__).parents[2]
WHERE = "import ipycudaguard; print(ipycudaguard.__file__, get_ipython().magics_manager.lsmagic())"


def call(*command, cwd=None, check=True, **env):
    done = subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


def files(folder):
    return {path for path in folder.rglob("*") if not path.is_dir()}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's files as a repository, so nothing ignored or built comes along."""
    require(shutil.which("git"), "git")
    copy = tmp_path_factory.mktemp("repository")
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        call(*git, *step, cwd=copy)
    return copy


@pytest.fixture
def environment(tmp_path):
    """A new environment that borrows the dependencies of this one, and nothing of the package.

    A path in a `.pth` file is searched for modules but not for further `.pth` files, which is how
    an editable install and auto-load come in. Of Jupyter's data, it borrows all but our extension.
    """
    home = tmp_path / "env"
    venv.create(home, symlinks=True)
    borrowed = tmp_path / "borrowed"
    borrowed.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "ipycudaguard" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    (site,) = home.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(str(borrowed))
    for name in ("lab", "labextensions/@jupyter-widgets"):
        shutil.copytree(Path(sys.prefix, "share/jupyter", name), home / "share/jupyter" / name)
    return home


def test_from_a_git_url_to_a_wheel_to_the_button_and_back_out(repository, environment, tmp_path):
    require(shutil.which("npm"), "npm")
    require(find_chromium(), "Chromium")
    python = str(environment / "bin" / "python")
    pip = [python, "-m", "pip", "--disable-pip-version-check"]
    before = files(environment)

    # Installing from a URL is these two steps. Taken apart, they show that a wheel needs no Node.
    call(*pip, "wheel", "--no-deps", "--no-cache-dir", f"git+{repository.as_uri()}", cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    call(*pip, "install", "--no-deps", "--no-index", wheel, PATH=str(environment / "bin"))

    shown = call(python, "-m", "IPython", "-c", WHERE, cwd=tmp_path, IPYTHONDIR=str(tmp_path))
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


def test_without_node_a_source_install_says_what_to_do(repository, environment):
    python = str(environment / "bin" / "python")
    install = [python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", repository]
    path = str(environment / "bin")
    assert "needs Node.js" in call(*install, check=False, PATH=path)
    assert not list(environment.rglob("*ipycudaguard*"))
    call(*install, PATH=path, IPYCUDAGUARD_NO_LABEXTENSION="1")
    assert list(environment.rglob("ipycudaguard-autoload.pth"))
    assert not (environment / "share/jupyter/labextensions/ipycudaguard").exists()
