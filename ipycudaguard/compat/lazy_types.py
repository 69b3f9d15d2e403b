"""The parts of types that Python evaluates on first use: bounds, aliases and annotations.

Each is a hidden function, which may name something that does not exist yet. So a copy takes the
function and not its result. Only syntax makes such objects, and only the collector shows the parts.
"""

import contextlib
import gc
import types
import weakref
from collections.abc import Callable
from typing import Any

Evaluator = Callable[[], Any]

_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def evaluators(value: Any) -> list[Evaluator]:
    """A type alias's function for its value, or a type parameter's for its limit and default."""
    functions = (part for part in gc.get_referents(value) if type(part) is types.FunctionType)
    return [function for function in functions if function.__code__.co_name == value.__name__]


def make_parameter(declaration: str, limit: Evaluator | None, default: Evaluator | None) -> Any:
    """`declaration` is what stands in the brackets. It may call `_limit_` and `_default_`."""
    scope: dict[str, Any] = {"_limit_": limit, "_default_": default}
    exec(f"def generic[{declaration}](): pass", scope)
    return scope.pop("generic").__type_params__[0]


def make_alias(
    name: str, module: str, parameters: tuple[Any, ...], evaluator: Evaluator | None, value: Any
) -> Any:
    # Brackets would make new parameters. Without them, the parameters are the constant None.
    code = compile(f"type {name} = _value_{'()' if evaluator else ''}", "<string>", "exec")
    constants = tuple(parameters or None if part is None else part for part in code.co_consts)
    scope: dict[str, Any] = {"__name__": module, "_value_": evaluator or value}
    exec(code.replace(co_consts=constants), scope)
    alias = scope.pop(name)
    if alias.__type_params__ != parameters:
        raise TypeError(f"this version of Python cannot copy the generic alias {name}")
    return alias


def annotations(function: Any) -> Any:
    """The function that makes a function's annotations, or else the annotations themselves."""
    annotate = getattr(function, "__annotate__", None)
    if annotate is None:
        return function.__annotations__
    others = function.__globals__, function.__builtins__, vars(function), function.__kwdefaults__
    for part in gc.get_referents(function):
        # They have been evaluated, and may since have been edited.
        if type(part) is dict and not any(part is other for other in others):
            with contextlib.suppress(Exception):
                if annotate(1) == part:
                    break
            return part
    return annotate


def namespace_of(cls: type) -> dict[str, Any]:
    """The dict behind `vars(cls)`, in which the hidden functions of a class body look names up."""
    namespace: dict[str, Any] = gc.get_referents(vars(type)["__dict__"].__get__(cls))[0]
    _classes[id(namespace)] = cls
    return namespace


def class_with_namespace(value: object) -> type | None:
    if type(value) is not dict or "__module__" not in value or "__doc__" not in value:
        return None
    if id(value) not in _classes:
        pending = [object]
        for cls in pending:
            namespace_of(cls)
            pending += [sub for sub in type.__subclasses__(cls) if sub.__base__ is cls]
    return _classes.get(id(value))
