"""Putting one task or thread to sleep, and waking it from anywhere."""

import asyncio
import contextlib
import math
import threading
import time
from asyncio import _get_running_loop, current_task
from collections.abc import Awaitable, Iterator

from .clock import Clock, FakeClock, monotonic, trio

# Event loops time in whole milliseconds, and uvloop rounds anything shorter down to a spin.
_SHORTEST_PARK = 0.001
# Far below the most that any platform's timers take. Every caller of `park` loops.
_LONGEST_PARK = 86_400.0


class Parker:
    """One wait of one task or thread. `wake` works from any thread, also before `park`."""

    __slots__ = ()
    blocks = False

    def wake(self) -> None:
        raise NotImplementedError

    def is_woken(self) -> bool:
        raise NotImplementedError

    async def park(self, timeout: float) -> None:
        raise NotImplementedError

    def is_dead(self) -> bool:
        """Whether the waiter can never run again."""
        return False


class Abandoned(KeyboardInterrupt):
    """Ends the waits of a cancelled thread. As a `KeyboardInterrupt`, it is never retried."""


class Abandonment:
    """Cancels one thread: its code runs on, but each of its waits in bide raises `Abandoned`."""

    is_set = False
    parker: Parker | None = None  # the thread's latest wait

    def set(self) -> None:
        self.is_set = True
        if (parker := self.parker) is not None:
            parker.wake()


class _ThisThread(threading.local):
    abandonment: Abandonment | None = None


this_thread = _ThisThread()


def is_abandoned() -> bool:
    return this_thread.abandonment is not None and this_thread.abandonment.is_set


@contextlib.contextmanager
def thread_shield() -> Iterator[None]:
    """Let an abandoned thread wait, as it must to give back what it holds."""
    abandonment, this_thread.abandonment = this_thread.abandonment, None
    try:
        yield
    finally:
        this_thread.abandonment = abandonment


class ThreadParker(Parker):
    """A bare lock, because a `KeyboardInterrupt` can break `threading.Event` halfway."""

    __slots__ = ("_lock", "_woken")
    blocks = True

    def __init__(self) -> None:
        self._woken = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def wake(self) -> None:
        self._woken = True
        with contextlib.suppress(RuntimeError):  # woken twice
            self._lock.release()

    def is_woken(self) -> bool:
        return self._woken

    async def park(self, timeout: float) -> None:
        if this_thread.abandonment is not None:
            this_thread.abandonment.parker = self
        if not (self._woken or is_abandoned()):
            self._lock.acquire(timeout=min(timeout, _LONGEST_PARK))
        if is_abandoned():
            raise Abandoned


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


class AsyncioParker(Parker):
    __slots__ = ("_future",)

    def __init__(self) -> None:
        self._future: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def wake(self) -> None:
        loop = self._future.get_loop()
        # With no task running this may be a signal handler, and the selector needs waking too.
        if _get_running_loop() is loop and current_task(loop) is not None:
            _resolve(self._future)
        else:
            with contextlib.suppress(RuntimeError):  # the loop is closed: see `is_dead`
                loop.call_soon_threadsafe(_resolve, self._future)

    def is_woken(self) -> bool:
        return self._future.done()

    async def park(self, timeout: float) -> None:
        future = self._future
        if timeout == math.inf:
            return await future
        timer = future.get_loop().call_later(timeout, _resolve, future)
        try:
            await future
        finally:
            timer.cancel()

    def is_dead(self) -> bool:
        return self._future.get_loop().is_closed()


class TrioParker(Parker):
    __slots__ = ("_event", "_thread", "_token")

    def __init__(self) -> None:
        self._event = trio().Event()
        self._token = trio().lowlevel.current_trio_token()
        self._thread = threading.get_ident()

    def wake(self) -> None:
        if threading.get_ident() == self._thread and trio().lowlevel.in_trio_task():
            self._event.set()
        else:
            with contextlib.suppress(trio().RunFinishedError):
                self._token.run_sync_soon(self._event.set)

    def is_woken(self) -> bool:
        return bool(self._event.is_set())

    async def park(self, timeout: float) -> None:
        if timeout == math.inf:
            await self._event.wait()
        else:
            with trio().move_on_after(timeout):
                await self._event.wait()


def park(parker: Parker, clock: Clock, timeout: float, *, certain: bool) -> Awaitable[None]:
    """Wait to be woken, for about `timeout` at most.

    `certain` says that only time is awaited, not somebody's work, so that a test may skip it.
    """
    if isinstance(clock, FakeClock):
        return clock.park(parker, timeout, certain)
    if time.monotonic is not monotonic.func and not parker.blocks and timeout < math.inf:
        return _park_on_a_frozen_loop(parker, timeout)
    return parker.park(max(timeout, _SHORTEST_PARK))


async def _park_on_a_frozen_loop(parker: Parker, timeout: float) -> None:
    """A test has replaced the loop's clock, as freezegun does, so its timers may never fire."""
    timer = threading.Timer(min(timeout, _LONGEST_PARK), parker.wake)
    timer.start()
    try:
        await parker.park(math.inf)
    finally:
        timer.cancel()
