"""Delivering events to listeners and to the log. Never called with a lock held."""

import contextlib
import logging
import traceback
import weakref
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from .. import events
from .._callables import callback, name_of

CallOutcome: TypeAlias = Literal["success", "error", "gave_up", "rejected"]

logger = logging.getLogger("bide")

listeners: list[Callable[[events.Event], object]] = []
# Told the policy's name, the outcome and the starting time of each call that was not cancelled.
# Metrics need that of every success, which is too frequent to make an event for.
call_observers: list[Callable[[str | None, CallOutcome, float], object]] = []
# Told the policy's name, and the numbers of the attempt and its copy, as an attempt begins. Each
# returns a function to call with the attempt's error, or None, as it ends.
tracers: list[Callable[[str | None, int, int], Callable[[BaseException | None], object]]] = []
# The public guards that exist.
live_guards: "weakref.WeakSet[Any]" = weakref.WeakSet()
# Told of each inner guard that is made, or whose state or limit changes. An event has only its name.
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
        _log(event)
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


def log_failure(listener: object, error: Exception) -> None:
    # Not exc_info: it would print the text of the user's error, which is this one's context.
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logger.error("listener %r raised %s\n%s", name_of(listener), type(error).__name__, frames)


def log(level: int, name: str | None, message: str, **fields: object) -> None:
    """Log `message`, a %-template over `fields`, which also become `bide_*` extras."""
    if logger.isEnabledFor(level):
        fields["name"] = "unnamed" if name is None else _escaped(name)
        extra = {f"bide_{key}": value for key, value in fields.items()}
        logger.log(level, "%(name)s: " + message, fields, extra=extra)


def _escaped(text: str) -> str:
    """So that it cannot start a line of its own, or steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _log(event: events.Event) -> None:
    """Rejections and waits come in floods, and are left to metrics."""
    match event:
        case events.RetryScheduled(name, attempt, delay, cause, error):
            message = "attempt %(attempt)d failed with %(error_type)s; retrying in %(delay).3g s"
            fields = {"attempt": attempt, "delay": delay, "cause": cause}
            log(logging.WARNING, name, message, error_type=type(error).__name__, **fields)
        case events.GaveUp(name, attempts, _, reason, error):
            message = "gave up on %(error_type)s after attempt %(attempt)d (%(reason)s)"
            kind = type(error).__name__
            log(logging.WARNING, name, message, attempt=attempts, reason=reason, error_type=kind)
        case events.SucceededAfterRetries(name, attempts):
            log(logging.INFO, name, "succeeded at attempt %(attempt)d", attempt=attempts)
        case events.BreakerStateChanged(name, _, "open", None):
            log(logging.WARNING, name, "circuit forced %(state)s", state="open")
        case events.BreakerStateChanged(name, _, "open", delay):
            message = "circuit %(state)s for %(delay).3g s"
            log(logging.WARNING, name, message, state="open", delay=delay)
        case events.BreakerStateChanged(name, _, state):
            level = logging.INFO if state == "closed" else logging.DEBUG
            log(level, name, "circuit %(state)s", state=str(state))
