"""The share of calls that is refused at any rate, by a server that has a quota as well.

To each of several clients that share a quota, the others look like such noise too, and clients that
tolerate each other's refusals only draw more. So it takes a deep fall to believe in it.
"""

from collections import deque

_STRETCH, _STRETCHES = 60, 3  # calls, and how many such stretches are looked at
_LEAST_SHARE = 0.03
# What gets through must have fallen to this part of the most that ever did.
_DEEP_FALL = 0.25


class Floor:
    def __init__(self) -> None:
        self.share = 0.0
        self._shares: deque[float] = deque(maxlen=_STRETCHES)
        self._best_rate = 0.0
        self._began: float | None = None  # of the present stretch
        self._calls = self._refusals = 0

    def count(self, now: float, *, is_refused: bool) -> None:
        if self._began is None:
            self._began = now
        self._calls += 1
        self._refusals += is_refused
        if self._calls >= _STRETCH and now > self._began:
            self._shares.append(self._refusals / self._calls)
            self._review((self._calls - self._refusals) / (now - self._began))
            self._began, self._calls, self._refusals = now, 0, 0

    def _review(self, rate: float) -> None:
        """A share that is tolerated is never raised, as tolerating it may be what raised it."""
        shares, self._best_rate = self._shares, max(self._best_rate, rate)
        is_steady = len(shares) == _STRETCHES and min(shares) >= _LEAST_SHARE
        if self.share:
            if max(shares) < self.share / 2:
                self.share = 0.0
        elif is_steady and rate < _DEEP_FALL * self._best_rate:
            self.share = sorted(shares)[_STRETCHES // 2]
