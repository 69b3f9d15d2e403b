"""Puts a check in front of each kernel that has a rule, and takes it away again."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._C import DispatchKey
from torch._C._dynamo import eval_frame

from ipycudaguard.checks.demand import Demand, first_broken
from ipycudaguard.checks.rule import Arguments, Errors, Rule
from ipycudaguard.checks.rules import RULES

_COMPOSITE = "CompositeImplicitAutograd"
# A composite is entered before these keys unwrap a tensor, and so before it has values to read.
_WRAPPERS = (
    DispatchKey.Python,
    DispatchKey.Functionalize,
    DispatchKey.FuncTorchBatched,
    DispatchKey.FuncTorchGradWrapper,
)


@dataclass
class Fault:
    """A launch that was stopped. `raises` is what handlers around the op expect."""

    op: str
    arguments: Arguments
    demand: Demand
    raises: Errors


@dataclass(frozen=True)
class Target:
    name: str
    key: str
    rule: Rule
    op: Any


class _Thread(threading.local):
    covered = False  # by an outer op's check, or by `unchecked`


_thread = _Thread()
_lock = threading.RLock()
_explainers: list[Callable[[Fault], BaseException]] = []
_libraries: list[torch.library.Library] = []


@contextmanager
def wrapped(explain: Callable[[Fault], BaseException]) -> Iterator[None]:
    """Check launches in every thread, and raise what the innermost `explain` makes of a fault."""
    with _lock:
        if not _explainers:
            _install()
        _explainers.append(explain)
    try:
        yield
    finally:
        with _lock:
            _explainers.remove(explain)
            if not _explainers:
                _libraries.pop()._destroy()


@contextmanager
def unchecked() -> Iterator[None]:
    """For our own tensor code, which neither checks nor the user's modes and subclasses see."""
    before, _thread.covered = _thread.covered, True
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
            yield
    finally:
        _thread.covered = before


@functools.cache
def targets(rules: tuple[Rule, ...] = RULES) -> list[Target]:
    """Each kernel to wrap. An op or a kernel that this build of PyTorch lacks is left out."""
    found = []
    for rule in rules:
        for name in rule.ops.split():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
            for key in rule.keys if op is not None else ():
                served = torch._C._dispatch_has_computed_kernel_for_dispatch_key
                if key == _COMPOSITE or served(f"aten::{name}", key):
                    found.append(Target(name, key, rule, op))
    return found


def _install() -> None:
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch warns that a kernel is overridden
            for target in targets():
                key = getattr(DispatchKey, "CPU" if target.key == _COMPOSITE else target.key)
                kernel = _kernel(target, torch.library.get_kernel(target.op, key))
                # Library.impl also books the op in a global set, and its removal would strike
                # out the entry of whoever overrode the op before us.
                library.m.impl(target.name, target.key, kernel, True)  # type: ignore[union-attr]
    except BaseException:
        library._destroy()
        raise
    _libraries.append(library)


def _kernel(target: Target, original: Any) -> Callable[..., Any]:
    launch = original.call_boxed

    def checked_kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if _thread.covered:
            return launch(keys, *args, **kwargs)
        try:
            _thread.covered = True
            fault = _check(target, args, kwargs)
            if fault is not None:
                for explain in _explainers[-1:]:  # another thread may have left meanwhile
                    raise explain(fault)
            # A composite's own check can step aside, so the ops that it calls keep theirs.
            _thread.covered = target.key != _COMPOSITE or _readable(args[0])
            return launch(keys, *args, **kwargs)
        finally:
            _thread.covered = False

    hide_from_dynamo(checked_kernel.__code__)
    return checked_kernel


@functools.cache
def hide_from_dynamo(code: Any) -> None:
    """Without this, an eager op after a graph break would have its check compiled."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))


@functools.cache
def _signature(op: Any) -> tuple[list[str], Arguments]:
    schema = op._schema.arguments
    return [a.name for a in schema], {a.name: a.default_value for a in schema}


def _readable(tensor: torch.Tensor) -> bool:
    keys = torch._C._dispatch_keys(tensor)
    with torch._C.DisableTorchFunction():
        return (tensor.is_cpu or tensor.is_cuda) and not any(map(keys.has, _WRAPPERS))


def _check(target: Target, args: tuple[Any, ...], kwargs: Arguments) -> Fault | None:
    names, defaults = _signature(target.op)
    arguments = defaults | dict(zip(names, args, strict=False)) | kwargs
    composite = target.key == _COMPOSITE
    if composite and not _readable(args[0]):
        return None
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        cuda = args[0].is_cuda if composite else target.key.endswith("CUDA")
        if cuda and torch.cuda.is_current_stream_capturing():
            return None  # reading a value would end the capture
        try:
            demand = first_broken(target.rule.demands(arguments, cuda))
        except (IndexError, RuntimeError, TypeError, ZeroDivisionError):
            # Shapes, dtypes or devices that make no sense, or a dead context. The kernel's own
            # error says so better.
            return None
    if demand is None:
        return None
    raises = target.rule.raises
    if cuda and RuntimeError not in raises:
        raises = (*raises, RuntimeError)
    return Fault(target.name.partition(".")[0], arguments, demand, raises)
