"""Telling kinds of callable apart, so that none is left silently unprotected."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ._errors import MisuseError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
AnyFunction = Callable[..., Any]


def _implementation(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn if inspect.isroutine(fn) or inspect.iscoroutinefunction(fn) else type(fn).__call__


def is_async(fn: Any) -> bool:
    return inspect.iscoroutinefunction(_implementation(fn))


def name_of(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__qualname__", type(fn).__qualname__))


def callback(name: str, value: F, *, may_be_async: bool = False) -> F:
    """Check an argument that bide will call."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}")
    if not may_be_async and is_async(value):
        raise TypeError(f"{name} must be a plain function, not the async {value!r}")
    return value


def refuse_generator(fn: Any) -> None:
    body = _implementation(fn)
    if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
        raise MisuseError(
            f"{name_of(fn)} is a generator function, so its work is done after the call returns: "
            "protect the calls inside it, or the code that iterates over it"
        )


def decorate(
    fn: Any,
    wrap_async: Callable[[AnyFunction], AnyFunction],
    wrap_blocking: Callable[[AnyFunction], AnyFunction],
) -> Any:
    """Wrap `fn` in the shell that suits it."""
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(decorate(fn.__func__, wrap_async, wrap_blocking))
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"only a function or method can be decorated, not {fn!r}")
    refuse_generator(fn)
    wrapper = wrap_async(fn) if is_async(fn) else wrap_blocking(fn)
    # A callable object's own attributes are its state: a copy on the wrapper would go stale.
    return functools.wraps(fn, updated=("__dict__",) if inspect.isroutine(fn) else ())(wrapper)


def refuse_awaitable(fn: Any, result: object) -> None:
    """Raise if a blocking form got an awaitable, whose work would run unprotected.

    Callers first test for `__await__`, which is ten times cheaper than this call.
    """
    if inspect.isawaitable(result):
        if inspect.iscoroutine(result):
            result.close()
        raise MisuseError(
            f"{name_of(fn)} returned an awaitable to a blocking form, which cannot protect it: "
            "make it an `async def`, or use `await policy.call(fn, ...)`"
        )


def require_awaitable(fn: Any, result: Awaitable[T]) -> Awaitable[T]:
    if not inspect.isawaitable(result):
        refuse_generator(fn)
        raise MisuseError(
            f"{name_of(fn)} did not return an awaitable: "
            "use `policy.call_sync(fn, ...)` for a blocking function"
        )
    return result
