"""Functions and classes that cannot be imported, bound to the live globals on either side."""

import abc
import contextlib
import functools
import gc
import importlib.util
import inspect
import linecache
import marshal
import sys
import types
import typing
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from ipycudaguard.compat import lazy_types, python_for_worker
from ipycudaguard.diagnose import decorator
from ipycudaguard.introspection import MISSING, defining_module, module_dict
from ipycudaguard.state.containers import Inline, layout, own_slots, write_dict
from ipycudaguard.state.graph.kinds import Description, Kind, Unmovable, pairs
from ipycudaguard.state.graph.reducers.containers import with_addresses
from ipycudaguard.state.graph.reducers.objects import (
    HOOKED,
    called,
    native_base,
    write_attributes,
)
from ipycudaguard.state.graph.reducers.registry import EncoderView, reduces
from ipycudaguard.state.provenance import is_users

_FUNCTION_FIELDS = (
    *("__code__", "__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__annotations__", "__dict__"),
    *(["__type_params__"] if sys.version_info >= (3, 12) else []),
)


def _make_code(data: bytes, source: str | None) -> types.CodeType:
    code: types.CodeType = marshal.loads(data)
    if source is not None:
        # With no modification time, linecache keeps the entry though no such file exists.
        entry = len(source), None, source.splitlines(keepends=True), code.co_filename
        linecache.cache.setdefault(code.co_filename, entry)
    return code


CODE = Kind("code", _make_code, loose=2)


@reduces(types.CodeType)
def _code(code: types.CodeType, encoder: EncoderView) -> Description:
    return Description(
        CODE, (marshal.dumps(code), python_for_worker.source_in_memory(code.co_filename))
    )


def _make_function(code: types.CodeType, scope: dict[str, Any], cells: list[Any]) -> Any:
    return types.FunctionType(code, scope, None, None, tuple(cells))


def _fill_function(function: Any, *content: Any) -> None:
    # A recovery file of the first release has no type parameters.
    for name, value in zip(_FUNCTION_FIELDS, content, strict=False):
        is_lazy = name == "__annotations__" and callable(value)
        setattr(function, "__annotate__" if is_lazy else name, value)


def _field(function: types.FunctionType, name: str) -> Any:
    is_lazy = name == "__annotations__"
    return lazy_types.annotations(function) if is_lazy else getattr(function, name)


def _compiler_of(function: types.FunctionType) -> Any:
    """The context that made a `torch.compile` wrapper. Its compiled code is this process's own."""
    is_wrapper = "_torchdynamo_orig_callable" in vars(function)
    if is_wrapper and defining_module(function).endswith(".eval_frame"):
        return inspect.getclosurevars(function).nonlocals.get("self")
    return None


FUNCTION = Kind("function", _make_function, _fill_function, loose=1)


@reduces(types.FunctionType)
def _function(function: types.FunctionType, encoder: EncoderView) -> Description:
    if compiler := _compiler_of(function):
        return called(compiler, vars(function)["_torchdynamo_orig_callable"])
    # A copy of the wrapper that `@checks()` made would tie a recovery file to our own code.
    if function.__globals__ is vars(decorator) and "__wrapped__" in vars(function):
        held = inspect.getclosurevars(function).nonlocals
        made_from = (decorator.decorated, Inline((held["function"], held["context"])))
        return Description(HOOKED, made_from, (vars(function), None, None, None))
    args = (function.__code__, function.__globals__, Inline(function.__closure__ or ()))
    fields = {name: _field(function, name) for name in _FUNCTION_FIELDS}
    # A callback may hold, as a default, the `id()` that keys its object in some dict.
    defaults = function.__defaults__ or ()
    if (marked := with_addresses([defaults], encoder)[0]) is not defaults:
        fields["__defaults__"] = tuple(marked)
    return Description(FUNCTION, args, list(fields.values()))


def _fill_cell(cell: types.CellType, held: list[Any], is_namespace: bool = False) -> None:
    if is_namespace:
        cell.cell_contents = lazy_types.namespace_of(*held)
    elif held:
        (cell.cell_contents,) = held
    else:
        del cell.cell_contents


CELL = Kind("cell", types.CellType, _fill_cell)


@reduces(types.CellType)
def _cell(cell: types.CellType, encoder: EncoderView) -> Description:
    try:
        held = cell.cell_contents
    except ValueError:
        return Description(CELL, (), (Inline(),))
    if (owner := lazy_types.class_with_namespace(held)) is not None:
        return Description(CELL, (), (Inline([owner]), True))
    return Description(CELL, (), (Inline([held]),))


@contextlib.contextmanager
def _muted(bases: list[type], everything: bool) -> Iterator[None]:
    """Keep `__init_subclass__` from registering a class a second time."""

    def pass_on(owner: Any) -> Any:
        return classmethod(lambda cls, **_: super(owner, cls).__init_subclass__())

    hooks = {
        owner: vars(owner)["__init_subclass__"]
        for base in bases
        for owner in base.__mro__
        # The hook of `Generic` is written in C from Python 3.12 on.
        if (type(vars(owner).get("__init_subclass__")) is classmethod or owner is typing.Generic)
        and (everything or is_users(owner))
    }
    for owner in hooks:
        type.__setattr__(owner, "__init_subclass__", pass_on(owner))
    try:
        yield
    finally:
        for owner, hook in hooks.items():
            type.__setattr__(owner, "__init_subclass__", hook)


def _make_class(names: list[str], meta: type, bases: list[type], slots: list[str] | None) -> type:
    name, qualname, module = names
    body: dict[str, Any] = {"__module__": module, "__qualname__": qualname}
    if slots is not None:
        body["__slots__"] = slots
    # The metaclass's Python code has run once already, and its effects are in the content.
    builder = native_base(meta)
    try:
        # A library's hook fills a registry that each process has for itself.
        with _muted(bases, everything=False):
            cls: type = builder.__new__(meta, name, tuple(bases), dict(body))
    except Exception:
        with _muted(bases, everything=True):
            cls = builder.__new__(meta, name, tuple(bases), body)
    builder.__init__(cls, name, tuple(bases), body)
    if isinstance(cls, abc.ABCMeta):
        python_for_worker.initialise_abc(cls)
    return cls


def _members(cls: type) -> dict[str, Any]:
    fixed = {"__dict__", "__weakref__", "_abc_impl", "__slotnames__", *own_slots(cls)}
    return {name: value for name, value in vars(cls).items() if name not in fixed}


def _fill_class(cls: type, names: list[str], values: list[Any], virtual: list[type]) -> None:
    builder, present = native_base(type(cls)), _members(cls)
    for name in present.keys() - names - {"__doc__"}:
        builder.__delattr__(cls, name)
    for name, value in zip(names, values, strict=True):
        # From Python 3.13 on, setting `__module__` deletes `__firstlineno__`, which follows it.
        if vars(cls).get(name, MISSING) is not value:
            builder.__setattr__(cls, name, value)
    for other in virtual:
        abc.ABCMeta.register(cls, other)  # type: ignore[arg-type]


CLASS = Kind("class", _make_class, _fill_class, loose=1)


@reduces(type)
def _class(cls: type, encoder: EncoderView) -> Description:
    if native_base(cls) is cls:
        raise Unmovable
    lazy_types.namespace_of(cls)  # This spares a search for the class when its cell is met.
    slots = None
    if "__slots__" in vars(cls):
        slots = Inline(sorted(own_slots(cls)))
        slots += [name for name in ("__dict__", "__weakref__") if name in vars(cls)]
    virtual = python_for_worker.virtual_subclasses(cls) if isinstance(cls, abc.ABCMeta) else ()
    names = Inline((cls.__name__, cls.__qualname__, vars(cls).get("__module__")))
    args = names, type(cls), Inline(cls.__bases__), slots
    return Description(CLASS, args, (*pairs(_members(cls)), Inline(virtual)))


def _make_wrapper(cls: type, *args: Any) -> Any:
    base = native_base(cls)
    wrapper = base.__new__(cls)
    base.__init__(wrapper, *args)
    return wrapper


WRAPPER = Kind("wrapper", _make_wrapper, write_attributes)


@reduces(property, classmethod, staticmethod)
def _wrapper(value: Any, encoder: EncoderView) -> Description:
    cls = type(value)
    if isinstance(value, property):
        args = (value.fget, value.fset, value.fdel, value.__doc__)
        return Description(WRAPPER, (cls, *args), layout(cls).read(value))
    return Description(WRAPPER, (cls, value.__func__), layout(cls).read(value))


@reduces(types.MethodType)
def _method(method: types.MethodType, encoder: EncoderView) -> Description:
    if encoder.resolver.special(method.__self__):  # the other process's own has another class
        return called(getattr, method.__self__, method.__name__)
    return called(types.MethodType, method.__func__, method.__self__)


@reduces(types.MappingProxyType)
def _read_only_view(view: Any, encoder: EncoderView) -> Description:
    return called(types.MappingProxyType, *gc.get_referents(view))


@reduces("builtins.dict_keys", "builtins.dict_values", "builtins.dict_items")
def _dict_view(view: Any, encoder: EncoderView) -> Description:
    (mapping,) = gc.get_referents(view)
    base = OrderedDict if isinstance(mapping, OrderedDict) else dict
    return called(getattr(base, type(view).__name__.partition("_")[2]), mapping)


def _make_cached(function: Any, maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(function)


def _fill_cached(wrapper: Any, attributes: dict[str, Any]) -> None:
    wrapper.__dict__ = attributes


CACHED = Kind("cached", _make_cached, _fill_cached)


@reduces("functools._lru_cache_wrapper")
def _cached(wrapper: Any, encoder: EncoderView) -> Description:
    if wrapper.cache_info().currsize:
        encoder.table.note(wrapper, "cached-results")
    options = wrapper.cache_parameters()
    args = (wrapper.__wrapped__, options["maxsize"], options["typed"])
    return Description(CACHED, args, (vars(wrapper),))


def _fill_module(module: types.ModuleType, names: list[str], values: list[Any]) -> None:
    write_dict(module_dict(module), names, values)


MODULE = Kind("module", types.ModuleType, _fill_module)


@reduces(types.ModuleType)
def _module(module: types.ModuleType, encoder: EncoderView) -> Description:
    """A module that `import` would not find, such as one loaded from a path."""
    members = module_dict(module)
    if type(module) is not types.ModuleType:
        raise Unmovable
    if str(members.get("__file__")).endswith((".so", ".pyd")):
        return Description(EXTENSION, (members["__name__"], members["__file__"]))
    return Description(MODULE, (members.get("__name__", ""),), pairs(members))


def _load_extension(name: str, path: str) -> types.ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules.get(name) or importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


EXTENSION = Kind("extension", _load_extension)
