"""Process-wide settings, one row each. They follow the cell to the worker and back."""

import abc
import contextlib
import copy
import functools
import importlib
import io
import logging
import operator
import os
import pickle
import sys
import time
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from ipycudaguard import extensions
from ipycudaguard.compat import library_settings as libraries
from ipycudaguard.compat import probe, python_for_worker, random_streams, torch_settings
from ipycudaguard.introspection import MISSING, defining_module, package, qualified
from ipycudaguard.state.provenance import PROCESS_PACKAGES, is_users

# Each process has its own, since they are read once.
BLOCKING = frozenset({"CUDA_LAUNCH_BLOCKING", "HIP_LAUNCH_BLOCKING"})
# The modules whose objects, in a setting, are mere values.
_PLAIN_VALUES = {"re", "decimal", "torch", "numpy", "numpy.dtypes", "cycler", "matplotlib._enums"}
_CARRYING = "carrying {} between kernel and worker"
_PROCESS_LOGGERS = PROCESS_PACKAGES | {"traitlets", "IPKernelApp", "TerminalIPythonApp"}
# The worker needs SIGINT and SIGUSR1 for itself.
_SIGNALS = ("SIGALRM", "SIGHUP", "SIGPROF", "SIGTERM", "SIGUSR2", "SIGVTALRM")
_DIALECT = """delimiter doublequote escapechar lineterminator quotechar quoting skipinitialspace
    strict""".split()


class Setting(NamedTuple):
    """A setting exists where `module` is imported. Both functions receive that module."""

    module: str
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


def _attribute(module: str, name: str) -> Setting:
    return Setting(module, lambda m: getattr(m, name), lambda m, value: setattr(m, name, value))


def _pair(module: str, getter: str, setter: str) -> Setting:
    return Setting(module, lambda m: getattr(m, getter)(), lambda m, v: getattr(m, setter)(v))


def _keywords(module: str, getter: str, setter: str) -> Setting:
    return Setting(module, lambda m: getattr(m, getter)(), lambda m, v: getattr(m, setter)(**v))


def _set_environment(_: Any, wanted: dict[str, str]) -> None:
    for name in os.environ.keys() - wanted.keys() - BLOCKING:
        del os.environ[name]
    os.environ.update({name: v for name, v in wanted.items() if os.environ.get(name) != v})


def _set_path(_: Any, entries: list[str]) -> None:
    sys.path[:] = entries


def working_directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it was deleted under the kernel
        return None


def _set_filters(warnings: Any, filters: list[Any]) -> None:
    if warnings.filters != filters:
        warnings.resetwarnings()  # This tells Python that the filters have changed.
        warnings.filters[:] = filters


def _logger_fields(but: frozenset[str], **defaults: Any) -> Setting:
    """These attributes of each logger that has others than the defaults, outside some packages."""
    fields, untouched = operator.attrgetter(*defaults), tuple(defaults.values())

    def get(_: Any) -> dict[str, Any]:
        return {
            name: [part[:] if type(part) is list else part for part in state]
            for name, logger in [("root", logging.root), *logging.root.manager.loggerDict.items()]
            if isinstance(logger, logging.Logger)
            and (state := fields(logger)) != untouched
            and package(name) not in but
        }

    def put(_: Any, states: dict[str, Any]) -> None:
        for name in get(None).keys() | states.keys():
            values = map(copy.copy, states.get(name, untouched))
            vars(logging.getLogger(name)).update(zip(defaults, values, strict=True))
        logging.root.setLevel(logging.root.level)  # This clears each logger's cache of levels.

    return Setting("logging", get, put)


def _get_matplotlib(matplotlib: Any) -> dict[str, Any]:
    # Asking rcParams for the backend would choose one.
    values = dict(dict.items(matplotlib.rcParams))
    return {key: value for key, value in values.items() if key != "backend" or type(value) is str}


def _set_matplotlib(matplotlib: Any, values: dict[str, Any]) -> None:
    pyplot, backend = sys.modules.get("matplotlib.pyplot"), values.get("backend")
    if pyplot and backend and backend != _get_matplotlib(matplotlib).get("backend"):
        pyplot.switch_backend(backend)
    dict.update(matplotlib.rcParams, values)


def _formatters(ipython: Any) -> dict[str, Any]:
    return dict(ipython.get_ipython().display_formatter.formatters)


def _is_stock(printer: Any) -> bool:
    return getattr(printer, "__module__", None) in ("IPython.lib.pretty", "IPython.core.formatters")


def _get_formats(ipython: Any) -> dict[str, Any]:
    formats = {}
    for mime, formatter in _formatters(ipython).items():
        if hasattr(formatter, "type_printers"):
            tables = formatter.type_printers, formatter.deferred_printers
            own = ({key: p for key, p in table.items() if not _is_stock(p)} for table in tables)
            formats[mime] = formatter.enabled, getattr(formatter, "float_precision", None), *own
    return formats


def _set_formats(ipython: Any, formats: dict[str, Any]) -> None:
    for mime, formatter in _formatters(ipython).items():
        if mime in formats:
            formatter.enabled, precision, *wanted = formats[mime]
            if precision is not None:
                formatter.float_precision = precision
            tables = (formatter.type_printers, formatter.deferred_printers)
            for table, printers in zip(tables, wanted, strict=True):
                stock = {key: printer for key, printer in table.items() if _is_stock(printer)}
                table.clear()
                table.update(stock | printers)


def _get_umask(_: Any) -> int:
    os.umask(mask := os.umask(0o22))
    return mask


def _get_dialects(csv: Any) -> dict[str, Any]:
    dialects = ((name, csv.get_dialect(name)) for name in csv.list_dialects())
    return {name: {field: getattr(d, field) for field in _DIALECT} for name, d in dialects}


def _set_dialects(csv: Any, dialects: dict[str, Any]) -> None:
    for name in set(csv.list_dialects()) - dialects.keys():
        csv.unregister_dialect(name)
    for name, fields in dialects.items():
        csv.register_dialect(name, **fields)


def _set_level_names(logging: Any, levels: dict[str, int]) -> None:
    for name, level in levels.items() - logging.getLevelNamesMapping().items():
        logging.addLevelName(level, name)


def _get_adapters(sqlite3: Any) -> list[dict[Any, Any]]:
    tables = (sqlite3.adapters, sqlite3.converters)
    return [{key: f for key, f in table.items() if not _is_stock_adapter(f)} for table in tables]


def _is_stock_adapter(function: Any) -> bool:
    return package(str(getattr(function, "__module__", ""))) in ("sqlite3", "IPython")


def _set_adapters(sqlite3: Any, wanted: list[dict[Any, Any]]) -> None:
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


def _set_handlers(signal: Any, handlers: dict[str, Any]) -> None:
    for name in _get_handlers(signal).keys() | handlers.keys():
        signal.signal(getattr(signal, name), handlers.get(name, signal.SIG_DFL))


@functools.cache
def _abstract(module: Any) -> list[tuple[str, Any]]:
    return [(name, cls) for name, cls in vars(module).items() if isinstance(cls, abc.ABCMeta)]


def _registrations(module_name: str) -> Setting:
    """The user's classes that are registered with the module's abstract ones."""

    def get(module: Any) -> dict[str, list[type]]:
        found = (
            (name, python_for_worker.virtual_subclasses(cls)) for name, cls in _abstract(module)
        )
        own = {name: sorted(filter(is_users, classes), key=qualified) for name, classes in found}
        return {name: classes for name, classes in own.items() if classes}

    def put(module: Any, registered: dict[str, list[type]]) -> None:
        for name, classes in registered.items():
            for cls in classes:
                vars(module)[name].register(cls)

    return Setting(module_name, get, put)


def _limit(name: str) -> Setting:
    def put(resource: Any, soft: int) -> None:
        which = getattr(resource, name)
        # Valgrind keeps some of each for itself. A program that needs them fails aloud.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(which, (soft, resource.getrlimit(which)[1]))

    return Setting("resource", lambda m: m.getrlimit(getattr(m, name))[0], put)


# These go as one row, since each row of a table costs every cell a little time.
_STANDARD = {
    "umask": Setting("os", _get_umask, lambda m, mask: m.umask(mask)),
    # The zone's name is in the environment, which has been copied already.
    "time zone": Setting("time", lambda m: (m.tzname, m.timezone), lambda *_: time.tzset()),
    "digits of an integer": _pair("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "socket timeout": _pair("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "CSV field size": _pair("csv", "field_size_limit", "field_size_limit"),
    "CSV dialects": Setting("csv", _get_dialects, _set_dialects),
    "log level names": Setting("logging", lambda m: m.getLevelNamesMapping(), _set_level_names),
    "logger class": _pair("logging", "getLoggerClass", "setLoggerClass"),
    "log record factory": _pair("logging", "getLogRecordFactory", "setLogRecordFactory"),
    "SQLite adapters": Setting("sqlite3", _get_adapters, _set_adapters),
    "start method": Setting(
        "multiprocessing",
        lambda m: m.get_start_method(allow_none=True),
        lambda m, method: m.set_start_method(method, force=True),
    ),
    "signal handlers": Setting("signal", _get_handlers, _set_handlers),
    "abstract collections": _registrations("collections.abc"),
    "abstract numbers": _registrations("numbers"),
    "open files": _limit("RLIMIT_NOFILE"),
    "stack size": _limit("RLIMIT_STACK"),
}


def _set_standard(_: Any, values: dict[str, Any]) -> None:
    present = capture(_STANDARD)
    changed = {name: v for name, v in values.items() if present.get(name, MISSING) != v}
    apply(_STANDARD, changed, strict=True)


def _get_picklers(copyreg: Any) -> dict[type, Any]:
    """Only the user's. An import registers a library's in each process."""
    entries = list(copyreg.dispatch_table.items())
    return {cls: reducer for cls, reducer in entries if is_users(reducer)}


def _set_picklers(copyreg: Any, entries: dict[type, Any]) -> None:
    for cls in _get_picklers(copyreg):
        del copyreg.dispatch_table[cls]
    copyreg.dispatch_table.update(entries)


# Imports depend on these, so they are set before any object is built. They hold plain data.
EARLY: dict[str, Setting] = {
    "the working directory": Setting(
        "os", lambda _: working_directory(), lambda m, to: to and m.chdir(to)
    ),
    "the environment": Setting(
        "os", lambda _: {k: v for k, v in os.environ.items() if k not in BLOCKING}, _set_environment
    ),
    "sys.path": Setting("sys", lambda _: [os.fspath(entry) for entry in sys.path], _set_path),
    "sys.argv": Setting("sys", lambda _: list(sys.argv), lambda m, v: setattr(m, "argv", v)),
    "the recursion limit": _pair("sys", "getrecursionlimit", "setrecursionlimit"),
    "bytecode caching": _attribute("sys", "dont_write_bytecode"),
}

RANDOM = {name: Setting(*row) for name, row in random_streams.GLOBAL.items()}

EXTENSIONS, PICKLERS = "the registered extensions", "the functions registered with `copyreg`"
# These decide how objects are described, so a worker takes them before it describes any.
REDUCING = (EXTENSIONS, PICKLERS)

LATE: dict[str, Setting] = {
    **RANDOM,
    **{name: Setting("torch", *row) for name, row in torch_settings.ROWS.items()},
    "warning filters": Setting("warnings", lambda m: list(m.filters), _set_filters),
    "log levels": _logger_fields(_PROCESS_LOGGERS, level=0, propagate=True, disabled=False),
    # torch gives each of its many loggers a handler at import, and keeps its own list of them.
    "log handlers": _logger_fields(_PROCESS_LOGGERS | {"torch"}, handlers=[], filters=[]),
    "the level that logging ignores": Setting(
        "logging", lambda m: m.root.manager.disable, lambda m, level: m.disable(level)
    ),
    "the decimal context": Setting(
        "decimal", lambda m: m.getcontext().copy(), lambda m, v: m.setcontext(v.copy())
    ),
    "the locale": Setting(
        "locale", lambda m: m.setlocale(m.LC_ALL), lambda m, v: m.setlocale(m.LC_ALL, v)
    ),
    "the standard library's settings": Setting("sys", lambda _: capture(_STANDARD), _set_standard),
    PICKLERS: Setting("copyreg", _get_picklers, _set_picklers),
    "NumPy's print options": _keywords("numpy", "get_printoptions", "set_printoptions"),
    "NumPy's error handling": _keywords("numpy", "geterr", "seterr"),
    "pandas's options": Setting(
        "pandas._config.config", libraries.get_pandas, libraries.set_pandas
    ),
    "matplotlib's rcParams": Setting("matplotlib", _get_matplotlib, _set_matplotlib),
    "scikit-learn's configuration": _keywords("sklearn", "get_config", "set_config"),
    "Accelerate's state": Setting(
        "accelerate.state", libraries.get_accelerate, libraries.set_accelerate
    ),
    EXTENSIONS: _pair(extensions.__name__, "everything", "replace"),
    "display formats": Setting("IPython", _get_formats, _set_formats),
}


class _Freezer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        code = isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType))
        if is_users(value) or not (code or defining_module(value) in _PLAIN_VALUES):
            raise pickle.PicklingError
        return NotImplemented


def freeze(value: Any) -> bytes | list[Any]:
    """Most settings hold no object with an identity, and are sent far faster as one string."""
    data = io.BytesIO()
    freezer = _Freezer(data)
    freezer.fast = True  # with no memo, equal values give equal bytes
    try:
        freezer.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return [value]
    return data.getvalue()


def thaw(frozen: bytes | list[Any]) -> Any:
    return pickle.loads(frozen) if isinstance(frozen, bytes) else frozen[0]


def frozen(table: dict[str, Setting]) -> dict[str, Any]:
    return {name: freeze(value) for name, value in capture(table).items()}


def capture(table: dict[str, Setting]) -> dict[str, Any]:
    """A setting that cannot be read is left out, and the user is told once."""
    values = {}
    for name, setting in table.items():
        try:
            if module := sys.modules.get(setting.module):
                values[name] = setting.get(module)
        except Exception as error:
            probe.give_up(_CARRYING.format(name), repr(error))
    return values


def apply(table: dict[str, Setting], values: dict[str, Any], strict: bool = False) -> None:
    """Unless `strict`, a setting whose library has changed is left as it is."""
    for name, value in values.items():
        try:
            table[name].set(importlib.import_module(table[name].module), value)
        except probe.CHANGED_API as error:
            if strict:
                raise
            probe.give_up(_CARRYING.format(name), repr(error))
