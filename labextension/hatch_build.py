"""Build the JupyterLab extension afresh into every wheel and source archive."""

import os
import shutil
import subprocess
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


class LabExtension(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if os.environ.get("IPYCUDAGUARD_NO_LABEXTENSION") == "1":
            return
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
