"""Whether a server is worth asking. All the guards that use one link share this."""

import logging
import math
from collections import deque

from .._runtime import monotonic
from .._runtime.lock import LOCK
from .._telemetry import logs

# While the store is down, one call in this many seconds tries it.
RETRY_INTERVAL = 1.0
# A round trip that was given up on holds a connection, and a thread cannot be cancelled. Past the
# first number of them, try less often. At the second, wait for one to end.
_MANY_OVERDUE, _MOST_OVERDUE = 8, 32
_SLOW_RETRY_INTERVAL = 30.0
# An unset `store_timeout` allows for this many round trips, as opening a connection takes several.
_TRIPS_PER_TIMEOUT = 8
_SHORTEST_TIMEOUT, _FIRST_TIMEOUT, _LONGEST_TIMEOUT = 0.2, 1.0, 2.0


class Health:
    def __init__(self) -> None:
        self.is_down = False
        self.overdue: set[object] = set()  # the workers of those round trips
        # redis-py retries a wrong password for seconds, so that error can come during an "outage".
        self.login_error: BaseException | None = None
        self._tried_at = 0.0
        self._round_trips: deque[float] = deque(maxlen=4)
        self.timeout = _FIRST_TIMEOUT  # for guards without a `store_timeout`

    def took(self, seconds: float) -> None:
        """Hear how long a round trip took. The quickest of the last few shows the distance."""
        if self.timeout == _SHORTEST_TIMEOUT > _TRIPS_PER_TIMEOUT * seconds and self._round_trips:
            return
        with LOCK:
            self._round_trips.append(seconds)
            timeout = _TRIPS_PER_TIMEOUT * min(self._round_trips)
        self.timeout = min(max(timeout, _SHORTEST_TIMEOUT), _LONGEST_TIMEOUT)

    def next_try(self) -> float:
        if not self.is_down:
            return 0.0
        if len(self.overdue) >= _MOST_OVERDUE:
            return math.inf
        is_slow = len(self.overdue) >= _MANY_OVERDUE
        return self._tried_at + (_SLOW_RETRY_INTERVAL if is_slow else RETRY_INTERVAL)

    def may_try(self) -> bool:
        """Whether to ask the store now. In an outage, a yes uses up the turn."""
        if not self.is_down:
            return True
        with LOCK:
            if due := monotonic() >= self.next_try():
                self._tried_at = monotonic()
        return due

    def failed(self, name: str | None, cause: str) -> None:
        with LOCK:
            was_down, self.is_down, self._tried_at = self.is_down, True, monotonic()
            if not self._round_trips:
                self.timeout = _SHORTEST_TIMEOUT
        if not was_down:
            message = "Redis is unavailable (%(error_type)s); on_store_error applies"
            log(logging.WARNING, name, message, error_type=cause)

    def answered(self, name: str | None) -> None:
        with LOCK:
            was_down, self.is_down, self.login_error = self.is_down, False, None
        if was_down:
            log(logging.INFO, name, "Redis is available again")


def log(level: int, name: str | None, message: str, **fields: object) -> None:
    if logs.logger.hasHandlers():  # or logging would print to stderr
        logs.log(level, name, message, **fields)
