"""Whether a server is worth asking. All the guards that use one link share this."""

import logging

from .._runtime import monotonic
from .._runtime.lock import LOCK
from .._telemetry import report

# While the store is down, one call in this many seconds tries it.
RETRY_INTERVAL = 1.0
# A round trip that was given up on runs until the client ends it. Past this many, try less often.
_MOST_OVERDUE = 8
_SLOW_RETRY_INTERVAL = 30.0


class Health:
    def __init__(self) -> None:
        self.is_down = False
        self.overdue: set[object] = set()  # the workers of those round trips
        # redis-py retries a wrong password for seconds, so that error can come during an "outage".
        self.login_error: BaseException | None = None
        self._tried_at = 0.0

    def next_try(self) -> float:
        if not self.is_down:
            return 0.0
        is_slow = len(self.overdue) >= _MOST_OVERDUE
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
        if not was_down:
            message = "Redis is unavailable (%(error_type)s); on_store_error applies"
            log(logging.WARNING, name, message, error_type=cause)

    def answered(self, name: str | None) -> None:
        with LOCK:
            was_down, self.is_down, self.login_error = self.is_down, False, None
        if was_down:
            log(logging.INFO, name, "Redis is available again")


def log(level: int, name: str | None, message: str, **fields: object) -> None:
    if report.logger.hasHandlers():  # or logging would print to stderr
        report.log(level, name, message, **fields)
