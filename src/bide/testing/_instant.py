"""`instant()`: bide's own waits take no time, and everything else runs as usual."""

import bisect
import itertools
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from .._args import Duration, duration
from .._runtime import FakeClock, Parker, async_runtime, fake_clocks
from .._runtime.lock import LOCK
from .._timing.backoff import default_rng

# Turns of the event loop that other tasks get to begin their own waits, before time jumps.
_TURNS_TO_SETTLE = 20


class InstantClock(FakeClock):
    """What `with instant()` gives: real time plus the waits skipped. `jump(seconds)` skips more.

    Attributes:
        skipped: The seconds skipped so far. A wait's few real microseconds are not among them.
    """

    jump: Callable[[Duration], None]

    def __init__(self) -> None:
        super().__init__(lambda: time.monotonic() + self.skipped, self._skip)
        self.skipped = 0.0
        self._sleepers: list[tuple[float, int, Parker]] = []  # earliest first
        self._arrivals = itertools.count()

    def _skip(self, seconds: Duration) -> None:
        seconds = duration("seconds", seconds)
        with LOCK:
            self.skipped += seconds

    async def park(self, parker: Parker, timeout: float, certain: bool) -> None:
        if not certain:
            return await parker.park(timeout)
        due = self() + timeout
        sleeper = (due, next(self._arrivals), parker)
        try:
            with LOCK:
                bisect.insort(self._sleepers, sleeper)
            if parker.blocks:
                time.sleep(0)  # a thread cannot wait for the tasks that it may be blocking
            elif not await self._comes_first(sleeper):
                return await parker.park(timeout)  # until those before it are done
            with LOCK:
                if not parker.is_woken():
                    self._skip(max(0.0, due - self()))
        finally:
            with LOCK:
                was_first = self._sleepers[0] is sleeper
                self._sleepers.remove(sleeper)
                if was_first and self._sleepers:
                    self._sleepers[0][2].wake()

    async def _comes_first(self, sleeper: tuple[float, int, Parker]) -> bool:
        for _ in range(_TURNS_TO_SETTLE):
            if self._sleepers[0] is not sleeper:
                break
            await async_runtime().checkpoint()
        return self._sleepers[0] is sleeper


_active: list[InstantClock] = []  # the newest is in force


class _Instant:
    # Not @contextmanager, whose use as a decorator would silently miss an async function's body.

    def __init__(self, seed: int | None) -> None:
        self._seed = seed

    def __enter__(self) -> InstantClock:
        with LOCK:
            self._clock = fake_clocks[None] = InstantClock()
            _active.append(self._clock)
            self._rng_state = default_rng.getstate()
            if self._seed is not None:
                default_rng.seed(self._seed)
        return self._clock

    def __exit__(self, *exc_info: object) -> None:
        with LOCK:
            if self._seed is not None:
                default_rng.setstate(self._rng_state)
            _active.remove(self._clock)  # blocks in different tasks may end in any order
            if _active:
                fake_clocks[None] = _active[-1]
            else:
                del fake_clocks[None]


def instant(*, seed: int | None = None) -> AbstractContextManager[InstantClock]:
    """In a `with` block, skip bide's own waits (backoff, limiters, an open breaker).

    bide's clock moves instead, for every task and thread. Real I/O, the program's own sleeps, and
    timeouts that cancel an attempt run in real time. On virtual time it only seeds the jitter.

    Args:
        seed: Makes the jitter the same in every run.
    """
    return _Instant(seed)
