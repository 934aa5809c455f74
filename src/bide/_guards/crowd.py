"""Telling a service's callers, who keep coming, from a batch's workers, who wait. No I/O."""

import math

# A line that has stood for this many seconds is watched for growth.
_STANDING = 5.0
_GROWTH = 1.1
# The waiters that a growing crowd may have. Beyond them, the one that came first is refused.
MOST_WAITERS = 10_000


class Crowd:
    """Serving a growing crowd in order of arrival would serve only those who have given up."""

    def __init__(self) -> None:
        self.is_growing = False
        self._since = -math.inf
        self._counts: tuple[int, int] | None = None

    def begin(self, since: float) -> None:
        """Hear that a line forms, because of trouble that began at `since`."""
        if since > self._since + 1e-6:
            self.is_growing, self._since, self._counts = False, since, None

    def age(self, now: float) -> float:
        """For how long the trouble has lasted."""
        return now - self._since

    def count(self, now: float, callers: int, first_attempts: int) -> None:
        """Hear, as somebody joins the line, how many calls there are and how many new ones wait.

        Either number can grow in a batch too, but only at the cost of the other.
        """
        if self._counts is not None:
            pairs = zip((callers, first_attempts), self._counts, strict=True)
            self.is_growing |= all(count > _GROWTH * before + 1 for count, before in pairs)
        elif now - self._since >= _STANDING:
            self._counts = callers, first_attempts
