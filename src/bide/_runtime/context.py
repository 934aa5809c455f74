"""What a user says once for all the calls beneath: a deadline, a priority, that this is a batch.

A block never resets its context variable with a token, since it may end in another task or out of
order, as in generators that interleave. It is marked as ended, and ended blocks are skipped.
"""

import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, Literal, Protocol, TypeAlias, get_args

from .._args import Duration, duration
from .._errors import RejectedError
from . import fallbacks
from .clock import Clock, current_clock

Priority: TypeAlias = Literal["critical", "normal", "background"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)
# gRPC, for one, gives a huge number for no deadline, and that would overflow a socket's timeout.
_FOR_EVER = 1e9


class Limit:
    """A time limit on everything inside a block. With `seconds=None`, it lifts the outer ones."""

    __slots__ = ("_clock", "_due", "has_ended", "is_enforced", "on_end", "outer")

    def __init__(self, seconds: float | None, clock: Clock, *, is_enforced: bool = False) -> None:
        self._clock = clock
        self.is_enforced = is_enforced  # by a cancel scope
        self._due = None if seconds is None else clock() + seconds
        self.has_ended = False
        self.on_end: set[Callable[[], None]] = set()
        outer = limits.get()
        self.outer = outer and _innermost(outer)
        limits.set(self)

    def end(self) -> None:
        self.has_ended = True
        limits.set(_innermost(limits.get()))
        while self.on_end:
            self.on_end.pop()()

    def in_force(self) -> Iterator["Limit"]:
        """This limit and those around it, as far as they still apply."""
        limit = _innermost(self)
        while limit is not None and limit._due is not None:
            yield limit
            limit = _innermost(limit.outer)

    def has_fired(self) -> bool:
        """Whether a cancel scope has enforced a limit, so that what still runs is cleanup."""
        return any(each.is_enforced and each.time_left() <= 0 for each in self.in_force())

    def time_left(self) -> float:
        """The seconds until the earliest limit in force, which may be negative."""
        own = math.inf
        if not self.has_ended:
            if self._due is None:
                return own
            own = self._due - self._clock()
        return own if self.outer is None else min(own, self.outer.time_left())


def _innermost(limit: Limit | None) -> Limit | None:
    while limit is not None and limit.has_ended:
        limit = limit.outer
    return limit


limits: ContextVar[Limit | None] = ContextVar("bide.limits", default=None)


def seconds_left() -> float:
    limit = limits.get()
    return math.inf if limit is None else limit.time_left()


def time_left() -> float | None:
    """Return the seconds until the earliest deadline or policy's timeout, or `None` without one."""
    left = seconds_left()
    return None if left == math.inf else max(0.0, left)


class _Deadline:
    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds

    def __enter__(self) -> None:
        self._limit = Limit(self._seconds, current_clock())

    def __exit__(self, *exc_info: object) -> None:
        self._limit.end()


def deadline(seconds: Duration | None) -> _Deadline:
    """In a `with` block, bound every policy, guard and bide client to `seconds` from now.

    The earliest limit wins, and zero or less has already passed. `None` lifts the limits outside.
    It cancels nothing but the attempts of policies.
    """
    return _Deadline(None if seconds is None else seconds_until("seconds", seconds))


def seconds_until(name: str, deadline: Duration) -> float:
    """Check a deadline, which unlike other durations may be negative or infinite."""
    if isinstance(deadline, timedelta):
        deadline = deadline.total_seconds()
    if isinstance(deadline, int | float) and (deadline < 0 or deadline > _FOR_EVER):
        return 0.0 if deadline < 0 else math.inf
    return duration(name, deadline)


class Batch(Protocol):
    """One run of `bide.map`, as the policies beneath it see it."""

    max_wait: float

    def begin_wait(self, cause: str, name: str | None) -> None:
        """Hear that a call waits for a kind of guard, a "hint" or its "backoff"."""

    def end_wait(self) -> None: ...

    def got_through(self) -> None:
        """Hear that a call which had waited has succeeded, or that one made progress."""


class Request:
    """One inbound request, under the ASGI middleware. Tasks that it started may outlive it.

    It is put in `changes` as it is, since a `Change` would cost more than the cheapest handlers.
    """

    __slots__ = ("is_open", "priority")
    has_ended = False  # as a change: the middleware takes it out itself

    def __init__(self) -> None:
        self.priority: Priority = "normal"
        self.is_open = True

    @property
    def situation(self) -> "Situation":
        return Situation(self.priority, None, self)


class Situation:
    """What is known of the code that makes a call. It is never changed."""

    __slots__ = ("batch", "priority", "request")

    def __init__(self, priority: Priority, batch: Batch | None, request: Request | None) -> None:
        self.priority, self.batch, self.request = priority, batch, request

    @property
    def fallbacks(self) -> tuple[Callable[[RejectedError], bool], ...]:
        """Each says whether a fallback further out has an answer for a rejection."""
        return fallbacks.in_force()

    @property
    def is_serving(self) -> bool:
        return self.request is not None and self.request.is_open


class Change:
    """A `with` block in which the fields of the situation that are given are changed."""

    __slots__ = ("_fields", "_is_inherited", "_outer", "has_ended", "situation")
    has_ended: bool
    situation: Situation

    def __init__(self, priority: Priority | None = None, batch: Batch | None = None) -> None:
        self._fields = priority, batch

    def __enter__(self) -> None:
        outer = self._outer = changes.get()
        # A task keeps the situation that it was started in, even after that block has ended.
        self._is_inherited = outer is not None and outer.has_ended
        self.has_ended = False
        priority, batch = self._fields
        old = _ORDINARY if outer is None else outer.situation
        self.situation = Situation(priority or old.priority, batch or old.batch, old.request)
        changes.set(self)

    def __exit__(self, *exc_info: object) -> None:
        self.has_ended = True
        if changes.get() is self:
            changes.set(self._restored())

    def _restored(self) -> "Change | Request | None":
        outer = self._outer
        if isinstance(outer, Change) and outer.has_ended and not self._is_inherited:
            return outer._restored()
        return outer


changes: ContextVar[Change | Request | None] = ContextVar("bide.situation", default=None)
_ORDINARY = Situation("normal", None, None)


def situation() -> Situation:
    change = changes.get()
    return _ORDINARY if change is None else change.situation


def priority(level: Priority) -> Change:
    """In a `with` block, have local queues serve these calls before those of a lower `level`.

    The levels are `"critical"`, `"normal"` and `"background"`.
    """
    return Change(priority=clean_priority(level))


def clean_priority(level: Any) -> Priority:
    clean: Any = level.strip().lower() if isinstance(level, str) else level
    if clean not in PRIORITIES:
        raise ValueError(f"priority must be 'critical', 'normal' or 'background', not {level!r}")
    return clean  # type: ignore[no-any-return]
