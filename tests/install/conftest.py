import shutil
import sysconfig
import venv
from pathlib import Path

import pytest

from browser.lab import require
from install.installing import call

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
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
    an editable install and auto-load come in.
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
    return home


@pytest.fixture
def without_node(tmp_path):
    """A PATH with no Node.js. It has git, and the shell that `%pip` uses where SHELL is unset."""
    (folder := tmp_path / "tools").mkdir()
    for tool in ("git", "sh"):
        (folder / tool).symlink_to(shutil.which(tool))
    return str(folder)
