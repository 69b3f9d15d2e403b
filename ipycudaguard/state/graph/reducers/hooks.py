"""Chooses between an instance's attributes and its pickle hooks.

Hooks are written for files, and leave out what only a live object needs. So they are a claim to
check: they serve where they carry everything, or where an attribute cannot move without them.
"""

import contextlib
import copyreg
import itertools
import sys
import types
from collections.abc import Iterable
from typing import Any

from ipycudaguard.introspection import ATOMS, attributes, defining_module, is_a, package, qualified
from ipycudaguard.state import per_process
from ipycudaguard.state.containers import Inline, layout
from ipycudaguard.state.graph.kinds import Description, Unmovable, pairs
from ipycudaguard.state.graph.reducers import system
from ipycudaguard.state.graph.reducers.objects import (
    HOOKED,
    INSTANCE,
    PROPERTIES,
    by_hooks,
    native_base,
    plain,
)
from ipycudaguard.state.graph.reducers.registry import REDUCERS, EncoderView, Reducer
from ipycudaguard.state.provenance import is_users

# Their hooks are for checkpoints: they drop patched methods, or refuse in the middle of a step.
_LOSSY_HOOKS = {
    "torch.nn.modules.module.Module",
    "torch.optim.optimizer.Optimizer",
    "torch.amp.grad_scaler.GradScaler",
}
_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
_MAKES_NEW = ("__newobj__", "__newobj_ex__", "_reconstructor")
_EXACT_HOOKS = sys.stdlib_module_names | {"numpy", "pandas", "polars", "pyarrow", "scipy", "torch"}
_MOST_PARTS = 16


def reducer_for(cls: type) -> Reducer:
    raw = plain(cls)
    if raw is by_hooks and hasattr(cls, "__next__"):
        return _iterator
    if raw is by_hooks:
        return _trusting if layout(cls).dictionary or _native_properties(cls) else raw
    if native_base(cls) is not object:
        return raw
    if not _LOSSY_HOOKS.isdisjoint(map(qualified, cls.__mro__)):
        return raw
    where = layout(cls)
    hooked = [base for base in cls.__mro__[:-1] if any(name in vars(base) for name in _HOOKS)]
    own_hooks = all(map(is_users, hooked))
    # The standard library's hooks are exact. A class with its own `__new__` may intern its objects.
    standard = all(package(defining_module(base)) in sys.stdlib_module_names for base in hooked)
    trusted = not own_hooks and (standard or is_a(cls.__new__, types.FunctionType))

    def reduce(value: object, encoder: EncoderView) -> Description:
        parts, sent_as = where.by_name(value), encoder.table.kinds.get(id(value))
        if sent_as is INSTANCE:  # An update must take the same way as the object did.
            return raw(value, encoder)
        exact = trusted or cls in copyreg.dispatch_table
        # The user's own hooks serve only where the object could not move without them.
        needed = hooked and not (own_hooks and all(map(encoder.can_move, parts.values())))
        if exact or needed:
            try:
                described = by_hooks(value, encoder)
            except Unmovable as refusal:
                unnamed = own_hooks or isinstance(refusal.__cause__, LookupError)
                are_plain = (_is_plain(part, encoder) for part in parts.values())
                if not unnamed and (exact or not all(are_plain)):
                    raise
            else:
                if encoder.is_asking or (exact and (standard or cls in copyreg.dispatch_table)):
                    return described
                if exact:
                    return _with_visible(value, described, encoder)
                parts = where.by_name(value)  # A hook may have loaded what was lazy.
                if checked := _checked(value, parts, described, encoder, sent_as is HOOKED):
                    return checked
        if not is_users(value) and system.drives_something(parts.values()):
            raise Unmovable
        return raw(value, encoder)

    return reduce


def _iterator(value: object, encoder: EncoderView) -> Description:
    if encoder.table.stays:  # Its hook can make a new one, but not move the original on.
        raise Unmovable
    return by_hooks(value, encoder)


def _trusting(value: object, encoder: EncoderView) -> Description:
    described = by_hooks(value, encoder)
    return described if encoder.is_asking else _with_visible(value, described, encoder)


def _with_visible(value: object, described: Description, encoder: EncoderView) -> Description:
    """Adds what a hook leaves out of the attributes that a user can have set or read.

    Only the hook can rebuild a native object or find a shared one. The private objects that it
    leaves out may be tied to that one object, so they are its own business.
    """
    if described.kind is not HOOKED or not described.content:
        return described
    dropped = {
        name: part
        for name, part in _dropped(attributes(value), described.content[0], []).items()
        if type(name) is str
        and (type(part) in ATOMS or not name.startswith("_") or is_users(value))
        and not per_process.stays(name, part)
    }
    for name in _native_properties(type(value)):
        with contextlib.suppress(Exception):  # A native getter may refuse in any way.
            if type(shown := getattr(value, name)) in ATOMS and not per_process.stays(name, shown):
                dropped[name] = shown
    if not dropped:
        return described
    carried = {name: part for name, part in dropped.items() if moves_whole(part, encoder, 2)}
    needed = Inline(name for name in dropped if name not in carried)
    rest = Inline((*pairs(carried), needed, Inline()))
    return Description(HOOKED, described.args, (*described.content, rest))


def _native_properties(cls: type) -> list[str]:
    """What an extension's class shows of its state. The copy is compared with it, and mended.

    The getters of array and table libraries compute things, and their hooks are exact.
    """
    base = native_base(cls)
    if package(defining_module(base)) in _EXACT_HOOKS:
        return []
    members = ((name, m) for parent in base.__mro__ for name, m in vars(parent).items())
    return [name for name, m in members if type(m) in PROPERTIES and not name.startswith("_")]


def _is_plain(part: object, encoder: EncoderView) -> bool:
    """A hook that refuses may have a native object in mind, whose own hook would fail later."""
    known = not REDUCERS.keys().isdisjoint(map(qualified, type(part).__mro__))
    is_simple = known or callable(part) or type(part) in ATOMS
    is_native = not is_simple and plain(type(part)) is by_hooks
    return id(part) in encoder.table.kinds or (not is_native and encoder.can_move(part))


def _checked(
    value: object, parts: dict[str, Any], described: Description, encoder: EncoderView, keep: bool
) -> Description | None:
    """The hook's description with what it drops, or None if the attributes alone do better."""
    if described.kind is not HOOKED or not described.content:
        return described
    (function, args, *_), state = described.args, described.content[0]
    # Any other function may look up an object that exists, which its attributes alone would not.
    if function is not type(value) and getattr(function, "__name__", "") not in _MAKES_NEW:
        return _with_visible(value, described, encoder)
    dropped = _dropped(parts, state, args)
    handles = [name for name, part in dropped.items() if per_process.is_handle(name, part)]
    stuck = {name: part for name, part in dropped.items() if not moves_whole(part, encoder, 2)}
    if not dropped:
        return described
    if not (stuck or handles or keep):
        return None
    carried = {name: part for name, part in dropped.items() if name not in (*stuck, *handles)}
    needed = [name for name in stuck if not per_process.is_cache(name)]
    stand_ins = {}
    if encoder.table.stays and not encoder.table.is_saved:
        # A copy would part from another holder of the same native object, as an image from its pen.
        del dropped, stuck
        if any(_has_other_holders(parts, name, encoder) for name in needed):
            raise Unmovable
        stand_ins = {
            name: None if encoder.can_move(parts[name]) else parts[name] for name in needed
        }
    rest = Inline((*pairs(carried), Inline(needed), Inline(stand_ins.values())))
    return Description(HOOKED, described.args, (*described.content, rest))


def _dropped(parts: dict[str, Any], state: Any, args: list[Any]) -> dict[str, Any]:
    """The attributes that the hook's state lacks, or has something else in the place of."""
    groups = state if type(state) is tuple else (state,)
    named = {k: v for group in groups if is_a(group, dict) for k, v in dict.items(group)}
    # An entry that stands for one attribute does not restore another that has the same object.
    renamed = (item for name, item in named.items() if parts.get(name) is not item)
    listed = [*args, *renamed, *(state if type(state) in (list, tuple) else ())]
    # That a number is in the state under another name says nothing, since numbers are shared.
    objects = {id(item) for item in listed if type(item) not in ATOMS}
    return {
        name: part
        for name, part in parts.items()
        if not (id(part) in objects or (name in named and named[name] is part))
    }


def _has_other_holders(parts: dict[str, Any], name: str, encoder: EncoderView) -> bool:
    # The object and `parts` each hold it once for each name, and the call itself holds it too.
    expected = 2 * sum(part is parts[name] for part in parts.values()) + 1
    expected += sum(_bound_to(part) is parts[name] for part in parts.values())
    return sys.getrefcount(parts[name]) > expected and not encoder.can_move(parts[name])


def _bound_to(value: Any) -> object:
    return value.__self__ if type(value) in (types.MethodType, types.BuiltinMethodType) else None


def moves_whole(value: object, encoder: EncoderView, depth: int) -> bool:
    """Whether a value can move, and the first of what it holds can, to this depth."""
    if type(value) in ATOMS or id(value) in encoder.table.kinds:
        return True
    if not (encoder.can_move(value) and encoder.can_move(_bound_to(value))):
        return False
    if not depth or encoder.resolver.name(value):
        return True
    inside = itertools.islice(_parts(value), _MOST_PARTS)
    return all(moves_whole(part, encoder, depth - 1) for part in inside)


def _parts(value: Any) -> Iterable[Any]:
    if type(value) in (list, tuple, set, frozenset):
        return value  # type: ignore[no-any-return]
    if is_a(value, dict):
        return dict.values(value)
    # An object with hooks has its own way to carry what it holds.
    has_hooks = any(name in vars(base) for base in type(value).__mro__[:-1] for name in _HOOKS)
    return () if has_hooks or callable(value) else attributes(value).values()
