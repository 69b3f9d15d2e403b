"""Remembers between kernels which modules the template must leave out.

Only time depends on it. The template still checks each import, and a worker imports what it lacks.
"""

import contextlib
import functools
import importlib.util
import json
import os
import sys
from pathlib import Path

import xxhash
from IPython.paths import get_ipython_dir

from ipycudaguard.introspection import package

# For each module: the one that does harm, which is itself or one that it imports. That is "" if
# the module has only crashed, which is not remembered.
Harmful = dict[str, str]


def _file() -> Path:
    environment = xxhash.xxh3_64_hexdigest(sys.prefix.encode())
    return Path(get_ipython_dir(), "cudaguard", f"imports-{environment}.json")


@functools.cache
def _version(name: str) -> str:
    """Any install rewrites a package's first file. Finding its distribution would take a second."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        if (spec := importlib.util.find_spec(name)) and spec.origin:
            return f"{spec.origin} {os.stat(spec.origin).st_mtime_ns}"
    return ""


def _versions(module: str, cause: str) -> list[str]:
    return [_version(package(name)) for name in (module, cause, "torch", "ipycudaguard")]


def recall() -> Harmful:
    """Those entries whose packages are still the same. A damaged file has none."""
    try:
        entries = json.loads(_file().read_text("utf-8")).items()
        return {name: cause for name, (cause, *was) in entries if was == _versions(name, cause)}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def remember(harmful: Harmful) -> None:
    known = recall() | {name: cause for name, cause in harmful.items() if cause}
    entries = {name: [cause, *_versions(name, cause)] for name, cause in known.items()}
    with contextlib.suppress(OSError):  # The home folder may be read-only.
        (file := _file()).parent.mkdir(mode=0o700, exist_ok=True)
        draft = file.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(entries), "utf-8")
        draft.replace(file)
