"""Lists, tuples, dicts and sets."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from ipycudaguard.state.containers import (
    NATIVES,
    Inline,
    read_dict,
    write_dict,
    write_list,
    write_ordered,
    write_set,
)
from ipycudaguard.state.graph.kinds import Description, Kind, Later
from ipycudaguard.state.graph.reducers.registry import EncoderView, Reducer


def _fill_ordered(value: OrderedDict[Any, Any], *content: list[Any]) -> None:
    write_ordered(value, *content[:2])
    write_dict(vars(value), *content[2:])  # a state_dict keeps its `_metadata` here


LIST = Kind("list", list, write_list)
DICT = Kind("dict", dict, write_dict, hashed=True)
SET = Kind("set", set, write_set, hashed=True)
ORDERED = Kind("ordered", OrderedDict, _fill_ordered, hashed=True)
TUPLE = Kind("tuple", tuple)
ADDRESS = Kind("address", id)


class Address:
    """An `id()` used as a key. It means the object, which lies elsewhere in the other process."""

    def __init__(self, of: object) -> None:
        self.of = of


def has_addresses(keys: Sequence[Any]) -> bool:
    """Whether any of these might be an `id()`."""
    numbers = (key for key in keys if type(key) is int) if int in map(type, keys) else ()
    return any(key >= 1 << 22 and key % 8 == 0 for key in numbers)


def with_addresses(content: Sequence[Any], encoder: EncoderView) -> Sequence[Any]:
    """Mark the keys of a dict's or a set's content that are ids of objects which travel."""
    keys, table = content[0], encoder.table
    if not has_addresses(keys):
        return content
    if not encoder.settled:
        raise Later
    found = (table.at_address(key) if type(key) is int else None for key in keys)
    pairs = zip(keys, found, strict=True)
    marked = (key if index is None else Address(table.objects[index]) for key, index in pairs)
    return Inline(marked), *content[1:]


def _hashed(kind: Kind, base: type) -> Reducer:
    read = NATIVES[base].read
    return lambda value, encoder: Description(kind, (), with_addresses(read(value), encoder))


def _ordered(value: OrderedDict[Any, Any], encoder: EncoderView) -> Description:
    content = with_addresses(NATIVES[OrderedDict].read(value), encoder)
    return Description(ORDERED, (), (*content, *read_dict(vars(value))))


EXACT: dict[str, Reducer] = {
    "builtins.list": lambda value, encoder: Description(LIST, (), (Inline(value),)),
    "builtins.tuple": lambda value, encoder: Description(TUPLE, (Inline(value),)),
    "builtins.dict": _hashed(DICT, dict),
    "builtins.set": _hashed(SET, set),
    "collections.OrderedDict": _ordered,
    f"{__name__}.Address": lambda value, encoder: Description(ADDRESS, (value.of,)),
}
