"""Tells from its name whether a value belongs to one process, and so must not be copied."""

import functools
import re

from ipycudaguard.introspection import ATOMS

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Each process fills these for itself.
_CACHE = re.compile(
    r"cache|warn|logger|telemetry|executor|mutex"
    r"|import structure"
    r"|\b(memos?|memoi[sz]\w*|lru|(r|w|rw|file)?locks?|(thread|process|mem)?pools?)\b"
)
_HANDLE = re.compile(r"ptr|pointer|\b(handles?|addr|address|fd|fileno|pid)\b|hash\b")
_ID = re.compile(r"\b(id|ident|owner|thread)\b")
# A flag like this says that this process has done something, which the other has still to do.
_DONE = re.compile(
    r"initiali[sz]|inited|loaded|registered|patched|installed|imported|started|checked|avail"
    r"|configured|added|applied|hooked|\b(init|setup|ready|done)\b|\b(load|register|patch|install|import|start|check)$"
)


@functools.lru_cache(maxsize=1 << 16)
def _says(pattern: re.Pattern[str], name: str) -> bool:
    """It goes by words, since a `block_size` is no lock and a `checkpoint` is no check."""
    return bool(pattern.search(" ".join(_WORD.findall(name)).lower()))


def is_cache(name: str) -> bool:
    return _says(_CACHE, name)


def is_handle(name: str, value: object) -> bool:
    return type(value) is int and (_says(_HANDLE, name) or (is_address(value) and _says(_ID, name)))


def is_address(value: object) -> bool:
    return type(value) is int and value >= 1 << 32 and value % 8 == 0


def stays(name: str, value: object) -> bool:
    if type(value) not in ATOMS:
        return is_cache(name)
    # A public number or string, such as `cache_dir` or `use_cache`, is a setting.
    is_flag = type(value) in (bool, int) and _says(_DONE, name)
    return is_flag or is_handle(name, value) or (name.startswith("_") and is_cache(name))
