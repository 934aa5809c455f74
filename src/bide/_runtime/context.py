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

    __slots__ = ("_clock", "_due", "_is_cleanup", "has_ended", "is_enforced", "on_end", "outer")

    def __init__(self, seconds: float | None, clock: Clock, *, is_enforced: bool = False) -> None:
        self._clock = clock
        self.is_enforced = is_enforced  # by a cancel scope
        self._due = None if seconds is None else clock() + seconds
        self.has_ended = False
        self.on_end: set[Callable[[], None]] = set()
        self.outer = limits.get()
        # Cleanup after a timeout may set a limit of its own, which then replaces the spent ones.
        self._is_cleanup: bool = self.outer is not None and self.outer.has_fired()
        # Tasks that each start the next inside a limit would otherwise build a chain without end.
        link: Limit | None = self
        while link is not None and link.outer is not None:
            link.outer = outer = _innermost(link.outer)
            link = outer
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
            limit = None if limit._is_cleanup else _innermost(limit.outer)

    def has_fired(self) -> bool:
        """Whether a cancel scope has enforced a limit, so that what still runs is cleanup."""
        return any(each.is_enforced and each.time_left() <= 0 for each in self.in_force())

    def time_left(self) -> float:
        """The seconds until the earliest limit in force, which may be negative."""
        left = math.inf
        limit: Limit | None = self
        while limit is not None:
            if not limit.has_ended:
                if limit._due is None:
                    break
                if (own := limit._due - limit._clock()) < left:
                    left = own
                if limit._is_cleanup:
                    break
            limit = limit.outer
        return left


def _innermost(limit: Limit | None) -> Limit | None:
    while limit is not None and limit.has_ended:
        limit = limit.outer
    return limit


limits: ContextVar[Limit | None] = ContextVar("bide.limits", default=None)


def limit_for(is_async: bool) -> Limit | None:
    """The limit that binds a new call.

    After a timeout has fired, async code is either shielded cleanup or about to be cancelled.
    """
    limit = limits.get()
    return None if limit is not None and is_async and limit.has_fired() else limit


def seconds_left() -> float:
    limit = limits.get()
    return math.inf if limit is None else limit.time_left()


def time_left() -> float | None:
    """Return the seconds until the earliest deadline or policy's timeout, or `None` without one."""
    left = seconds_left()
    return None if left == math.inf else max(0.0, left)


class _Block:
    """A `with` block that may be open many times at once, as a constant that tasks share is."""

    def __init__(self, begin: Callable[[], "Limit | Change"], chain: ContextVar[Any]) -> None:
        self._begin, self._chain = begin, chain
        self._open: dict[Limit | Change, None] = {}

    def __enter__(self) -> None:
        self._open[self._begin()] = None

    def __exit__(self, *exc_info: object) -> None:
        entry = self._chain.get()
        while entry is not None and entry not in self._open:
            entry = entry.outer
        if entry is None:  # it was entered in another task
            entry = self._open.popitem()[0]
        self._open.pop(entry, None)
        entry.end()


def deadline(seconds: Duration | None) -> _Block:
    """In a `with` block, bound every policy, guard and bide client to `seconds` from now.

    The earliest limit wins, and zero or less has already passed. `None` lifts the limits outside.
    It cancels nothing but the attempts of policies.
    """
    clean = None if seconds is None else seconds_until("seconds", seconds)
    return _Block(lambda: Limit(clean, current_clock()), limits)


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
    has_ended, outer = False, None  # as a change, which the middleware takes out itself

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
    """From `__enter__` until `end`, the fields of the situation that are given are changed."""

    __slots__ = ("_fields", "_is_inherited", "_is_pending", "has_ended", "outer", "situation")

    def __init__(self, priority: Priority | None = None, batch: Batch | None = None) -> None:
        self._fields = priority, batch

    def __enter__(self) -> "Change":
        outer, (priority, batch) = changes.get(), self._fields
        self.outer: Change | Request | None = outer
        self.has_ended = self._is_pending = False
        # A task keeps the situation that it was started in, even after that block has ended.
        self._is_inherited: bool = outer is not None and outer.has_ended
        old = _ORDINARY if outer is None else outer.situation
        self.situation: Situation = Situation(
            priority or old.priority, batch or old.batch, old.request
        )
        changes.set(self)
        return self

    def end(self) -> None:
        self.has_ended = True
        if changes.get() is not self:
            self._is_pending = True  # the one inside it is to take this out too
            return
        last = self
        while isinstance(last.outer, Change) and last.outer._is_pending and not last._is_inherited:
            last = last.outer
        changes.set(last.outer)
        self.outer = None


changes: ContextVar[Change | Request | None] = ContextVar("bide.situation", default=None)
_ORDINARY = Situation("normal", None, None)


def situation() -> Situation:
    change = changes.get()
    return _ORDINARY if change is None else change.situation


def priority(level: Priority) -> _Block:
    """In a `with` block, have local queues serve these calls before those of a lower `level`.

    The levels are `"critical"`, `"normal"` and `"background"`.
    """
    clean = clean_priority(level)
    return _Block(lambda: Change(clean).__enter__(), changes)


def clean_priority(level: Any) -> Priority:
    clean: Any = level.strip().lower() if isinstance(level, str) else level
    if clean not in PRIORITIES:
        raise ValueError(f"priority must be 'critical', 'normal' or 'background', not {level!r}")
    return clean  # type: ignore[no-any-return]
