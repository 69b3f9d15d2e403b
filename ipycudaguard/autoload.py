"""Load the extension into every IPython application, with no file of the user's edited.

A `.pth` file calls `install` whenever Python starts, so this module imports nothing new. The wheel
also holds it as the top-level `_ipycudaguard_autoload`, which leaves the package unimported until
there is a shell. IPython's own `etc/ipython` settings would not do: a user's `extensions` setting,
or another package's file of the same name, replaces them.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

_EXTENSION = "ipycudaguard"
_WATCHED = "IPython.core.shellapp"


def install() -> None:
    # In a virtual environment, Python may read a `.pth` file twice.
    if _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)


class _Watcher:
    """An import hook that waits for IPython's application class, and then removes itself."""

    @classmethod
    def find_spec(cls, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        if name != _WATCHED:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path, target)
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_patch(module: "Any") -> None:
            del loader.exec_module
            execute(module)
            if cls in sys.meta_path:
                sys.meta_path.remove(cls)
            _patch(getattr(module, "InteractiveShellApp", None))

        loader.exec_module = execute_and_patch
        return spec


def _patch(application: "Any") -> None:
    init_extensions = getattr(application, "init_extensions", None)
    if init_extensions is None:
        return

    def init_extensions_and_load(app: "Any") -> None:
        if os.environ.get("IPYCUDAGUARD_AUTOLOAD") != "0":
            try:
                _load(app.shell.extension_manager)
            except Exception as error:
                app.log.warning(
                    "ipycudaguard did not load (%r). `%%load_ext ipycudaguard` shows why, and "
                    "IPYCUDAGUARD_AUTOLOAD=0 stops it from trying.",
                    error,
                )
        init_extensions(app)

    application.init_extensions = init_extensions_and_load


def _load(manager: "Any") -> None:
    load = manager.load_extension
    load(_EXTENSION)

    # A notebook that says `%load_ext ipycudaguard` did nothing wrong, and needs no remark.
    def load_quietly(module_str: str) -> "Any":
        result = load(module_str)
        return None if (module_str, result) == (_EXTENSION, "already loaded") else result

    manager.load_extension = load_quietly
