"""The sliding-window limiter."""

import math
from collections import deque

from .._args import Duration, duration, number
from .._match import On
from .._runtime import EPSILON
from .._timing.backoff import Backoff
from .base import Ticket
from .limiter import DEFAULT_PENALTY, Limiter


class SlidingWindow(Limiter):
    """Lets a whole quota go at once, yet never more than `limit` in any `per` seconds.

    It remembers each admission for `per` seconds. The other arguments and the methods are those of
    `TokenBucket`, except that a cost above `limit` is a `ValueError`.
    """

    def __init__(
        self,
        limit: float,
        per: Duration,
        *,
        on: On | None = None,
        penalty: Backoff = DEFAULT_PENALTY,
        max_pause: Duration = 120,
        max_wait: Duration | None = None,
        max_waiters: int | None = None,
        name: str | None = None,
    ) -> None:
        self._set_rate(0, limit, duration("per", per, positive=True))
        super().__init__(
            on=on,
            penalty=penalty,
            max_pause=max_pause,
            max_wait=max_wait,
            max_waiters=max_waiters,
            name=name,
        )

    def _restart(self) -> None:
        super()._restart()
        self._admissions: deque[Ticket] = deque()
        self._used = 0.0

    def _check_cost(self, cost: float) -> float:
        return number("cost", cost, most=self._limit)

    def _expire(self, now: float) -> None:
        admissions = self._admissions
        while admissions and admissions[0][0] + self._per - now <= EPSILON:
            expired = admissions.popleft()
            self._used = self._used - expired[1] if admissions else 0.0
            expired.append("expired")

    def _wait(self, now: float, cost: float) -> float:
        self._expire(now)
        # `set_rate` may have lowered the limit below a waiter's cost: it goes in an empty window.
        excess = self._used + min(cost, self._limit) - self._limit
        ready_at = self._paused_until
        for admitted_at, amount, *_ in self._admissions:
            if excess <= EPSILON:
                break
            excess -= amount
            ready_at = max(ready_at, admitted_at + self._per)
        return ready_at - now if ready_at - now > EPSILON else 0.0

    def _take(self, now: float, cost: float) -> Ticket:
        ticket = [now, cost]
        if cost:
            self._admissions.append(ticket)
            self._used += cost
        return ticket

    def _spare(self, now: float) -> float:
        self._expire(now)
        return 0.0 if self._paused_until - now > EPSILON else self._limit - self._used

    def _forecast(self, now: float, cost: float, ahead: float) -> float:
        whole_windows = max(0, math.ceil((ahead + cost) / self._limit) - 1)
        rest = ahead + cost - whole_windows * self._limit
        return whole_windows * self._per + self._wait(now, rest)

    def _adjust(self, now: float, ticket: Ticket, actual: float, *, settling: bool) -> None:
        self._expire(now)
        if actual > ticket[1]:
            self._take(now, actual - ticket[1])
        elif self._admissions and "expired" not in ticket:
            self._used -= ticket[1] - actual
            ticket[1] = actual
            while self._admissions and not self._admissions[-1][1]:
                self._admissions.pop()

    def _set_rate(self, now: float, amount: float, per: float) -> None:
        limit = number("limit", amount, least=1)
        self._limit, self._per, self._rate = limit, per, limit / per

    def _remembers(self, now: float) -> bool:
        return self._spare(now) < self._limit

    def _describe(self) -> str:
        return f"{self._limit:g} in any {self._per:g} s"
