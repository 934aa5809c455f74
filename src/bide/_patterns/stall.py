"""How long a batch has got nothing through. The policies beneath a `map` report to this."""

import math
import threading
from collections.abc import Callable

from .._errors import TotalTimeoutError
from .._timing.hints import read_hint, retry_after

# A quota that is spent for `max_wait`, such as an hourly one, is asked again a little after that.
_QUOTA_MARGIN = 1.1
# The policies wait this much longer than the map, so that their items end unfinished, not failed.
_POLICY_MARGIN = 120.0
# A server that tells this many items in a row to come back too late would tell all the others.
_MOST_REFUSALS = 10

# Waits that follow a failure, and the others, which a healthy batch has too.
_TROUBLE = {
    "backoff": "retrying",
    "hint": "the server said to wait",
    "breaker": "the circuit is open",
}
_PACING = {
    "limiter": "the rate limit is reached",
    "bulkhead": "the bulkhead is full",
    "pool": "no target is ready",
}


class Stall:
    """A stall begins when a policy has to wait, and ends when anything succeeds.

    A slow call is no stall, nor is a queue behind it. So the time runs out only while some call
    waits after a failure, or while all the `running` items wait.
    """

    def __init__(
        self,
        max_wait: float,
        clock: Callable[[], float],
        running: Callable[[], int],
        on_wait: Callable[[], None],
    ) -> None:
        self.max_wait = max_wait * _QUOTA_MARGIN + _POLICY_MARGIN  # as the policies see it
        self.has_begun = False
        self._own_wait, self._clock = max_wait, clock
        self._running, self._on_wait = running, on_wait
        self._since = math.inf
        self._cause, self._name = "", ""
        self._has_failed = False
        self._waiting = self._refusals = 0
        self._lock = threading.Lock()

    def begin_wait(self, cause: str, name: str | None) -> None:
        with self._lock:
            self._waiting += 1
        self._since = min(self._since, self._clock())
        self._cause, self._name = cause, "" if name is None else f"{name!r}: "
        self._has_failed |= cause in _TROUBLE
        self.has_begun = True
        self._on_wait()

    def end_wait(self) -> None:
        with self._lock:
            self._waiting -= 1

    def got_through(self) -> None:
        self.has_begun = self._waiting > 0
        self._since = self._clock() if self.has_begun else math.inf
        self._has_failed, self._refusals = False, 0

    def hear_failure(self, error: Exception) -> TotalTimeoutError | None:
        """Return the error to stop with, if waiting for `max_wait` is known to be of no use."""
        hint = read_hint(retry_after, error)
        if hint is None or hint <= self.max_wait:
            return None
        self.has_begun = True
        self._refusals += 1
        if self._refusals < _MOST_REFUSALS:
            return None
        hopeless = TotalTimeoutError(f"nothing will get through for {hint:.0f} s, beyond max_wait")
        hopeless.__cause__ = error
        return hopeless

    @property
    def reason(self) -> str:
        return self._name + (_TROUBLE | _PACING).get(self._cause, "waiting for a guard")

    def age(self) -> float:
        """The seconds that the stall has lasted, or 0 if there is none."""
        return max(0.0, self._clock() - self._since) if self._is_stuck() else 0.0

    def time_left(self) -> float:
        if not self._is_stuck():
            return math.inf
        margin = _QUOTA_MARGIN if self._cause in ("hint", "limiter", "pool") else 1
        return self._since + self._own_wait * margin - self._clock()

    def timed_out(self) -> TotalTimeoutError:
        problem = f"nothing got through for {self._own_wait:g} s (max_wait)"
        return TotalTimeoutError(f"{problem}: {self.reason}")

    def _is_stuck(self) -> bool:
        return self._waiting > 0 and (self._has_failed or self._waiting >= self._running())
