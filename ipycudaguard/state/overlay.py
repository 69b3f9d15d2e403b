"""Sends writes to private copies, for code that runs a second time.

The user's files already hold what the first run wrote. A second `torch.save` or `open(log, "w")`
would destroy that, so it goes to a copy in a folder of ours, and later reads find it there. This
works on Python's own functions and on a few native writers. `reruns.py` stops whatever gets past.
"""

import contextlib
import errno
import functools
import os
import shutil
import sys
import tempfile
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any

from ipycudaguard.compat.native_writes import redirected
from ipycudaguard.introspection import is_a, module_dict

# A file that is opened for update is copied first, which must not fill the disk.
_MOST_COPIED = 2 << 30
# The import system uses these, and finds modules in the user's real folders.
_MACHINERY = ("posix", "_io")
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Overlay:
    """`is_scratch` tells the paths that are nobody's data, and so are written in place."""

    def __init__(
        self, root: Callable[[], str], is_scratch: Callable[[str], bool], thread: int | None = None
    ) -> None:
        """With `thread`, no other is redirected. `root` is first called at the first write."""
        self._make_root, self._root = root, ""
        self._is_scratch, self._thread = is_scratch, thread
        self._removed: set[str] = set()
        self._temporary: list[str] = []
        # The files that are open on copies, each with its real path.
        self.opened = weakref.WeakKeyDictionary[Any, str]()
        # For each of Python's functions that has been replaced: its stand-in, and itself.
        self._usual: dict[Any, Any] = {}
        self._local = threading.local()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self._replace(
            {
                open: self._open,
                os.open: self._open_descriptor,
                os.mkdir: self._mkdir,
                os.rmdir: self._rmdir,
                shutil.rmtree: self._remove_tree,
                **dict.fromkeys([os.remove, os.unlink], self._remove),
                **dict.fromkeys([os.rename, os.replace], self._rename),
                **dict.fromkeys([os.link, os.symlink], self._link),
                **dict.fromkeys([os.chmod, os.truncate, os.utime], self._update),
            }
        )
        try:
            with redirected(self.redirect):
                yield
        finally:
            _rebind(self._usual)
            self._usual.clear()  # A stand-in that a class or a default has kept now does nothing.

    def redirect(self, path: Any, keeps_content: bool) -> Any:
        """Where native code should write, in place of `path`."""
        return self._call(lambda _, path: self._for_write(path, keeps_content), lambda p: p, path)

    def is_users(self, path: str) -> bool:
        ours = (f"{path}/".startswith(f"{own}/") for own in (self._root, *self._temporary) if own)
        return not (any(ours) or self._is_scratch(path))

    def _replace(self, handlers: dict[Any, Callable[..., Any]]) -> None:
        stand_ins = {}
        for usual, handler in handlers.items():
            call = functools.wraps(usual)(functools.partial(self._call, handler, usual))
            # A built-in function does not become a method when a class takes it, nor may this.
            stand_ins[usual] = stand_in = staticmethod(call)
            self._usual[stand_in] = usual
        _rebind(stand_ins)

    def _call(self, handler: Any, usual: Any, /, *args: Any, **kwargs: Any) -> Any:
        """While a handler runs, the functions that it calls are the usual ones."""
        is_relative = any(key.endswith("dir_fd") and fd is not None for key, fd in kwargs.items())
        is_other_thread = self._thread not in (None, threading.get_ident())
        is_nested = getattr(self._local, "is_busy", False)
        if is_relative or is_other_thread or is_nested or not self._usual:
            return usual(*args, **kwargs)
        args += tuple(kwargs.pop(key) for key in ("file", "path", "src", "dst") if key in kwargs)
        self._local.is_busy = True
        try:
            return handler(usual, *args, **kwargs)
        finally:
            self._local.is_busy = False

    def _real(self, path: Any, follows: bool = True) -> str | None:
        """The user's file that `path` means, or None for a descriptor or a scratch file."""
        if not isinstance(path, (str, bytes, os.PathLike)):
            return None
        folder, name = os.path.split(whole := os.path.abspath(os.fsdecode(path)))
        real = os.path.join(os.path.realpath(folder), name)
        is_replaced = real in self._removed or (self._root and os.path.lexists(self._root + real))
        if follows and not is_replaced:
            real = os.path.realpath(real)
        return real if self.is_users(whole) and self.is_users(real) else None

    def _for_read(self, path: Any, follows: bool = True) -> Any:
        if not (self._root and (real := self._real(path, follows))):
            return path
        copy = self._root + real
        # A folder that both sides have is only there to hold the copies within it.
        is_copied = os.path.lexists(copy) and not (os.path.isdir(copy) and os.path.isdir(real))
        is_removed = any(f"{real}/".startswith(f"{gone}/") for gone in self._removed)
        return copy if is_copied or is_removed else path

    def _for_write(self, path: Any, keeps_content: bool, follows: bool = True) -> Any:
        if not (real := self._real(path, follows)) or is_special(real):
            return path
        if not self._root:
            # Until the first write there is nothing for a reader to find.
            self._root = os.path.realpath(self._make_root())
            readers: dict[Any, Any] = {os.stat: self._read, os.access: self._read}
            readers |= {os.chdir: self._read, os.scandir: self._read}
            if sys.platform == "linux":  # `shutil.copy2` asks for these too.
                readers |= dict.fromkeys([os.listxattr, os.getxattr], self._read)
                readers[os.setxattr] = self._update
            self._replace({**readers, os.lstat: self._read_link, os.listdir: self._list})
        if not os.path.isdir(self._for_read(os.path.dirname(real))):
            raise _error(errno.ENOENT, path)
        copy = self._root + real
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if self._for_read(real, follows) != copy and os.path.lexists(real):
            if os.path.isdir(real) and (follows or not os.path.islink(real)):
                os.makedirs(copy, exist_ok=True)
            elif keeps_content:
                _copy(real, copy)
            else:
                open(copy, "wb").close()
        return copy

    def _open(self, usual: Any, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not set(mode) & set("wax+"):
            return usual(self._for_read(path), mode, *args, **kwargs)
        if kwargs.get("opener"):  # `tempfile` names a folder, and opens a file in it.
            self._local.is_busy = False
            return usual(path, mode, *args, **kwargs)
        if "x" in mode:
            self._require_new(path)
        file = usual(self._for_write(path, "w" not in mode), mode, *args, **kwargs)
        if real := self._real(path):
            self.opened[file] = real
        return file

    def _open_descriptor(self, usual: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if not flags & _WRITES:
            return usual(self._for_read(path), flags, *args, **kwargs)
        self._note_if_temporary(path)
        return usual(self._for_write(path, not flags & os.O_TRUNC), flags, *args, **kwargs)

    def _require_new(self, path: Any) -> None:
        if os.path.lexists(self._for_read(path, follows=False)):
            raise _error(errno.EEXIST, path)

    def _note_if_temporary(self, path: Any) -> None:
        """What is new in the temporary folder is made for real, since native code may use it."""
        if os.path.dirname(path) == tempfile.gettempdir() and not os.path.lexists(path):
            self._temporary.append(os.path.realpath(path))

    def _read(self, usual: Any, path: Any = os.curdir, *args: Any, **kwargs: Any) -> Any:
        return usual(self._for_read(path, kwargs.get("follow_symlinks", True)), *args, **kwargs)

    def _read_link(self, usual: Any, path: Any, **kwargs: Any) -> Any:
        return usual(self._for_read(path, follows=False), **kwargs)

    def _update(self, usual: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return usual(self._for_write(path, True), *args, **kwargs)

    def _link(self, usual: Any, target: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        """A link among the copies must not lead a later write back to the user's file."""
        if not self._real(path, follows=False):
            return usual(target, path, *args, **kwargs)
        self._require_new(path)
        beside = os.path.dirname(path) if usual.__name__ == "symlink" else ""
        return self._transfer(os.path.join(beside, target), path)

    def _list(self, usual: Any, path: Any = os.curdir) -> Any:
        real, seen = self._real(path), self._for_read(path)
        if seen is not path or not real or isinstance(path, bytes):
            return usual(seen)
        copies = usual(self._root + real) if self._root and os.path.isdir(self._root + real) else []
        names = (name for name in usual(path) if os.path.join(real, name) not in self._removed)
        return list(dict.fromkeys([*names, *copies]))

    def _mkdir(self, usual: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        self._require_new(path)
        self._note_if_temporary(path)
        return usual(self._for_write(path, False), *args, **kwargs)

    def _remove(self, usual: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        usual(self._for_write(path, False, follows=False), *args, **kwargs)
        if real := self._real(path, follows=False):
            self._removed.add(real)

    def _rmdir(self, usual: Any, path: Any, **kwargs: Any) -> None:
        if self._list(os.listdir, path):
            raise _error(errno.ENOTEMPTY, path)
        self._remove(usual, path, **kwargs)

    def _remove_tree(self, usual: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if os.path.isdir(seen := self._for_read(path)):
            self._remove(usual, path, *args, **kwargs)
        elif not (any(args) or any(kwargs.values())):  # Any option is a way to ignore errors.
            raise _error(errno.ENOTDIR if os.path.exists(seen) else errno.ENOENT, path)

    def _rename(self, usual: Any, source: Any, target: Any, **kwargs: Any) -> None:
        if not (self._real(source, follows=False) or self._real(target, follows=False)):
            usual(source, target, **kwargs)
        elif os.path.abspath(source) != os.path.abspath(target):
            is_folder = self._transfer(source, target)
            self._remove(shutil.rmtree if is_folder else os.remove, source)

    def _transfer(self, source: Any, target: Any) -> bool:
        """Give `target` the content of `source`. Returns whether that is a folder."""
        seen = self._for_read(source)
        is_folder, copy = os.path.isdir(seen), self._for_write(target, False, follows=False)
        if is_folder:
            os.makedirs(copy, exist_ok=True)
            for name in self._list(os.listdir, source):
                self._transfer(os.path.join(source, name), os.path.join(target, name))
        elif self._real(seen):
            _copy(seen, copy)
        else:
            shutil.copyfile(seen, copy)
        return is_folder


def is_special(path: str) -> bool:
    """A pipe or a device holds no data that a write could replace."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _rebind(replacements: dict[Any, Any]) -> None:
    """In every module, since many have their own name for a function, as IPython has for `open`."""
    kinds = set(map(type, replacements))
    for name, module in list(sys.modules.items()):
        if is_a(module, types.ModuleType) and name not in _MACHINERY:
            names = module_dict(module).copy()  # Another thread may change the module meanwhile.
            # Only functions are hashed, and the loops over some 200,000 values run in C.
            is_function = list(map(kinds.__contains__, map(type, names.values())))
            if not replacements.keys().isdisjoint(compress(names.values(), is_function)):
                pairs = compress(names.items(), is_function)
                module_dict(module).update(
                    {k: replacements[f] for k, f in pairs if f in replacements}
                )


def _copy(real: str, copy: str) -> None:
    if os.path.getsize(real) > _MOST_COPIED:
        raise PermissionError(errno.EACCES, "A rerun leaves so large a file as it is", real)
    shutil.copyfile(real, copy)


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))
