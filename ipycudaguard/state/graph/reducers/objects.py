"""Instances: as type, `__dict__` and slots where that is all there is, else by pickle hooks."""

import contextlib
import copyreg
import enum
import functools
import struct
import sys
import types
import typing
from typing import Any

from ipycudaguard.introspection import MISSING, class_member, defining_module, is_a, look_up
from ipycudaguard.introspection import attributes as dict_of
from ipycudaguard.state.containers import NATIVES, Inline, Layout, layout, native, own_slots
from ipycudaguard.state.graph.kinds import NAMED, Description, Kind, Unmovable
from ipycudaguard.state.graph.reducers.containers import with_addresses
from ipycudaguard.state.graph.reducers.registry import EncoderView, Reducer, reduces

# How a class that is written in C, Cython or Rust, or bound with pybind11, shows an attribute.
PROPERTIES = (types.GetSetDescriptorType, types.MemberDescriptorType, property)
_POINTER = struct.calcsize("P")
_BINDINGS = ("pybind11_", "nb_type")
_HEAP_TYPE, _MANAGED_DICT = 1 << 9, 1 << 4


def _written_in_python(cls: type) -> bool:
    """Whether the class adds nothing to its base but slots. Many C types look plain and do."""
    members = vars(cls)
    if cls is typing.Generic:  # It is written in C from Python 3.12 on, but holds nothing.
        return True
    if not cls.__flags__ & _HEAP_TYPE or type(members.get("__new__")) is types.BuiltinFunctionType:
        return False
    assert cls.__base__
    pointers = len(own_slots(cls)) + ("__weakref__" in members)
    pointers += "__dict__" in members and not cls.__flags__ & _MANAGED_DICT
    return cls.__basicsize__ - cls.__base__.__basicsize__ <= pointers * _POINTER


def native_base(cls: type) -> Any:
    """The nearest ancestor that is written in C."""
    while cls.__base__ and _written_in_python(cls):
        cls = cls.__base__
    return cls


def set_class(value: object, cls: type) -> None:
    if type(value) is not cls:
        vars(object)["__class__"].__set__(value, cls)


def write_attributes(value: object, attributes: Any, names: list[str], held: list[Any]) -> None:
    where, given = layout(type(value)), dict(zip(names, held, strict=True))
    if attributes is not None:
        where.dictionary.__set__(value, attributes)
    for name in where.slots:
        where.set_slot(value, name, given.get(name, MISSING))


def _make(cls: type, base: Any, *fixed: Any) -> Any:
    return base.__new__(cls, *fixed)


def _fill(value: object, *content: Any) -> None:
    *inner, cls, attributes, names, held = content
    set_class(value, cls)
    write_attributes(value, attributes, names, held)
    if inner:
        native(cls).write(value, *inner)


INSTANCE = Kind("instance", _make, _fill, loose=1, hashed=True)


def _raw(base: type, where: Layout, value: object, encoder: EncoderView) -> Description:
    cls, inside = type(value), NATIVES[base]
    attributes, names, held = where.read(value)
    if attributes is not None:
        encoder.resolver.carry(attributes)  # instances may share a dict that their class keeps
    inner = inside.read(value)
    if inner and issubclass(base, (dict, set)):
        inner = with_addresses(inner, encoder)
    content = *inner, cls, attributes, names, held
    return Description(INSTANCE, (cls, base, *inside.fixed(value)), content)


def _call(function: Any, args: list[Any], *fixed_state: Any) -> Any:
    return function(*args)


def _fill_hooked(
    value: Any, state: Any, items: Any, entries: Any, setter: Any, dropped: Any = None
) -> list[str]:
    """Also sets the attributes that the hook drops. Returns those that are missing even so."""
    names, carried, needed, stand_ins = dropped or ([], [], [], [])
    before = dict(dict_of(value)) if needed else {}
    _set_state(value, state, items, entries, setter)
    restored = dict(zip(names, carried, strict=True))
    missing = [name for name in needed if dict_of(value).get(name) is None]
    spare = dict(zip(needed, stand_ins, strict=False)) | before
    restored |= {name: spare[name] for name in missing if spare.get(name) is not None}
    failed: list[str] = []
    for name, part in restored.items():
        if slot := layout(type(value)).slots.get(name):
            slot.__set__(value, part)
        elif type(class_member(value, name)) in PROPERTIES and name not in dict_of(value):
            try:
                if repr(getattr(value, name)) != repr(part):
                    setattr(value, name, part)
            except Exception:  # A native setter may refuse in any way.
                failed.append(name)
        else:
            dict_of(value)[name] = part
    return [*failed, *(name for name in missing if name not in restored)]


def _set_state(value: Any, state: Any, items: Any, entries: Any, setter: Any) -> None:
    if items is not None or entries is not None:
        if len(value):
            value.clear()
        for item in items or ():
            value.append(item)
        for key, item in entries or ():
            value[key] = item
    if state is None:
        return
    if setter := setter or getattr(type(value), "__setstate__", None):
        setter(value, state)
        return
    own, slots = state if type(state) is tuple and len(state) == 2 else (state, None)
    if own and own is not vars(value):
        vars(value).update(own)
    for name, item in (slots or {}).items():
        setattr(value, name, item)


HOOKED = Kind("hooked", _call, _fill_hooked)


def called(function: Any, *args: Any) -> Description:
    """An object that one call remakes, and that never changes."""
    return Description(HOOKED, (function, Inline(args)))


def by_hooks(value: Any, encoder: EncoderView, custom: Any = None) -> Description:
    """`custom` takes the place of the class's own `__reduce__`."""
    cls: Any = type(value)
    try:
        custom = custom or copyreg.dispatch_table.get(cls)
        reduced: Any = custom(value) if custom else cls.__reduce_ex__(value, 4)
        if isinstance(reduced, str):
            return _global(value, reduced)
        function, args, state, items, entries, setter = (*reduced, *[None] * 4)[:6]
        items = None if items is None else Inline(items)
        entries = None if entries is None else Inline(map(Inline, entries))
    except MemoryError:
        raise
    except Exception as error:
        raise Unmovable from error
    # A binding's `__setstate__` is a constructor, and ignores an object that exists already. With
    # the state among the arguments, a change makes a new object instead.
    fixed = [state] if type(cls).__name__.startswith(_BINDINGS) else []
    made_from = function, Inline(args or ()), *fixed
    return Description(HOOKED, made_from, (state, items, entries, setter))


def _global(value: object, name: str) -> Description:
    for module in (getattr(value, "__module__", None), defining_module(value), "builtins"):
        if module in sys.modules and module != "__main__":
            with contextlib.suppress(AttributeError):
                if look_up(module, *name.split(".")) is value:
                    return Description(NAMED, (type(value).__name__, module, *name.split(".")))
    raise LookupError(name)


def plain(cls: type) -> Reducer:
    """The reducer that ignores the class's hooks."""
    base = native_base(cls)
    return functools.partial(_raw, base, layout(cls)) if base in NATIVES else by_hooks


@reduces(enum.Enum)
def _member(value: enum.Enum, encoder: EncoderView) -> Description:
    return (by_hooks if encoder.resolver.name(type(value)) else plain(type(value)))(value, encoder)


def _make_error(cls: type, args: list[Any]) -> BaseException:
    base = native_base(cls)
    error: BaseException = base.__new__(cls, *args)
    base.__init__(error, *args)
    return error


def _fill_error(error: BaseException, args: Any, state: Any, *content: Any) -> None:
    cause, context, suppress, *attributes = content
    write_attributes(error, *attributes)
    for name, item in state:
        setattr(error, name, item)
    fields = ("args", "__cause__", "__context__", "__suppress_context__")
    for name, item in zip(fields, (args, cause, context, suppress), strict=True):
        with contextlib.suppress(TypeError):  # a cause that could not be rebuilt
            vars(BaseException)[name].__set__(error, item)


ERROR = Kind("error", _make_error, _fill_error, loose=2)


@reduces(BaseException)
def _error(error: BaseException, encoder: EncoderView) -> Description:
    # Pickle would call the subclass's __init__ with arguments that were meant for its base's.
    cls = type(error)
    args = native_base(cls).__reduce__(error)[1]
    named = ("name", "path") if is_a(error, ImportError) else ()
    given = Inline(vars(BaseException)["args"].__get__(error))
    state = Inline(Inline((name, getattr(error, name))) for name in named)
    chain = error.__cause__, error.__context__, error.__suppress_context__
    return Description(ERROR, (cls, Inline(args)), (given, state, *chain, *layout(cls).read(error)))
