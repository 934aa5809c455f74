"""The two ways in which a retry budget keeps its books. No I/O, no lock and no clock."""

import math

from .._runtime import EPSILON
from .._timing.rolling import RollingSum

SUCCESS_EARNS, RETRY_EARNS = 0.5, 2.1


class Earnings:
    """Retries that successes have paid for.

    A retry that succeeds earns more than it cost, so retries pay for themselves while about half
    of them succeed. Savings fade, or a long calm would pay for a long storm.

    A burst of calls fails before any of its retries can earn. So when the balance first runs out,
    the calls already under way keep their retries, and only later calls go without.
    """

    __slots__ = (
        "_balance",
        "_banked",
        "_short_at",
        "_short_since",
        "_updated_at",
        "calls",
        "earned",
        "retries",
    )

    _OPENING_BALANCE = 10.0
    _NEVER_FADES, _FADES_IN = 25.0, 20.0
    # Kept for first retries, which are likelier to succeed than those of a request that is bad.
    _RESERVED = 4
    _SHORTAGE_ENDS_AFTER = 30.0
    # A call that may go on for ever keeps this many retries, and then one in so many seconds.
    _FREE_RETRIES, _FREE_EVERY = 9, 2.0

    def __init__(self) -> None:
        self.calls = self.retries = 0
        self.earned = self._banked = 0.0  # `earned` and `calls` are added to without a lock
        self._balance = self._OPENING_BALANCE
        self.restart()

    def restart(self) -> None:
        """Forget all times, as the clock has changed."""
        self._updated_at: float | None = None
        self._short_since = self._short_at = -math.inf

    def counts(self, now: float) -> tuple[int, int]:
        return self.calls, self.retries

    def balance(self, now: float) -> float:
        income = max(0.0, self.earned - self._banked)
        self._banked += income
        age = 0.0 if self._updated_at is None else (now - self._updated_at) / self._FADES_IN
        self._updated_at = now
        if age > EPSILON:  # the income is taken to have come in evenly
            lost = -math.expm1(-age)
            kept = min(income, max(0.0, self._NEVER_FADES - self._balance))
            income = kept + (income - kept) * lost / age
            self._balance -= max(0.0, self._balance - self._NEVER_FADES) * lost
        self._balance += income
        return self._balance

    def try_spend(self, now: float, started_at: float, attempt: int) -> float | None:
        """Pay for the retry after `attempt`. Return the price, or None if it cannot be paid."""
        if self.balance(now) + EPSILON >= 1 + self._RESERVED * (attempt > 1):
            price = 1
        else:
            if now - self._short_at > self._SHORTAGE_ENDS_AFTER:
                self._short_since = now
            self._short_at = now
            free = self._FREE_RETRIES + (now - started_at) / self._FREE_EVERY
            if started_at > self._short_since or attempt > free:
                return None
            price = 0
        self._balance -= price
        self.retries += 1
        return price

    def refund(self, now: float, price: float) -> None:
        self._balance += price
        self.retries -= 1


class Allowance:
    """A share of the calls in a window, and a number of retries on top."""

    __slots__ = ("calls", "ratio", "reserve", "retries", "window")

    def __init__(self, ratio: float, reserve: float, window: float) -> None:
        self.ratio, self.reserve, self.window = ratio, reserve, window
        self.restart()

    def restart(self) -> None:
        self.calls, self.retries = RollingSum(self.window), RollingSum(self.window)

    def counts(self, now: float) -> tuple[int, int]:
        return round(self.calls.add(now)), round(self.retries.add(now))

    def balance(self, now: float) -> float:
        return self.reserve + self.ratio * self.calls.add(now) - self.retries.add(now)

    def try_spend(self, now: float, started_at: float, attempt: int) -> float | None:
        if self.balance(now) + EPSILON < 1:
            return None
        self.retries.add(now, 1)
        return 1

    def refund(self, now: float, price: float) -> None:
        self.retries.take_back(now, price)
