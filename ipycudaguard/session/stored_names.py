"""The names inside a recovery file. They are part of its format, so they outlive the code's own.

When a class or a function that is listed here moves, change the right-hand side only.
"""

import dataclasses
import itertools
import pkgutil
from typing import Any

from ipycudaguard.state.graph.kinds import Record

# The kinds of record. What each one's arguments and content mean is fixed too.
KINDS = frozenset(
    """address, anchored, cached, cell, class, code, context variable, dict, error, extension, file,
    finalizer, function, hooked, instance, iterator, list, lock, match, module, named, numpy.mapped,
    numpy.objects, numpy.owner, numpy.read-only, numpy.view, ordered, pandas.block, reentrant lock,
    set, special, torch.borrowed storage, torch.compiler, torch.operator, torch.storage,
    torch.tensor, tuple, type variable, weak proxy, weak reference, wrapper""".replace(
        "\n   ", ""
    ).split(", ")
)

# Our own objects that a variable can hold: the stored name, and where it is now. The public names
# and those in `ipycudaguard.report` never move, so they need no row.
LOCATIONS = {
    "checks.demand:Demand": "rules.requirement:Requirement",
    "checks.wrapping:Fault": "rules.launch:Fault",
    "diagnose.decorator:decorated": "diagnose.decorator:decorated",
    "diagnose.frames:Place": "diagnose.frames:FrameCopy",
    "diagnose.guard:StoppedLaunch": "diagnose.checker:StoppedLaunch",
    "diagnose.guard:_PerFault": "diagnose.checker:_PerFault",
    "diagnose.guard:checking": "diagnose.checking:checking",
    "diagnose.nan.watch:watching": "diagnose.nan.watch:watching",
    "diagnose.scope:Scope": "diagnose.scope:Scope",
    "diagnose.stopped:Scene": "diagnose.launch_report:FaultContext",
    "session.options:GuardRefused": "report.error:GuardRefused",
    "state.lost:LostError": "state.graph.lost:LostError",
    "state.reducers.graphs:CutGraphError": "state.graph.reducers.torch_runtime:CutGraphError",
}
# Attributes of those objects that have had another name: by their class, the old and the new.
_ATTRIBUTES = {"Fault": ("demand", "requirement"), "StoppedLaunch": ("scene", "context")}
_PACKAGE = "ipycudaguard."


def to_stored(records: dict[int, Record]) -> dict[int, Record]:
    if unknown := {kind for kind, _, _ in records.values()} - KINDS:
        raise ValueError(f"the recovery format has no record of the kind {min(unknown)!r}")
    stored = {now: name for name, now in LOCATIONS.items()}
    return {index: _renamed(record, stored) for index, record in records.items()}


def from_stored(records: dict[int, Record]) -> dict[int, Record]:
    found = {index: _renamed(_trimmed(record), LOCATIONS) for index, record in records.items()}
    unused = itertools.count(max(found, default=0) + 1)
    for kind, args, content in list(found.values()):
        if kind not in ("instance", "error") or not (cls := _our_class(args[0], found)):
            continue
        # Both kinds end with the `__dict__`, then the slots in two parts.
        for at in (content and content[-3]) or ():
            keys, values = found[at][2] or ([], [])
            old, new = _ATTRIBUTES.get(cls.__name__, (None, None))
            members = {new if k == old else k: v for k, v in zip(keys, values, strict=True)}
            for name, empty in _empty_fields(cls).items():
                if name not in members:
                    members[name] = (index := next(unused),)
                    found[index] = empty
            found[at] = "dict", [], [list(members), list(members.values())]
    return found


def _our_class(reference: tuple[int], records: dict[int, Record]) -> Any:
    """A class of ours, or None. Each stopped launch has a subclass, which is stored whole."""
    kind, args, _ = records[reference[0]]
    if kind == "class":
        return _our_class(args[2][0], records) if args[2] else None
    is_ours = kind == "named" and args[1].startswith(_PACKAGE)
    return pkgutil.resolve_name(f"{args[1]}:{args[2]}") if is_ours else None


def _empty_fields(cls: type) -> dict[str, Record]:
    """A field that is newer than a file falls back on its class, unless it is a list or a dict."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return {
        field.name: ("dict", [], [[], []]) if field.default_factory is dict else ("list", [], [[]])
        for field in fields
        if field.default_factory is not dataclasses.MISSING
    }


def _renamed(record: Record, names: dict[str, str]) -> Record:
    match record:
        case "named", [type_name, str(module), name, *rest], _ if module.startswith(_PACKAGE):
            key = f"{module.removeprefix(_PACKAGE)}:{name}"
            module, name = names.get(key, key).split(":")
            return "named", [type_name, _PACKAGE + module, name, *rest], None
    return record


def _trimmed(record: Record) -> Record:
    """The first release stored a `@checks()` function with all of our module's globals.

    The function reads only one of them, and most of the others no longer exist.
    """
    content: Any = record[2]
    if record[0] == "dict" and content[0][:1] == ["__name__"]:
        members = dict(zip(map(str, content[0]), content[1], strict=True))
        if members["__name__"] == f"{_PACKAGE}diagnose.guard":
            return "dict", [], [["checking"], [members["checking"]]]
    return record
