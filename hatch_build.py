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
NO_NODE = (
    "ipycudaguard is built without its JupyterLab extension, which needs Node.js {} or later and "
    "npm. Protection, the magics and the reports work. Failed cells get no Replay button."
)
OLDEST_NODE = 20


def _node_version() -> int:
    """The major version, or 0 if Node.js or npm is missing."""
    if not (shutil.which("node") and shutil.which("npm")):
        return 0
    shown = subprocess.run(["node", "--version"], capture_output=True, text=True, check=True)
    return int(shown.stdout.lstrip("v").partition(".")[0])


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
            if _node_version() < OLDEST_NODE:
                if self.target_name == "sdist":  # Whoever installs it would lack the button.
                    raise SystemExit(f"A source archive needs Node.js {OLDEST_NODE} and npm.")
                self.app.display_warning(NO_NODE.format(OLDEST_NODE))
                return
            self._build(root)
        if self.target_name == "sdist":
            build_data["artifacts"].append(f"/{PREBUILT}")
        else:
            build_data["shared_data"][PREBUILT] = INSTALLED
            build_data["shared_data"]["labextension/install.json"] = f"{INSTALLED}/install.json"

    def _build(self, root: Path) -> None:
        marker = root / "node_modules" / ".package-lock.json"
        if (
            not marker.exists()
            or marker.stat().st_mtime < (root / "package-lock.json").stat().st_mtime
        ):
            # The compiler and the bundler are development dependencies, whatever NODE_ENV says.
            subprocess.run(["npm", "ci", "--include=dev", "--prefer-offline"], cwd=root, check=True)
        subprocess.run(["npm", "run", "build"], cwd=root, check=True)
