"""Turns the checks on within a block, or within any kind of callable and what it defers."""

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import FrameType
from typing import Any, TypeVar, cast

from ipycudaguard.compat import cpython, probe
from ipycudaguard.compat.loaders import recording
from ipycudaguard.diagnose import frames
from ipycudaguard.diagnose.checker import StoppedLaunch, current_stack, find_report, stop
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.report import latest
from ipycudaguard.report.traceback import details
from ipycudaguard.rules.launch import Fault
from ipycudaguard.rules.wrapping import Checks, wrapped

Function = Callable[..., Any]
Context = Callable[[], contextlib.AbstractContextManager[Any]]
Watch = Callable[[Scope], AbstractContextManager[None]]
F = TypeVar("F", bound=Callable[..., Any])


def decorated(function: Any, context: Context) -> Any:
    """The result is of the same kind as `function`, since frameworks ask `inspect` for that."""
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(decorated(function.__func__, context))
    if not callable(function):
        raise TypeError(f"`checks()` decorates callables, and a {type(function).__name__} is none")
    if inspect.isasyncgenfunction(function):
        wrap = _async_generator
    elif inspect.iscoroutinefunction(function):
        wrap = _coroutine
    else:
        wrap = _generator if inspect.isgeneratorfunction(function) else _function
    return functools.wraps(function)(wrap(function, context))


def _function(function: Function, context: Context) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        with context():
            return _with_deferred_work(function(*args, **kwargs), context)

    return call


def _with_deferred_work(result: Any, context: Context) -> Any:
    """Another decorator, or an object's `__call__`, can hide that the body has yet to run."""
    if inspect.isasyncgen(result):
        return _async_generator(lambda: result, context)()
    if inspect.iscoroutine(result):
        return _coroutine(lambda: result, context)()
    # A generator that has been started may expect `send` next, which a new one would refuse.
    if inspect.isgenerator(result) and inspect.getgeneratorstate(result) == inspect.GEN_CREATED:
        return _generator(lambda: result, context)()
    if cpython.is_generator_context(result):
        result.gen = _with_deferred_work(result.gen, context)
    return result


def _coroutine(function: Function, context: Context) -> Function:
    async def wait(*args: Any, **kwargs: Any) -> Any:
        with context():
            return await function(*args, **kwargs)

    return wait


def _generator(function: Function, context: Context) -> Function:
    def generate(*args: Any, **kwargs: Any) -> Any:
        with context():
            return (yield from function(*args, **kwargs))

    return generate


def _async_generator(function: Function, context: Context) -> Function:
    async def generate(*args: Any, **kwargs: Any) -> Any:
        # Python has no `yield from` for async generators, so each request is passed on by hand.
        with context():
            inner = function(*args, **kwargs)
            step = inner.asend(None)
            while True:
                try:
                    item = await step
                except StopAsyncIteration:
                    return
                try:
                    step = inner.asend((yield item))
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:
                    step = inner.athrow(error)

    return generate


class checking:
    """Check launches within a block or a function. `scope` defaults to the caller's globals."""

    # With False, it stops only what protection would. A recovery file may hold one without this.
    requested = True
    # What else to watch for within the block. A stored object may be older than this attribute.
    also: Watch | None = None

    def __init__(
        self, scope: Scope | None = None, remembers: bool = True, also: Watch | None = None
    ) -> None:
        self._scope, self._remembers = scope or Scope(_callers_globals(), None), remembers
        self.also = also
        self._entered: list[ExitStack] = []

    def __enter__(self) -> None:
        scope, owner, pid = self._scope, threading.get_ident(), os.getpid()

        def error_at(fault: Fault) -> StoppedLaunch:
            return stop(fault, current_stack(scope, owner), scope, pid)

        checks = Checks(error_at, self.requested, self._remembers)
        entry: AbstractContextManager[None] = wrapped(checks)
        try:
            entry.__enter__()
        except probe.CHANGED_API as error:
            probe.give_up("checking launches", error)
            entry = nullcontext()
        stack = ExitStack()
        stack.push(entry)
        stack.enter_context(recording())
        if self.also:
            stack.enter_context(self.also(scope))
        self._entered.append(stack)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._entered.pop().__exit__(None, None, None)
        # The tensors may change once the caller has control again, so the report is due now.
        report = None if error is None else find_report(error)
        if error is not None and report and self._scope.filename is None:
            latest.put(report)
            for line in details(report):
                if line not in getattr(error, "__notes__", ()):
                    error.add_note(line)

    def __call__(self, function: F) -> F:
        return cast(
            F, decorated(function, functools.partial(checking, self._scope, also=self.also))
        )


def _callers_globals() -> dict[str, Any]:
    frame: FrameType = sys._getframe()
    while frame.f_back and frames.is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_globals
