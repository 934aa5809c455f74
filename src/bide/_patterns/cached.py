"""`cached`: one call for those that overlap, and its last result when a later one fails."""

import functools
import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from .. import events
from .._args import Duration, count, duration, time_limit
from .._callables import AnyFunction, callback, decorate, name_of, refuse_unfinished
from .._errors import MisuseError, RejectedError
from .._match import Matcher, On, matcher, matches
from .._runtime import (
    BLOCKING,
    Clock,
    Runtime,
    async_runtime,
    current_clock,
    fallbacks,
    run_blocking,
)
from .._runtime.lock import LOCK
from .._telemetry import report
from .call_key import CallKeys
from .flights import Flights

F = TypeVar("F", bound=Callable[..., Any])
Args = tuple[Any, ...]


class _Entry(NamedTuple):
    value: Any
    stored_at: float
    clock: Clock
    # Gives a method's object, whose `id` is in the key and may since have passed to another.
    owner: Callable[[], object] | None


class _Cache:
    """The results of one function, the least recently used first."""

    def __init__(
        self,
        fn: AnyFunction,
        *,
        on: Matcher,
        fresh_for: float,
        stale_for: float,
        key: Callable[..., Hashable] | None,
        max_keys: int,
    ) -> None:
        self.keys = CallKeys(fn, key)
        self._fn, self._on, self._max_keys = fn, on, max_keys
        self._fresh_for, self._kept_for = fresh_for, fresh_for + stale_for
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._flights = Flights()

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts afresh, as it may be in another process."""
        return vars(self) | {"_entries": OrderedDict(), "_flights": Flights()}

    def fresh(self, key: Hashable, args: Args) -> _Entry | None:
        return self._find(key, args, self._fresh_for) if self._fresh_for else None

    async def fetch(self, runtime: Runtime, key: Hashable, args: Args, kwargs: Any) -> Any:
        baseline = runtime.baseline()
        try:
            call = functools.partial(self._call, runtime, key, args, kwargs)
            return await self._flights.share(runtime, key, call)
        except Exception as error:
            if isinstance(error, MisuseError) or runtime.is_interrupted(error, baseline):
                raise
            entry = self._find(key, args, self._kept_for)
            if entry is None or not matches(self._on, error):
                raise
            if report.listeners:
                report.emit(events.FallbackUsed(name_of(self._fn), error))
            return entry.value

    async def _call(self, runtime: Runtime, key: Hashable, args: Args, kwargs: Any) -> Any:
        if (entry := self.fresh(key, args)) is not None:  # another thread's flight has just ended
            return entry.value
        mark = fallbacks.enter((lambda _: self._find(key, args, self._kept_for),))
        try:
            value = self._fn(*args, **kwargs)
            if runtime.is_async:
                value = await value
            else:
                refuse_unfinished(self._fn, value)
        finally:
            fallbacks.leave(mark)
        if self._kept_for:
            self._store(key, args, value)
        return value

    def _find(self, key: Hashable, args: Args, max_age: float) -> _Entry | None:
        with LOCK:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
        clock = current_clock()
        if entry.clock is not clock or clock() - entry.stored_at >= max_age:
            return None
        return entry if entry.owner is None or entry.owner() is args[0] else None

    def _store(self, key: Hashable, args: Args, value: Any) -> None:
        clock = current_clock()
        owner = _reference(args[0]) if self.keys.is_method and args else None
        entry, entries = _Entry(value, clock(), clock, owner), self._entries
        with LOCK:
            entries[key] = entry
            entries.move_to_end(key)
            while len(entries) > self._max_keys or (
                entry.stored_at - next(iter(entries.values())).stored_at > self._kept_for
            ):
                entries.popitem(last=False)


def _reference(owner: object) -> Callable[[], object]:
    try:
        return weakref.ref(owner)
    except TypeError:  # it has __slots__
        return lambda: owner


def cached(
    *,
    on: On,
    fresh_for: Duration = 0,
    stale_for: Duration | None,
    key: Callable[..., Hashable] | None = None,
    max_keys: int = 10_000,
) -> Callable[[F], F]:
    """Decorate a read, so that calls with equal arguments share one call and its result.

    Args:
        on: The errors that a stale result stands in for. It also does for any `RejectedError`.
        fresh_for: How long a result is returned without a call. Calls that overlap always share.
        stale_for: How long after that it may stand in for an error. `None` is for ever.
        key: Takes the call's arguments, and returns what makes calls equal.
        max_keys: The most results to keep. The least recently used goes first.
    """
    new_cache = functools.partial(
        _Cache,
        on=(RejectedError, *matcher(on)),
        fresh_for=math.inf if fresh_for == math.inf else duration("fresh_for", fresh_for),
        stale_for=time_limit("stale_for", stale_for),
        key=None if key is None else callback("key", key),
        max_keys=count("max_keys", max_keys),
    )

    def wrap_async(fn: AnyFunction) -> AnyFunction:
        cache = new_cache(fn)

        async def with_cache(*args: Any, **kwargs: Any) -> Any:
            key = cache.keys.make(args, kwargs)
            if (entry := cache.fresh(key, args)) is not None:
                return entry.value
            return await cache.fetch(async_runtime(), key, args, kwargs)

        return with_cache

    def wrap_blocking(fn: AnyFunction) -> AnyFunction:
        cache = new_cache(fn)

        def with_cache(*args: Any, **kwargs: Any) -> Any:
            key = cache.keys.make(args, kwargs)
            if (entry := cache.fresh(key, args)) is not None:
                return entry.value
            return run_blocking(cache.fetch(BLOCKING, key, args, kwargs))

        return with_cache

    return lambda fn: decorate(fn, wrap_async, wrap_blocking)
