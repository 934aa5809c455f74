"""Telling kinds of callable apart, so that none is left silently unprotected."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Awaitable, Callable
from types import CodeType
from typing import Any, TypeVar

from ._errors import MisuseError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
AnyFunction = Callable[..., Any]

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")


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


def _runs_later(fn: Any, what: str) -> MisuseError:
    return MisuseError(
        f"{name_of(fn)} {what}, so its work is done after the call returns: "
        "protect the calls inside it or the code that uses it, or see `policy.stream`"
    )


def refuse_generator(fn: Any) -> None:
    body = _implementation(fn)
    if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
        raise _runs_later(fn, "is a generator function")
    if getattr(body, "__globals__", None) is vars(contextlib) and body.__code__.co_name == "helper":
        raise _runs_later(fn, "makes a context manager")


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


# Types whose values are known to be finished work. This is far cheaper than the tests below.
finished_types: set[type] = {type(None)}
_MOST_FINISHED_TYPES = 1000  # a program may make classes without end


def refuse_awaitable(fn: Any, result: object) -> None:
    if inspect.isawaitable(result):
        if inspect.iscoroutine(result):
            result.close()
        raise MisuseError(
            f"{name_of(fn)} returned an awaitable to a blocking form, which cannot protect it: "
            "make it an `async def`, or use `await policy.call(fn, ...)`"
        )


def _has_worked(fn: Any) -> bool:
    """Whether `fn` does more than hand on to a generator, such as open what that will read."""
    body = _implementation(inspect.unwrap(_implementation(fn)))
    code = getattr(body, "__code__", None)
    return code is not None and _makes_several_calls(code)


@functools.lru_cache(maxsize=256)
def _makes_several_calls(code: CodeType) -> bool:
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
        return False
    return sum(each.opname in _CALLS for each in dis.get_instructions(code)) > 1


def refuse_unfinished(fn: Any, result: object) -> None:
    """Raise if a blocking form got something whose work would run later, unprotected."""
    refuse_awaitable(fn, result)
    kind = type(result)
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        refuse_generator(fn)
        # A generator expression is over a result that has been fetched.
        if result.__name__ != "<genexpr>" and not _has_worked(fn):
            raise _runs_later(fn, "returned a generator")
    elif kind.__module__ == "contextlib" and hasattr(result, "gen"):
        if not _has_worked(fn):
            raise _runs_later(fn, "makes a context manager")
    elif hasattr(kind, "__next__") and hasattr(kind, "initial_metadata"):
        raise _runs_later(fn, "returned a gRPC stream")
    elif len(finished_types) < _MOST_FINISHED_TYPES:
        finished_types.add(kind)


def require_awaitable(fn: Any, result: Awaitable[T]) -> Awaitable[T]:
    if not inspect.isawaitable(result):
        refuse_generator(fn)
        raise MisuseError(
            f"{name_of(fn)} did not return an awaitable: "
            "use `policy.call_sync(fn, ...)` for a blocking function"
        )
    return result
