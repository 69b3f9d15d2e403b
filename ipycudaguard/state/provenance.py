"""Whose code something is: the notebook's, the user's own modules', or a library's."""

import functools
import itertools
import os
import sys
import types
from pathlib import Path
from typing import Any

from ipycudaguard.installed import is_installed
from ipycudaguard.introspection import defining_module, is_a, module_dict, package
from ipycudaguard.state.reach import Mentions, mentions

# These run the process itself. Their state is never compared or copied.
PROCESS_PACKAGES = frozenset(
    """IPython __main__ __mp_main__ _distutils_hack _frozen_importlib _frozen_importlib_external
    _pydev_bundle _pydev_runfiles _pydevd_bundle _pydevd_frame_eval _pydevd_sys_monitoring asyncio
    comm concurrent coverage debugpy getpass importlib ipycudaguard ipykernel ipykernel_launcher
    jedi jupyter_client jupyter_core multiprocessing nest_asyncio parso pdb prompt_toolkit
    pydev_ipython pydevconsole pydevd pydevd_file_utils pydevd_plugins pydevd_tracing signal site
    sitecustomize sys threading tornado zmq""".split()
)

# A checkout of this many files is a library that is being worked on, not a notebook's helper.
_LIBRARY_FILES = 300

# The compiler patches torch while it runs, and keeps its own record of having done so.
COMPILER = ("torch._dynamo", "torch._inductor", "torch._functorch", "torch.fx", "triton")
# What `torch.compile` adds to the globals of each function that it compiles.
COMPILER_GLOBALS = ("__compiled_fn", "__resume_at", "__import_", "__builtins_dict", "__gen_rand")
# These keep handles to native code beside their tables, and `settings.py` carries what matters of
# their state. Beside patches, only entries that name the user's classes and functions are copied.
CORE = ("torch", "numpy")
# These serve the front end, or compile, separately in each process.
_STATE_STAYS = tuple(
    f"{name}."
    for name in (
        *COMPILER,
        *("ipywidgets", "traitlets", "tqdm", "matplotlib_inline", "matplotlib.pyplot"),
        *("matplotlib.backends", "filelock", "psutil", "xxhash", "typing_extensions"),
    )
)
# The standard library's registries. `settings.py` carries the rest of its state.
_STANDARD = ("calendar", "mimetypes", "shutil", "urllib.request", "xml.etree.ElementTree")
_IMPORTERS = frozenset({"import_module", "__import__"})


@functools.cache
def _is_large(folder: Path) -> bool:
    return any(itertools.islice(folder.rglob("*.py"), _LIBRARY_FILES, None))


@functools.cache
def is_own_file(path: str, module_name: str) -> bool:
    if not path.endswith(".py") or is_installed(path):
        return False
    depth = module_name.count(".") + path.endswith("__init__.py")
    if not depth:
        return True
    # A library may file generated code under its own name, as torch's compiler does.
    folders = Path(path).parents[depth - 1 : depth]
    return any(folder.name == package(module_name) and not _is_large(folder) for folder in folders)


def is_user_module(module_name: str) -> bool:
    """Whether the module is the user's own, whose globals count as the notebook's state."""
    path = _file(module_name)
    own_code = package(module_name) not in PROCESS_PACKAGES
    return bool(path and own_code and is_own_file(path, module_name))


def is_generated(module_name: str) -> bool:
    """Whether a library has written this module at run time, so that no import would find it."""
    path, home = (_file(name) for name in (module_name, package(module_name)))
    return bool(path and home and is_installed(home) and not is_installed(path))


def is_library(name: str) -> bool:
    """Whether a module is installed, and has state that should follow a cell to the worker."""
    if package(name) in sys.stdlib_module_names:
        return name in _STANDARD
    return not (f"{name}.".startswith(_STATE_STAYS) or is_user_module(name) or is_generated(name))


def _file(module_name: str) -> str | None:
    module: Any = sys.modules.get(module_name)
    path = module_dict(module).get("__file__") if is_a(module, types.ModuleType) else None
    return path if type(path) is str and os.sep in path else None


def is_users(value: object) -> bool:
    """Whether the notebook or one of the user's own modules defines this, or its class."""
    name = defining_module(value)
    return name == "__main__" or is_user_module(name)


def used_by(module: str) -> set[str]:
    """The modules that a module has imported, or from which it has a function or a class."""
    values = list(module_dict(sys.modules[module]).values()) if module in sys.modules else []
    modules = {str(module_dict(v).get("__name__")) for v in values if is_a(v, types.ModuleType)}
    return modules | {defining_module(v) for v in values if is_a(v, (type, types.FunctionType))}


def user_imports(name: str) -> list[str]:
    """One of the user's modules, and the others of theirs that it uses."""
    found = [name]
    for module in found:
        for value in list(module_dict(sys.modules[module]).values()):
            other = value.__name__ if is_a(value, types.ModuleType) else defining_module(value)
            if other not in found and is_user_module(other):
                found.append(other)
        found += [other for other in _imported_later(module) if other not in found]
    return found


def _imported_later(module: str) -> list[str]:
    """The user's modules that a module's functions import, and so may share with the notebook."""
    members = module_dict(sys.modules[module])
    classes = (v for v in members.values() if is_a(v, type) and defining_module(v) == module)
    values = [*members.values(), *(value for cls in classes for value in vars(cls).values())]
    unwrapped = (v.__func__ if type(v) in (staticmethod, classmethod) else v for v in values)
    functions = (v for v in unwrapped if type(v) is types.FunctionType and v.__globals__ is members)
    found = [mentions(function.__code__) for function in functions]
    return imported_by(found, str(members.get("__package__") or ""))


def imported_by(code: list[Mentions], home: str = "") -> list[str]:
    """The user's modules that this code may import. `home` is the package that it lies in."""
    by_name = any(not _IMPORTERS.isdisjoint(found.read | found.attributes) for found in code)
    names = {name for found in code for name in found.imports}
    names |= {f"{home}.{name}".rstrip(".") for name in names if home}  # It may be relative.
    if not (by_name or names):
        return []
    packages = set(map(package, names))
    return [
        loaded
        for loaded in list(sys.modules)
        if (by_name or (package(loaded) in packages and any(_related(loaded, n) for n in names)))
        and is_user_module(loaded)
    ]


def _related(one: str, other: str) -> bool:
    return f"{one}.".startswith(f"{other}.") or other.startswith(f"{one}.")
