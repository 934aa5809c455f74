"""Calls that overlap share one flight: one call of the function.

An async flight runs in a task of its own, and is cancelled when its last caller leaves. A blocking
one runs on the thread of its first caller. If that caller is interrupted, another starts anew.

A flight has the deadline of its first caller. If that is what made it fail, the callers that have
more time start anew too.
"""

import contextvars
import functools
import math
import os
from collections.abc import Awaitable, Callable, Hashable
from types import TracebackType
from typing import Any, TypeAlias

from .._errors import GAVE_UP, RejectedError, TotalTimeoutError, find_notes
from .._guards.protocol import TIMER_ERROR
from .._runtime import EPSILON, Parker, Runtime, current_clock, park
from .._runtime.context import seconds_left
from .._runtime.job import Job, finish, in_context
from .._runtime.lock import LOCK

Call: TypeAlias = Callable[[], Awaitable[Any]]


class _Flight:
    def __init__(self, place: Hashable) -> None:
        self.place = place
        self.callers = 0
        self.parkers: dict[Parker, None] = {}  # in order of arrival
        self.job: Job | None = None
        self.is_over = self.has_outcome = False
        self.value: Any = None
        self.error: BaseException | None = None
        self.traceback: TracebackType | None = None
        self.time_left = math.inf  # of its deadline, if that made it fail


# The flights that the running code is part of. A function that calls itself must not wait for them.
_enclosing: contextvars.ContextVar[tuple[_Flight, ...]]
_enclosing = contextvars.ContextVar("bide.flights", default=())


class Flights:
    """The flights of one function."""

    def __init__(self) -> None:
        self._flying: dict[Hashable, _Flight] = {}

    async def share(self, runtime: Runtime, key: Hashable, call: Call) -> Any:
        """Give the outcome of the flight for `key`, which is `call()` if there is none yet."""
        # Nobody waits for another loop, which may stop, or for a thread from before a fork.
        place = (runtime.loop() if runtime.is_async else os.getpid(), key)
        while True:
            with LOCK:
                flight = self._flying.get(place) or self._flying.setdefault(place, _Flight(place))
                flight.callers += 1
                is_first = flight.callers == 1
            try:
                if is_first:
                    await self._start(runtime, flight, call)
                elif flight in _enclosing.get():
                    return await call()
                await self._wait(runtime, flight, is_bounded=not is_first)
                if not is_first and seconds_left() > flight.time_left + TIMER_ERROR:
                    continue
                if flight.error is not None:
                    # Each raise lengthens the traceback, so each begins from the original.
                    raise flight.error.with_traceback(flight.traceback)
                if flight.has_outcome:
                    return flight.value
            finally:
                await self._leave(runtime, flight)

    async def _start(self, runtime: Runtime, flight: _Flight, call: Call) -> None:
        fly = functools.partial(self._fly, runtime, flight, call)
        if runtime.is_async:
            context = contextvars.copy_context()
            flight.job = Job(runtime, lambda: in_context(context, fly()))
            flight.job.start()
        else:
            await fly()

    async def _fly(self, runtime: Runtime, flight: _Flight, call: Call) -> None:
        baseline = runtime.baseline()
        token = _enclosing.set((*_enclosing.get(), flight))
        try:
            flight.value = await call()
            flight.has_outcome = True
        except BaseException as error:
            if not runtime.is_async and (
                not isinstance(error, Exception) or runtime.is_interrupted(error, baseline)
            ):
                raise
            flight.error, flight.traceback = error, error.__traceback__
            if _is_for_want_of_time(error):
                flight.time_left = seconds_left()
        finally:
            self._end(flight)
            _enclosing.reset(token)

    async def _wait(self, runtime: Runtime, flight: _Flight, *, is_bounded: bool) -> None:
        while not flight.is_over:
            if (left := seconds_left() if is_bounded else math.inf) <= EPSILON:
                await runtime.checkpoint()
                raise TotalTimeoutError("the deadline passed in the wait for a shared call")
            parker = runtime.parker()
            try:
                with LOCK:
                    flight.parkers[parker] = None
                if not flight.is_over:
                    await park(parker, current_clock(), left, certain=False)
            finally:
                with LOCK:
                    flight.parkers.pop(parker, None)

    def _end(self, flight: _Flight) -> None:
        with LOCK:
            if not flight.is_over:
                flight.is_over = True
                del self._flying[flight.place]
                # If they have to start anew, the newest is likely to have the most time.
                is_final = flight.time_left == math.inf
                for parker in flight.parkers if is_final else reversed(flight.parkers):
                    parker.wake()

    async def _leave(self, runtime: Runtime, flight: _Flight) -> None:
        with LOCK:
            flight.callers -= 1
            if flight.callers:
                return
            job = None if flight.is_over else flight.job
            self._end(flight)
        try:
            if job is not None:
                await finish(runtime, [job])
        finally:
            flight.error = flight.traceback = flight.job = None  # the error's frames lead back here


def _is_for_want_of_time(error: BaseException) -> bool:
    return (
        seconds_left() <= TIMER_ERROR
        or isinstance(error, TotalTimeoutError | RejectedError)  # a queue refuses those in a hurry
        or any("the deadline" in note for note in find_notes(error, GAVE_UP))
    )
