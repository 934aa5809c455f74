"""`delays()`: the iterator of backoff delays, for reconnect and polling loops."""

import contextlib
import functools
import math
import sys
from collections.abc import Iterator
from typing import Self

from .. import events
from .._args import Duration, count_limit, duration, label, time_limit
from .._errors import TotalTimeoutError
from .._runtime import EPSILON, Clock, Runtime, async_runtime, current_clock, run_blocking
from .._runtime.context import limit_for, seconds_left
from .._runtime.frames import runtime_of_loop
from .._runtime.stopping import Stop, Stopped, check_stop, unless_stopped, watching
from .._telemetry import report
from .._timing.backoff import DEFAULT_BACKOFF, Backoff, schedule
from .._timing.scheduler import Scheduler

# Unlike an attempt, a step needs no time of its own, so a sleep may end on the deadline.
_DEADLINE_GRACE = 1e-6


class Delays:
    """What `delays()` returns. One loop iterates it, with `async for` or `for`."""

    def __init__(
        self,
        backoff: Backoff,
        attempts: int | None,
        total_timeout: Duration | None,
        reset_after: Duration | None,
        stop: Stop | None,
        name: str | None,
    ) -> None:
        self._stop, self._name = check_stop(stop), label(name)
        self._backoff = schedule("backoff", backoff, reusable=reset_after is not None)
        self._attempts = count_limit("attempts", attempts)
        self._total_timeout = time_limit("total_timeout", total_timeout, positive=True)
        self._reset_after = time_limit("reset_after", reset_after, positive=True)
        self._scheduler: Scheduler | None = None
        self._steps = 0
        self._stepped_at = math.inf
        self._hint: float | None = None
        self._ended = self._resetting = False

    def reset(self) -> None:
        """Restart the schedule, the count and the time. The next step sleeps the first delay.

        The time counts from that step, so a connection may last longer than `total_timeout`.
        """
        if isinstance(self._backoff, Iterator):
            raise TypeError(f"reset() cannot restart the one-shot {self._backoff!r}: pass a list")
        self._resetting = self._scheduler is not None

    def hint(self, seconds: Duration | None) -> None:
        """Make the next sleep last at least `seconds`. `None` changes nothing."""
        if seconds is not None:
            self._hint = max(self._hint or 0.0, duration("seconds", seconds))

    def _start(self, now: float) -> None:
        deadline = now + self._total_timeout + _DEADLINE_GRACE
        self._scheduler = Scheduler(self._backoff, self._attempts, deadline)
        self._steps = 0
        self._ended = self._resetting = False

    def _is_stopped(self) -> bool:
        return self._stop is not None and self._stop.is_set()

    async def _step(self, runtime: Runtime) -> float | None:
        if self._is_stopped():
            return None
        clock = current_clock()
        now = clock()
        if self._resetting or (not self._ended and now - self._stepped_at >= self._reset_after):
            self._start(now)
        delay = 0.0
        if self._scheduler is not None:
            decision = self._scheduler.decide(now, self._steps, self._hint, spread_hint=False)
            if self._ended or isinstance(decision, str):
                self._ended = True
                return None
            delay, cause = decision
            if report.is_heard():
                report.emit(events.DelayScheduled(self._name, self._steps, delay, cause))
        sleep = functools.partial(_sleep, watching(self._stop, runtime), clock, now + delay)
        with contextlib.suppress(Stopped):
            await (sleep() if self._stop is None else unless_stopped(self._stop, runtime, sleep))
        if self._is_stopped():
            return None
        if self._scheduler is None:
            self._start(now)
        else:
            self._hint = None
        self._steps += 1
        self._stepped_at = clock()
        return delay

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> float:
        if (delay := await self._step(async_runtime())) is None:
            raise StopAsyncIteration
        return delay

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> float:
        if (delay := run_blocking(self._step(runtime_of_loop(sys._getframe(1))))) is None:
            raise StopIteration
        return delay

    def __repr__(self) -> str:
        return f"<delays of {self._backoff!r}, at step {self._steps}>"


async def _sleep(runtime: Runtime, clock: Clock, due: float) -> None:
    """A deadline raises, since the code after an endless loop does not expect it to end."""
    if limit_for(runtime.is_async) is None:
        return await runtime.sleep_until(clock, due)
    while True:  # a deadline may end with its block while this task sleeps
        await runtime.sleep_until(clock, min(due, clock() + seconds_left()))
        if seconds_left() <= EPSILON:
            raise TotalTimeoutError("the deadline passed in a loop over delays()")
        if due - clock() <= EPSILON:
            return


def delays(
    backoff: Backoff = DEFAULT_BACKOFF,
    *,
    attempts: int | None = None,
    total_timeout: Duration | None = None,
    reset_after: Duration | None = None,
    stop: Stop | None = None,
    name: str | None = None,
) -> Delays:
    """Iterate with backoff. The first step yields 0.0 at once; later ones sleep, then yield that.

    When a `bide.deadline` passes, it raises `TotalTimeoutError`.

    Args:
        backoff: A schedule, or any iterable of seconds. The loop ends when it does.
        attempts: The most steps to make.
        total_timeout: End rather than sleep past this long after the first step.
        reset_after: Reset when one pass of the loop's body has lasted this long.
        stop: An event. Once it is set, the loop ends, also in the midst of a sleep.
        name: The name in events.
    """
    return Delays(backoff, attempts, total_timeout, reset_after, stop, name)
