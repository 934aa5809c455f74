"""The sliding-window limiter."""

import math
from bisect import bisect_left
from operator import itemgetter

from .._args import UNSET, Duration, Unset, duration, number
from .._match import On
from .._runtime import EPSILON
from .._timing.backoff import Backoff
from .limiter import DEFAULT_PENALTY, Limiter, LimiterGate, Pacer
from .protocol import Ticket

_running_total = itemgetter(2)


class Window(Pacer):
    """A ticket's third item is the total of all costs up to it, before any refund."""

    def __init__(
        self, limit: float, per: Duration, penalty: Backoff, max_pause: Duration | Unset
    ) -> None:
        self.set_rate(0, limit, duration("per", per, positive=True))
        super().__init__(penalty, max_pause)

    def restart(self) -> None:
        super().restart()
        self._admissions: list[Ticket] = []
        self._oldest = 0  # those before it have expired, and are removed many at a time
        self._used = self._total = self._expired_total = 0.0

    def check_cost(self, cost: float) -> float:
        return number("cost", cost, most=self._limit)

    def _expire(self, now: float) -> None:
        admissions, index = self._admissions, self._oldest
        while index < len(admissions) and admissions[index][0] + self._per - now <= EPSILON:
            self._used -= admissions[index][1]
            self._expired_total = admissions[index][2]
            admissions[index].append("expired")
            index += 1
        if index > len(admissions) // 2:
            del admissions[:index]
            index, self._used = 0, self._used if admissions else 0.0
        self._oldest = index

    def delay(self, now: float, cost: float) -> float:
        self._expire(now)
        # `set_rate` may have lowered the limit below a waiter's cost: it goes in an empty window.
        excess = self._used + min(cost, self._limit) - self._limit
        ready_at, index = self.paused_until, self._oldest
        while excess > EPSILON and index < len(self._admissions):
            admitted_at, amount, *_ = self._admissions[index]
            excess, index = excess - amount, index + 1
            ready_at = max(ready_at, admitted_at + self._per)
        return ready_at - now if ready_at - now > EPSILON else 0.0

    def debit(self, now: float, cost: float) -> Ticket:
        self._total += cost
        ticket = [now, cost, self._total]
        if cost:
            self._admissions.append(ticket)
            self._used += cost
        return ticket

    def available(self, now: float) -> float:
        self._expire(now)
        return 0.0 if self.paused_until - now > EPSILON else self._limit - self._used

    def forecast(self, now: float, cost: float, ahead: float) -> float:
        if not ahead:
            return self.delay(now, cost)
        whole_windows = max(0, math.ceil((ahead + cost) / self._limit) - 1)
        wait = self.delay(now, 0)
        excess = self._used + ahead + cost - (whole_windows + 1) * self._limit - EPSILON
        if excess > 0 and self._admissions:
            # Refunds are left out of this search, which can only make the forecast too short.
            last, total = len(self._admissions) - 1, self._expired_total + excess
            index = bisect_left(self._admissions, total, self._oldest, last, key=_running_total)
            wait = max(wait, self._admissions[index][0] + self._per - now)
        return whole_windows * self._per + wait

    def adjust(self, now: float, ticket: Ticket, actual: float, *, settling: bool) -> None:
        self._expire(now)
        if actual > ticket[1]:
            self.debit(now, actual - ticket[1])
        elif self._admissions and "expired" not in ticket:
            self._used -= ticket[1] - actual
            ticket[1] = actual
            while len(self._admissions) > self._oldest and not self._admissions[-1][1]:
                self._admissions.pop()

    def set_rate(self, now: float, amount: float, per: float) -> None:
        limit = number("limit", amount, least=1)
        self._limit, self._per, self.rate = limit, per, limit / per

    def remembers(self, now: float) -> bool:
        return self.available(now) < self._limit

    def describe(self) -> str:
        return f"{self._limit:g} in any {self._per:g} s"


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
        max_pause: Duration | Unset = UNSET,
        max_wait: Duration | None = None,
        max_waiters: int | None = None,
        name: str | None = None,
    ) -> None:
        window = Window(limit, per, penalty, max_pause)
        super().__init__(LimiterGate(window, on, name, max_wait, max_waiters))
