"""The standard library's process-wide settings, which cross as one row of `settings.py`."""

import abc
import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ipycudaguard.compat import cpython
from ipycudaguard.introspection import look_up, package, qualified
from ipycudaguard.state.modules.provenance import is_users

# The worker needs SIGINT and SIGUSR1 for itself.
_SIGNALS = ("SIGALRM", "SIGHUP", "SIGPROF", "SIGTERM", "SIGUSR2", "SIGVTALRM")
_DIALECT = """delimiter doublequote escapechar lineterminator quotechar quoting skipinitialspace
    strict""".split()


class Row(NamedTuple):
    """Both functions receive the module."""

    module: str
    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object]


def _get_umask(_: Any) -> int:
    os.umask(mask := os.umask(0o22))
    return mask


def _get_dialects(csv: Any) -> dict[str, Any]:
    dialects = ((name, csv.get_dialect(name)) for name in csv.list_dialects())
    return {name: {field: getattr(d, field) for field in _DIALECT} for name, d in dialects}


def _put_dialects(csv: Any, dialects: dict[str, Any]) -> None:
    for name in set(csv.list_dialects()) - dialects.keys():
        csv.unregister_dialect(name)
    for name, fields in dialects.items():
        csv.register_dialect(name, **fields)


def _put_level_names(logging: Any, levels: dict[str, int]) -> None:
    for name, level in levels.items() - logging.getLevelNamesMapping().items():
        logging.addLevelName(level, name)


def _get_adapters(sqlite3: Any) -> list[dict[Any, Any]]:
    tables = (sqlite3.adapters, sqlite3.converters)
    return [{key: f for key, f in table.items() if not _is_stock(f)} for table in tables]


def _is_stock(function: Any) -> bool:
    return package(str(getattr(function, "__module__", ""))) in ("sqlite3", "IPython")


def _put_adapters(sqlite3: Any, wanted: list[dict[Any, Any]]) -> None:
    tables = (sqlite3.adapters, sqlite3.converters)
    for table, present, entries in zip(tables, _get_adapters(sqlite3), wanted, strict=True):
        for key in present:
            del table[key]
        table.update(entries)
    for (cls, _), adapter in wanted[0].items():  # A built-in type is adapted only after this call.
        sqlite3.register_adapter(cls, adapter)


def _get_handlers(signal: Any) -> dict[str, Any]:
    handlers = ((name, signal.getsignal(getattr(signal, name))) for name in _SIGNALS)
    return {name: handler for name, handler in handlers if callable(handler) and is_users(handler)}


def _put_handlers(signal: Any, handlers: dict[str, Any]) -> None:
    for name in _get_handlers(signal).keys() | handlers.keys():
        signal.signal(getattr(signal, name), handlers.get(name, signal.SIG_DFL))


@functools.cache
def _abstract(module: Any) -> list[tuple[str, Any]]:
    return [(name, cls) for name, cls in vars(module).items() if isinstance(cls, abc.ABCMeta)]


def _registrations(module_name: str) -> Row:
    """The user's classes that are registered with the module's abstract ones."""

    def get(module: Any) -> dict[str, list[type]]:
        found = ((name, cpython.virtual_subclasses(cls)) for name, cls in _abstract(module))
        own = {name: sorted(filter(is_users, classes), key=qualified) for name, classes in found}
        return {name: classes for name, classes in own.items() if classes}

    def put(module: Any, registered: dict[str, list[type]]) -> None:
        for name, classes in registered.items():
            for cls in classes:
                vars(module)[name].register(cls)

    return Row(module_name, get, put)


def _limit(name: str) -> Row:
    def put(resource: Any, soft: int) -> None:
        which = getattr(resource, name)
        # Valgrind keeps some of each for itself. A program that needs them fails aloud.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(which, (soft, resource.getrlimit(which)[1]))

    return Row("resource", lambda m: m.getrlimit(getattr(m, name))[0], put)


def _calls(module: str, getter: str, setter: str) -> Row:
    return Row(module, lambda m: getattr(m, getter)(), lambda m, value: getattr(m, setter)(value))


_ROWS = {
    "umask": Row("os", _get_umask, lambda m, mask: m.umask(mask)),
    # The zone's name is in the environment, which has crossed already.
    "time zone": Row("time", lambda m: (m.tzname, m.timezone), lambda *_: time.tzset()),
    "digits of an integer": _calls("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "socket timeout": _calls("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "CSV field size": _calls("csv", "field_size_limit", "field_size_limit"),
    "CSV dialects": Row("csv", _get_dialects, _put_dialects),
    "log level names": Row("logging", lambda m: m.getLevelNamesMapping(), _put_level_names),
    "logger class": _calls("logging", "getLoggerClass", "setLoggerClass"),
    "log record factory": _calls("logging", "getLogRecordFactory", "setLogRecordFactory"),
    "SQLite adapters": Row("sqlite3", _get_adapters, _put_adapters),
    "start method": Row(
        "multiprocessing",
        lambda m: m.get_start_method(allow_none=True),
        lambda m, method: m.set_start_method(method, force=True),
    ),
    "signal handlers": Row("signal", _get_handlers, _put_handlers),
    "abstract collections": _registrations("collections.abc"),
    "abstract numbers": _registrations("numbers"),
    "open files": _limit("RLIMIT_NOFILE"),
    "stack size": _limit("RLIMIT_STACK"),
}


def get(_: Any) -> dict[str, Any]:
    rows = ((name, row, sys.modules.get(row.module)) for name, row in _ROWS.items())
    return {name: row.get(module) for name, row, module in rows if module}


def put(_: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        row = _ROWS[name]
        if row.get(module := look_up(row.module)) != value:
            row.put(module, value)


def get_picklers(copyreg: Any) -> dict[type, Any]:
    """Only the user's. An import registers a library's in each process."""
    entries = list(copyreg.dispatch_table.items())
    return {cls: reducer for cls, reducer in entries if is_users(reducer)}


def put_picklers(copyreg: Any, entries: dict[type, Any]) -> None:
    for cls in get_picklers(copyreg):
        del copyreg.dispatch_table[cls]
    copyreg.dispatch_table.update(entries)
