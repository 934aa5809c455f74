"""Delivering events to listeners and to the log. Never called with a lock held."""

import contextlib
import traceback
import weakref
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from .. import events
from .._callables import callback, name_of
from .logs import log_event, logger

CallOutcome: TypeAlias = Literal["success", "error", "gave_up", "rejected"]
SpanEnd: TypeAlias = Callable[[BaseException | None], object]

listeners: list[Callable[[events.Event], object]] = []
# Told the policy's name, the outcome and the starting time of each call that was not cancelled.
# Metrics need that of every success, which is too frequent to make an event for.
call_observers: list[Callable[[str | None, CallOutcome, float], object]] = []
# Told the policy's name, and the numbers of the attempt and its copy, as an attempt begins. Each
# returns a function to call with the attempt's error, or None, as it ends.
tracers: list[Callable[[str | None, int, int], SpanEnd]] = []
# The public guards that exist.
live_guards: "weakref.WeakSet[Any]" = weakref.WeakSet()
# Told of each inner guard that is made, or whose state or limit changes.
guard_observers: list[Callable[[Any], object]] = []


def subscribe(listener: Callable[[events.Event], object]) -> Callable[[], None]:
    """Call `listener` with every event, and return a function that unsubscribes it.

    It runs in the task or thread where the event happens, so it should be quick. If it raises,
    that is logged and the call goes on.
    """
    return register(listeners, callback("listener", listener))


def register(registry: list[Any], function: Callable[..., object]) -> Callable[[], None]:
    registry.append(function)
    registered = [function]

    def unregister() -> None:
        with contextlib.suppress(IndexError):
            registry.remove(registered.pop())

    return unregister


def is_heard() -> bool:
    """Whether an event that is logged would reach anybody, and so is worth making."""
    return bool(listeners) or logger.hasHandlers()


def emit(event: events.Event) -> None:
    # Without a handler, logging would print warnings to stderr, which a library should not cause.
    if logger.hasHandlers():
        log_event(event)
    _tell(listeners, event)


def guard_changed(guard: object) -> None:
    if guard_observers:
        _tell(guard_observers, guard)


def _tell(registry: list[Callable[[Any], object]], news: object) -> None:
    for listener in registry.copy():
        try:
            listener(news)
        except Exception as error:
            log_failure(listener, error)


def count_call(name: str | None, outcome: CallOutcome, started: float) -> None:
    # Not through `_tell`: this is on the path of every success.
    for observer in call_observers.copy():
        try:
            observer(name, outcome, started)
        except Exception as error:
            log_failure(observer, error)


def begin_spans(name: str | None, number: int, copy: int) -> list[SpanEnd]:
    ends = []
    for tracer in tracers.copy():
        try:
            ends.append(tracer(name, number, copy))
        except Exception as error:
            log_failure(tracer, error)
    return ends


def end_spans(ends: list[SpanEnd], error: BaseException | None) -> None:
    while ends:
        _tell([ends.pop()], error)


def log_failure(listener: object, error: Exception) -> None:
    # Not exc_info: it would print the text of the user's error, which is this one's context.
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logger.error("listener %r raised %s\n%s", name_of(listener), type(error).__name__, frames)
