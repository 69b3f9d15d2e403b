"""Whose code something is: the notebook's, the user's own modules', or a library's."""

import functools
import itertools
import os
import sys
import types
from pathlib import Path

from ipycudaguard.installed import is_installed
from ipycudaguard.introspection import defining_module, is_a, module_dict, package

# These run the process itself. Their state is never compared or copied.
PROCESS_PACKAGES = frozenset(
    """IPython __main__ __mp_main__ _distutils_hack _frozen_importlib _frozen_importlib_external
    _pydev_bundle _pydev_runfiles _pydevd_bundle _pydevd_frame_eval _pydevd_sys_monitoring asyncio
    comm concurrent coverage debugpy getpass importlib ipycudaguard ipykernel ipykernel_launcher
    jedi jupyter_client jupyter_core multiprocessing nest_asyncio parso pdb prompt_toolkit
    pydev_ipython pydevd pydevd_file_utils pydevd_plugins pydevd_tracing signal site sitecustomize
    sys threading tornado zmq""".split()
)

# A checkout of this many files is a library that is being worked on, not a notebook's helper.
_LIBRARY_FILES = 300

# The compiler patches torch while it runs, and keeps its own record of having done so.
COMPILER = ("torch._dynamo", "torch._inductor", "torch._functorch", "torch.fx", "triton")
# What `torch.compile` adds to the globals of each function that it compiles.
COMPILER_GLOBALS = ("__compiled_fn", "__resume_at", "__import_", "__builtins_dict", "__gen_rand")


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


def _file(module_name: str) -> str | None:
    module = sys.modules.get(module_name)
    path = (
        module_dict(module).get("__file__")
        if module is not None and is_a(module, types.ModuleType)
        else None
    )
    return path if type(path) is str and os.sep in path else None


def is_users(value: object) -> bool:
    """Whether the notebook or one of the user's own modules defines this, or its class."""
    name = defining_module(value)
    return name == "__main__" or is_user_module(name)
