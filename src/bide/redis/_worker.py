"""The task or thread that makes a link's round trips, and the watchdog that times them.

Only the round trip that is out is timed. So a silent server is an outage, and a long queue in front
of a healthy one is not.
"""

import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import anyio

from .._runtime import Parker, Runtime, monotonic, park
from .._runtime.lock import LOCK

if TYPE_CHECKING:
    from ._channel import Batch

# The timeout is counted in slices. One that ends late shows that this process was too busy to
# read a reply, and counts for only a part of its length.
_SLICES = 4
_LATE_SLICE_WEIGHT = 0.25
# An async round trip that was given up on runs this much longer, as a client may take several
# seconds to report a wrong password.
_CANCEL_AFTER = 20.0


class Worker:
    def __init__(self, runtime: Runtime, loop: object) -> None:
        self.runtime, self.loop = runtime, loop
        self.trip: list[Batch] = []  # the round trip that is out
        self.sent_at = math.inf  # of that one; infinity while idle
        self.idle: Parker | None = None
        self.is_dismissed = False
        self.watched_timeout = math.inf  # infinity while there is no watchdog
        self.tasks: dict[str, object] = {}  # asyncio keeps only weak references to them
        self._watchdog: Parker | None = None
        self._scope: anyio.CancelScope | None = None

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """Around all of its work."""
        self._scope = anyio.CancelScope() if self.runtime.is_async else None
        return self._scope or contextlib.nullcontext()

    def wake(self) -> None:
        if self.idle is not None:
            self.idle.wake()
            self.idle = None

    def dismiss(self) -> None:
        self.is_dismissed = True
        self.wake()
        self.shorten_timeout(0)

    def shorten_timeout(self, timeout: float) -> None:
        if self._watchdog is not None and timeout < self.watched_timeout:
            self._watchdog.wake()

    async def watch(self, current_timeout: Callable[[], float]) -> bool:
        """Return True when a round trip is overdue, or False when there is none left to time."""
        silence, watched = 0.0, math.inf
        while True:
            with LOCK:
                timeout = self.watched_timeout = current_timeout()
                if self.is_dismissed or math.inf in (self.sent_at, timeout):
                    self.watched_timeout, self._watchdog = math.inf, None
                    return False
                if silence >= timeout and self.sent_at == watched:
                    break
                began, parker = monotonic(), self.runtime.parker()
                self._watchdog = parker
            step = timeout / _SLICES
            await park(parker, monotonic, min(step, timeout - silence), certain=False)
            if self.sent_at != watched:
                silence, watched = 0.0, self.sent_at
            now = monotonic()
            weight = _LATE_SLICE_WEIGHT if now - began > 2 * step else 1
            silence += weight * min(step, max(0.0, now - max(began, watched)))
        if self._scope is not None:
            self._scope.deadline = anyio.current_time() + _CANCEL_AFTER
        return True
