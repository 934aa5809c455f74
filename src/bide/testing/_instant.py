"""`instant()`: bide's own waits take no time, and everything else runs as usual."""

import bisect
import contextlib
import itertools
import time
from collections.abc import Iterator

from .._backoff import default_rng
from .._lock import LOCK
from .._runtime import FakeClock, Parker, async_runtime, fake_clocks

# Turns of the event loop that other tasks get to begin their own waits, before time jumps.
_TURNS_TO_SETTLE = 20


class InstantClock(FakeClock):
    """Real time, plus all the waits that were skipped."""

    def __init__(self) -> None:
        super().__init__(lambda: time.monotonic() + self.skipped, self._skip)
        self.skipped = 0.0
        self._sleepers: list[tuple[float, int, Parker]] = []  # earliest first
        self._arrivals = itertools.count()

    def _skip(self, seconds: float) -> None:
        self.skipped += max(0.0, seconds)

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
                    self._skip(due - self())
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


@contextlib.contextmanager
def instant(*, seed: int | None = None) -> Iterator[InstantClock]:
    """Skip bide's own waits (backoff, limiters, an open breaker), moving its clock instead.

    It applies to every task and thread. Real I/O, the program's own sleeps, and timeouts that
    cancel an attempt run in real time. On virtual time it only seeds the jitter.

    Args:
        seed: Makes the jitter the same in every run.

    Yields:
        bide's clock: `skipped` is the seconds skipped so far, and `jump(seconds)` skips more.
    """
    clock, outer, rng_state = InstantClock(), fake_clocks.get(None), default_rng.getstate()
    fake_clocks[None] = clock
    if seed is not None:
        default_rng.seed(seed)
    try:
        yield clock
    finally:
        if seed is not None:
            default_rng.setstate(rng_state)
        if outer is None:
            del fake_clocks[None]
        else:
            fake_clocks[None] = outer
