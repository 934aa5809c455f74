"""What the waits of the three guards have in common. They run on real time, as the server does."""

import math
from time import monotonic

from .. import events
from .._guards.base import Guard, OutOfTime
from .._runtime import Parker, Runtime, park
from .._telemetry import report


class Wait:
    """One caller's time at one guard."""

    __slots__ = (
        "_guard",
        "_has_parked",
        "_is_own_limit",
        "_parker",
        "_time_left",
        "began",
        "limit",
        "runtime",
    )

    def __init__(self, guard: Guard, runtime: Runtime, patience: float, max_wait: float) -> None:
        self._guard = guard
        self.runtime = runtime
        self.limit = min(patience, max_wait)
        self._is_own_limit = patience < max_wait
        self.began = monotonic()
        self._time_left = patience if patience > 0 else math.inf  # a hedge only refuses to queue
        self._has_parked = False
        self._parker: Parker | None = None

    def left(self) -> float:
        return max(0.0, self.began + self.limit - monotonic())

    def time_left(self) -> float:
        """Until the caller's deadline, which unlike `max_wait` also bounds a round trip."""
        return self.began + self._time_left - monotonic()

    def refuse_if_too_long(self, seconds: float) -> None:
        """`seconds` is the wait as far as it is known, or infinity if it depends on other calls."""
        left = self.left()
        if left < seconds < math.inf or self.limit <= 0:
            raise self._guard._rejection(seconds)
        if not left:
            raise OutOfTime if self._is_own_limit else self._guard._rejection(seconds)

    def prepare(self) -> None:
        """Make `wake` end the next `park`. Called under the lock, as the state is read."""
        self._parker = self.runtime.parker()

    def wake(self) -> None:
        if self._parker is not None:
            self._parker.wake()

    async def park(self, seconds: float) -> None:
        assert self._parker is not None
        self._has_parked = True
        await park(self._parker, monotonic, min(seconds, self.left()), certain=False)
        if self.runtime.is_cancelled():  # in the same tick as the wake-up
            await self.runtime.checkpoint()

    def report(self) -> None:
        if self._has_parked and report.listeners:
            guard = self._guard
            report.emit(events.Waited(guard.name, guard._kind, monotonic() - self.began))
