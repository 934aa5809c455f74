"""`fallback`: a substitute result for a call that failed."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from .. import _callables, events
from .._callables import AnyFunction, callback, decorate, is_async, name_of
from .._errors import MisuseError
from .._match import On, matcher, matches
from .._runtime import BLOCKING, Runtime, async_runtime, cancel_requests, fallbacks
from .._telemetry import report

F = TypeVar("F", bound=Callable[..., Any])


def fallback(handler: Callable[..., Any], *, on: On) -> Callable[[F], F]:
    """Decorate a function so that `handler(error, *args, **kwargs)` answers when it fails.

    A call beneath it does not wait for an open breaker if `on` accepts the rejection.

    Args:
        handler: Supplies the result. It may be async if the function is.
        on: The errors to fall back on. A cancellation never is one.
    """
    callback("handler", handler, may_be_async=True)
    accepted = matcher(on)

    def applies(fn: AnyFunction, error: Exception, runtime: Runtime, baseline: Any) -> bool:
        if isinstance(error, MisuseError) or runtime.is_interrupted(error, baseline):
            return False
        if (applicable := matches(accepted, error)) and report.listeners:
            report.emit(events.FallbackUsed(name_of(fn), error))
        return applicable

    def wrap_async(fn: AnyFunction) -> AnyFunction:
        async def with_fallback(*args: Any, **kwargs: Any) -> Any:
            baseline, mark = cancel_requests(), fallbacks.enter(accepted)
            try:
                try:
                    return await fn(*args, **kwargs)
                finally:
                    fallbacks.leave(mark)  # the handler's own calls have no fallback
            except Exception as error:
                if not applies(fn, error, async_runtime(), baseline):
                    raise
                result = handler(error, *args, **kwargs)
                return await result if inspect.isawaitable(result) else result

        return with_fallback

    def wrap_blocking(fn: AnyFunction) -> AnyFunction:
        if is_async(handler):
            raise TypeError(f"the blocking {name_of(fn)} needs a plain handler, not {handler!r}")

        def with_fallback(*args: Any, **kwargs: Any) -> Any:
            baseline, source, mark = sys.exception(), fn, fallbacks.enter(accepted)
            try:
                try:
                    result = fn(*args, **kwargs)
                finally:
                    fallbacks.leave(mark)
            except Exception as error:
                if not applies(fn, error, BLOCKING, baseline):
                    raise
                result, source = handler(error, *args, **kwargs), handler
            if type(result) not in _callables.finished_types:
                _callables.refuse_unfinished(source, result)
            return result

        return with_fallback

    return lambda fn: decorate(fn, wrap_async, wrap_blocking)
