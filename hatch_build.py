"""Adds what the build must make: the JupyterLab extension, and the auto-load module's copy."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PREBUILT = "labextension/prebuilt"
INSTALLED = "share/jupyter/labextensions/ipycudaguard"
NO_NODE = """
Building ipycudaguard from its source needs Node.js 20 or later, and npm was not found.
Install Node.js, or install a wheel, which needs none. Or set IPYCUDAGUARD_NO_LABEXTENSION=1 to
go without the JupyterLab extension: the magic and its reports work, with no Replay button.
"""


class BuiltFiles(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        if self.target_name == "wheel":
            # Hatch would move a file of the project, and the package needs this one too.
            copy = shutil.copy(Path(self.root, "ipycudaguard", "autoload.py"), self._scratch.name)
            build_data["force_include"][copy] = "_ipycudaguard_autoload.py"
        if os.environ.get("IPYCUDAGUARD_NO_LABEXTENSION") != "1":
            self._add_extension(build_data)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

    def _add_extension(self, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        # A source archive holds the built extension. In a checkout, one left there may be stale.
        if not ((root / "PKG-INFO").exists() and (root / PREBUILT).exists()):
            self._build(root)
        if self.target_name == "sdist":
            build_data["artifacts"].append(f"/{PREBUILT}")
        else:
            build_data["shared_data"][PREBUILT] = INSTALLED
            build_data["shared_data"]["labextension/install.json"] = f"{INSTALLED}/install.json"

    def _build(self, root: Path) -> None:
        npm = shutil.which("npm")
        if npm is None:
            raise SystemExit(NO_NODE)
        marker = root / "node_modules" / ".package-lock.json"
        if (
            not marker.exists()
            or marker.stat().st_mtime < (root / "package-lock.json").stat().st_mtime
        ):
            # The compiler and the bundler are development dependencies, whatever NODE_ENV says.
            subprocess.run([npm, "ci", "--include=dev", "--prefer-offline"], cwd=root, check=True)
        subprocess.run([npm, "run", "build"], cwd=root, check=True)
