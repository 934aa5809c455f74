"""How a circuit breaker keeps count of its calls."""

import math
from collections import deque

from .._timing.rolling import RollingSum


class Period:
    """The results in one stretch of one state.

    Its window is the last `window` seconds, or if that is infinite, the last `window_calls`.
    """

    __slots__ = ("_failed_at", "_seconds", "_size", "_timed", "failures", "streak", "successes")

    def __init__(self, window_calls: int, window: float) -> None:
        self._size, self._seconds = window_calls, window
        self.clear()

    def clear(self) -> None:
        self.successes = self.failures = self.streak = 0
        self._failed_at: deque[int] = deque()  # the ordinals of the failed calls in the window
        seconds = self._seconds
        self._timed = (RollingSum(seconds), RollingSum(seconds)) if seconds < math.inf else None

    def record(self, now: float, *, failed: bool) -> None:
        self.failures += failed
        self.successes += not failed
        self.streak = self.streak + 1 if failed else 0
        if self._timed:
            self._timed[0].add(now, 1)
            self._timed[1].add(now, failed)
        elif failed:
            self._failed_at.append(self.successes + self.failures)

    def window(self, now: float) -> tuple[int, int]:
        """The calls in the window, and the failures among them."""
        if self._timed:
            return round(self._timed[0].add(now)), round(self._timed[1].add(now))
        calls = self.successes + self.failures
        while self._failed_at and self._failed_at[0] <= calls - self._size:
            self._failed_at.popleft()
        return min(calls, self._size), len(self._failed_at)

    def is_clean(self) -> bool:
        """Whether a success needs only to be added to `successes`."""
        return not (self._failed_at or self.streak or self._timed)


class Permit:
    """A call that the circuit admitted. `period` is None if its result is not to count."""

    __slots__ = (
        "began",
        "concurrency",
        "is_answered",
        "is_blocking",
        "is_costly",
        "period",
        "serial",
        "thread",
    )

    def __init__(self, period: Period | None, began: float, thread: int = 0) -> None:
        self.period = period
        self.began = began
        self.thread = thread
        self.serial = 0
        self.concurrency = 0  # the timed calls in flight, with this one
        self.is_answered = False  # whether its success has been counted, though it may yet fail
        # For a probe: whether it holds a thread, and whether it uses one of a call's last attempts.
        self.is_blocking = self.is_costly = False

    @property
    def is_timed(self) -> bool:
        return self.concurrency > 0


class Pass:
    """The shared ticket of a fast and healthy stream of calls, which need no lock and no clock.

    A caller may take one of the `spare` places, and its success gives the place back. Without one,
    the call is timed. So calls are timed as soon as they pile up, and now and then otherwise.

    Without the GIL two additions may count as one, which is harmless while nothing fails.
    """

    __slots__ = ("_counted", "_rounds", "is_valid", "left", "period", "places", "serial", "spare")

    _ROUND = 250  # successes are counted down from this, as small numbers need no allocation
    _ROUNDS_PER_SAMPLE = 4

    def __init__(self, period: Period | None, serial: int) -> None:
        self.period, self.serial = period, serial
        self.is_valid = period is not None
        self.spare = self.places = self.left = self._rounds = self._counted = 0

    @property
    def in_flight(self) -> int:
        return max(0, self.places - self.spare)

    def succeed(self) -> bool:
        """Count a success, or return False if the circuit must hear of it.

        While `left` is above 0, a caller may take one from it and add it to `spare` itself.
        """
        if self.left <= 0:
            if not self.is_valid:
                return False
            self._rounds += 1
            self.left = self._ROUND
            if not self._rounds % self._ROUNDS_PER_SAMPLE:
                self.places, self.spare = self.in_flight - 1, -1
        self.left -= 1
        self.spare += 1
        return True

    # The rest needs the lock.

    def add_place(self) -> None:
        if self.spare <= 0:
            self.places += 1
            self.spare += 1

    def take_successes(self) -> int:
        """The successes that the circuit has not yet heard of."""
        counted, self._counted = self._counted, self._rounds * self._ROUND - self.left
        return max(0, self._counted - counted)

    def revoke(self) -> None:
        self.is_valid, self.spare, self.places, self.left = False, 0, 0, 0
