"""How a circuit breaker keeps count of its calls."""

import math
from collections import deque

from .._runtime import EPSILON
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

    __slots__ = ("began", "concurrency", "is_answered", "period", "serial", "thread")

    def __init__(self, period: Period | None, began: float, thread: int = 0) -> None:
        self.period = period
        self.began = began
        self.thread = thread
        self.serial = 0
        self.concurrency = 0  # the timed calls in flight, with this one
        self.is_answered = False  # whether its success has been counted, though it may yet fail

    @property
    def is_timed(self) -> bool:
        return self.concurrency > 0


class Sampler:
    """Numbers the calls, and lets most of a fast and healthy stream pass with no lock or clock.

    A call is timed if none has been for a millisecond, or if calls pile up. The breaker admits and
    counts the others itself, since a method call would double their cost:

    - It may take the next `serial` as a ticket, up to `untimed_until`, while no more than `backlog`
      calls lack a success.
    - The success of a ticket above `clean_after` needs only to be added to `successes`.

    Without the GIL two additions may count as one, which is harmless while nothing fails.
    """

    __slots__ = (
        "_taken",
        "_timed_serial",
        "backlog",
        "clean_after",
        "is_skipping",
        "serial",
        "successes",
        "timed_at",
        "untimed_until",
    )

    _INTERVAL = 0.001
    _MOST_UNTIMED = 511

    def __init__(self) -> None:
        self.serial = self._timed_serial = self.successes = self._taken = self.backlog = 0
        self.timed_at = -math.inf
        self.stop()

    def admit_timed(self, now: float, *, may_skip: bool) -> int:
        serial = self.serial = self.serial + 1
        if may_skip:
            calls, seconds = serial - self._timed_serial, max(now - self.timed_at, EPSILON)
            untimed = min(calls * self._INTERVAL / seconds, 2 * calls, self._MOST_UNTIMED)
            self.untimed_until, self.backlog = serial + int(untimed), serial - self.successes
            self.is_skipping = True
        self.timed_at, self._timed_serial = now, serial
        return serial

    def note_success(self) -> None:
        """Note a success that the circuit has heard of."""
        self.successes += 1
        self._taken += 1

    def take_successes(self) -> int:
        """The successes that the circuit has not yet heard of."""
        taken, self._taken = self._taken, self.successes
        return max(0, self._taken - taken)

    def stop(self) -> None:
        self.is_skipping, self.untimed_until, self.clean_after = False, 0, math.inf
