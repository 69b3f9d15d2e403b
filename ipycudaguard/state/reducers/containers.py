"""Built-in containers, read and written below any methods that a subclass overrides."""

from __future__ import annotations

import threading
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ipycudaguard.state.kinds import Description, Inline, Kind, Later

if TYPE_CHECKING:
    from ipycudaguard.state.encode import Walk


class Native(NamedTuple):
    """The part of an instance that its built-in base holds."""

    read: Callable[[Any], Sequence[Any]] = lambda value: ()
    write: Callable[..., None] = lambda value: None
    fixed: Callable[[Any], Sequence[Any]] = lambda value: ()


def _read_dict(value: dict[Any, Any]) -> tuple[Inline, Inline]:
    return Inline(dict.keys(value)), Inline(dict.values(value))


def _write_dict(value: dict[Any, Any], keys: list[Any], values: list[Any]) -> None:
    fresh = dict(zip(keys, values, strict=True))
    dict.clear(value)
    dict.update(value, fresh)


def _write_ordered(value: OrderedDict[Any, Any], keys: list[Any], values: list[Any]) -> None:
    OrderedDict.clear(value)
    for key, item in zip(keys, values, strict=True):
        OrderedDict.__setitem__(value, key, item)


def _write_default(value: Any, keys: list[Any], values: list[Any], factory: Any) -> None:
    _write_dict(value, keys, values)
    vars(defaultdict)["default_factory"].__set__(value, factory)


def _write_list(value: list[Any], items: list[Any]) -> None:
    list.__setitem__(value, slice(None), items)


def _write_set(value: set[Any], items: list[Any]) -> None:
    fresh = list(dict.fromkeys(items))
    set.clear(value)
    set.update(value, fresh)


def _own_dict(base: Any) -> Native:
    def attributes(value: object) -> Any:
        return base.__getattribute__(value, "__dict__")

    return Native(
        lambda value: _read_dict(attributes(value)),
        lambda value, *content: _write_dict(attributes(value), *content),
    )


NATIVES: dict[type, Native] = {
    object: Native(),
    list: Native(lambda value: (Inline(list.__iter__(value)),), _write_list),
    dict: Native(_read_dict, _write_dict),
    set: Native(lambda value: (Inline(set.__iter__(value)),), _write_set),
    OrderedDict: Native(
        lambda value: (
            keys := Inline(OrderedDict.__iter__(value)),
            Inline(dict.__getitem__(value, key) for key in keys),
        ),
        _write_ordered,
    ),
    defaultdict: Native(
        lambda value: (*_read_dict(value), vars(defaultdict)["default_factory"].__get__(value)),
        _write_default,
    ),
    deque: Native(lambda value: (Inline(deque.__iter__(value)), value.maxlen), deque.__init__),
    bytearray: Native(
        lambda value: (bytes(memoryview(value)),),
        lambda value, data: bytearray.__setitem__(value, slice(None), data),
    ),
    types.SimpleNamespace: _own_dict(types.SimpleNamespace),
    threading.local: _own_dict(threading.local),
    tuple: Native(fixed=lambda value: (Inline(tuple.__iter__(value)),)),
    frozenset: Native(fixed=lambda value: (Inline(frozenset.__iter__(value)),)),
    int: Native(fixed=int.__getnewargs__),
    float: Native(fixed=float.__getnewargs__),
    str: Native(fixed=str.__getnewargs__),
    bytes: Native(fixed=bytes.__getnewargs__),
}


def native(cls: type) -> Native:
    return next(NATIVES[base] for base in cls.__mro__ if type(base) is type and base in NATIVES)


def _fill_ordered(value: OrderedDict[Any, Any], *content: list[Any]) -> None:
    _write_ordered(value, *content[:2])
    _write_dict(vars(value), *content[2:])  # a state_dict keeps its `_metadata` here


LIST = Kind("list", list, _write_list)
DICT = Kind("dict", dict, _write_dict, hashed=True)
SET = Kind("set", set, _write_set, hashed=True)
ORDERED = Kind("ordered", OrderedDict, _fill_ordered, hashed=True)
TUPLE = Kind("tuple", tuple)
ADDRESS = Kind("address", id)


class Address:
    """An `id()` used as a key. It means the object, which lies elsewhere in the other process."""

    def __init__(self, of: object) -> None:
        self.of = of


def with_addresses(content: Sequence[Any], walk: Walk) -> Sequence[Any]:
    """Mark the keys of a dict's or a set's content that are ids of objects which travel."""
    keys = content[0]
    if not (keys and type(keys[0]) is int and keys[0] >= 1 << 22 and keys[0] % 8 == 0):
        return content
    if not walk.settled:
        raise Later
    indexes, objects = walk.table.indexes, walk.table.objects
    marked = (
        Address(objects[indexes[key]]) if type(key) is int and key in indexes else key
        for key in keys
    )
    return Inline(marked), *content[1:]


def _hashed(kind: Kind, base: type) -> Callable[[Any, Walk], Description]:
    read = NATIVES[base].read
    return lambda value, walk: Description(kind, (), with_addresses(read(value), walk))


def _ordered(value: OrderedDict[Any, Any], walk: Walk) -> Description:
    content = with_addresses(NATIVES[OrderedDict].read(value), walk)
    return Description(ORDERED, (), (*content, *_read_dict(vars(value))))


EXACT: dict[str, Callable[[Any, Walk], Description]] = {
    "builtins.list": lambda value, walk: Description(LIST, (), (Inline(value),)),
    "builtins.tuple": lambda value, walk: Description(TUPLE, (Inline(value),)),
    "builtins.dict": _hashed(DICT, dict),
    "builtins.set": _hashed(SET, set),
    "collections.OrderedDict": _ordered,
    f"{__name__}.Address": lambda value, walk: Description(ADDRESS, (value.of,)),
}
