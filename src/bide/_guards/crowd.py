"""Telling a service's callers, who keep coming, from a batch's workers, who wait. No I/O."""

import math

# A line that has stood for this many seconds is watched for growth.
_STANDING = 5.0
_GROWTH = 1.1
# So few callers grow too slowly to show it within that time, so their baseline stays.
_FEW = 10
# A service's caller has most likely given up after this many seconds.
_OVERDUE = 8.0
# The waiters that a growing crowd may have. Beyond them, the one that came first is refused.
MOST_WAITERS = 10_000


class Crowd:
    """Serving a growing crowd in order of arrival would serve only those who have given up."""

    def __init__(self) -> None:
        self.is_growing = False
        self._since = self._joined_at = -math.inf
        self._gap = 1.0  # between new calls, on average
        self._peaks = (0, 0)  # of the callers, and of the new calls that wait
        self._baseline: tuple[int, int] | None = None  # the peaks when they were last noted
        self._noted_at = -math.inf

    def begin(self, since: float) -> None:
        """Hear that a line forms, because of trouble that began at `since`."""
        if since > self._since + 1e-6:
            self.is_growing, self._peaks, self._baseline = False, (0, 0), None
            self._since = self._noted_at = since

    def joined(self, now: float) -> None:
        """Hear of a new call, as against a retry."""
        self._gap += (min(now - self._joined_at, _STANDING) - self._gap) / 8
        self._joined_at = now

    def passes_for(self, now: float, waited: float) -> float:
        """If a waiter is long overdue, for how much longer new calls can be expected to come."""
        if not self.is_growing or waited < _OVERDUE:
            return 0.0
        return max(0.0, self._joined_at + min(5 * self._gap, _STANDING) - now)

    def age(self, now: float) -> float:
        """For how long the trouble has lasted."""
        return now - self._since

    def count(self, now: float, callers: int, first_attempts: int) -> None:
        """Hear, as somebody joins the line, how many calls there are and how many new ones wait.

        Either number can grow in a batch too, but only at the cost of the other. Both go up
        and down if workers do other things between calls, so they are compared with their peaks.
        """
        self._peaks = max(callers, self._peaks[0]), max(first_attempts, self._peaks[1])
        if self._baseline is not None:
            pairs = zip((callers, first_attempts), self._baseline, strict=True)
            self.is_growing |= all(count > _GROWTH * before + 1 for count, before in pairs)
        if now - self._noted_at >= _STANDING and (self._baseline is None or callers > _FEW):
            self._baseline, self._noted_at = self._peaks, now
