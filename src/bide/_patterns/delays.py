"""`delays()`: the iterator of backoff delays, for reconnect and polling loops."""

import math
import sys
from collections.abc import Iterator
from typing import Self

from .._args import Duration, count_limit, duration, time_limit
from .._runtime import Runtime, async_runtime, current_clock, run_blocking
from .._runtime.frames import runtime_of_loop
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
    ) -> None:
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

    async def _step(self, runtime: Runtime) -> float | None:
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
            delay = decision[0]
        await runtime.sleep_until(clock, now + delay)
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


def delays(
    backoff: Backoff = DEFAULT_BACKOFF,
    *,
    attempts: int | None = None,
    total_timeout: Duration | None = None,
    reset_after: Duration | None = None,
) -> Delays:
    """Iterate with backoff. The first step yields 0.0 at once; later ones sleep, then yield that.

    Args:
        backoff: A schedule, or any iterable of seconds. The loop ends when it does.
        attempts: The most steps to make.
        total_timeout: End rather than sleep past this long after the first step.
        reset_after: Reset when one pass of the loop's body has lasted this long.
    """
    return Delays(backoff, attempts, total_timeout, reset_after)
