"""Runs any kind of callable inside a context, also the part of it that runs after it returns."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from ipycudaguard.compat import cpython

Function = Callable[..., Any]
Context = Callable[[], contextlib.AbstractContextManager[Any]]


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
