"""The two ways in which a retry budget keeps its books. No I/O, no lock and no clock."""

import math
from typing import NamedTuple

from .._runtime import EPSILON
from .._timing.rolling import RollingSum

SUCCESS_EARNS, RETRY_EARNS = 0.5, 2.1


class Grant(NamedTuple):
    """A retry that the budget allows."""

    price: float
    is_deferred: bool = False  # whether it must wait longer than its backoff


PAID, FREE, DEFERRED = Grant(1), Grant(0), Grant(0, is_deferred=True)


class Shortage:
    """A spell in which the balance keeps running out, and the retries that are made all the same.

    A burst of calls fails before any of its retries can earn. So the calls that are under way when
    the shortage begins keep their retries.

    A batch's worker that was refused a retry would only send its next job, and lose that too. So a
    later call's retry is deferred. That makes a service's calls pile up, but not a batch's. Retries
    are refused once the callers have shown that they are no batch.
    """

    __slots__ = ("_is_quiet", "_most_callers", "_since", "latest")

    ENDS_AFTER = 30.0
    _PILE_UP = 2
    # So few callers are a batch only if each call follows the last within these seconds.
    _FEW, _PROMPT = 2, 0.25
    # A call that may go on for ever keeps this many retries, and then one in so many seconds.
    _FREE_RETRIES, _FREE_EVERY = 9, 2.0

    def __init__(self, now: float, callers: int) -> None:
        self._since = self.latest = now
        self._is_quiet = callers <= self._FEW
        self._most_callers = self._PILE_UP * callers + 1  # 0 once they are known to be no batch

    def grant(self, now: float, started_at: float, attempt: int, callers: int) -> Grant | None:
        self.latest = now
        if callers > self._most_callers:
            self._most_callers = 0
        if attempt > self._FREE_RETRIES + (now - started_at) / self._FREE_EVERY:
            return None
        if started_at <= self._since:
            return FREE
        return DEFERRED if self._most_callers else None

    def rested(self, seconds: float) -> None:
        """Hear that no call was in progress for so long."""
        if seconds > self._PROMPT and self._is_quiet:
            self._most_callers = 0


class Earnings:
    """Retries that successes have paid for.

    A retry that succeeds earns more than it cost, so retries pay for themselves while about half
    of them succeed. Savings fade, or a long calm would pay for a long storm.
    """

    __slots__ = (
        "_balance",
        "_banked",
        "_idle_since",
        "_shortage",
        "_updated_at",
        "calls",
        "earned",
        "ended",
        "retries",
        "review_at",
    )

    _OPENING_BALANCE = 10.0
    _NEVER_FADES, _FADES_IN = 25.0, 20.0
    # Kept for first retries, which are likelier to succeed than those of a request that is bad.
    _RESERVED = 4
    # Every so many calls the balance is brought up to date, so that savings fade from about when
    # they were earned.
    _REVIEW_EVERY = 1024

    def __init__(self) -> None:
        self.calls = self.ended = self.retries = 0  # the first two are added to without a lock
        self.earned = self._banked = 0.0  # and so is `earned`
        self.review_at = 1  # the count of calls at which `review` is due
        self._balance = self._OPENING_BALANCE
        self.restart()

    def restart(self) -> None:
        """Forget all times, as the clock has changed."""
        self._updated_at: float | None = None
        self._shortage: Shortage | None = None
        self._idle_since = math.inf

    def review(self, now: float) -> None:
        """Hear of a call that has just begun."""
        self.balance(now)
        if self._shortage is not None:
            self._shortage.rested(now - self._idle_since)
        self._idle_since, self.review_at = math.inf, self.calls + self._REVIEW_EVERY

    def end_troubled_call(self, now: float) -> None:
        """Hear of the end of a call whose first attempt did not succeed."""
        self.ended += 1
        if self._shortage is not None and self.ended >= self.calls:
            self._idle_since, self.review_at = now, self.calls + 1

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

    def try_spend(self, now: float, started_at: float, attempt: int) -> Grant | None:
        """Pay for the retry after `attempt`, or return None if it may not be made."""
        if self.balance(now) + EPSILON >= 1 + self._RESERVED * (attempt > 1):
            grant: Grant | None = PAID
        else:
            callers = max(1, self.calls - self.ended)
            if self._shortage is None or now - self._shortage.latest > Shortage.ENDS_AFTER:
                self._shortage = Shortage(now, callers)
            grant = self._shortage.grant(now, started_at, attempt, callers)
        if grant is not None:
            self._balance -= grant.price
            self.retries += 1
        return grant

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

    def try_spend(self, now: float, started_at: float, attempt: int) -> Grant | None:
        if self.balance(now) + EPSILON < 1:
            return None
        self.retries.add(now, 1)
        return PAID

    def refund(self, now: float, price: float) -> None:
        self.retries.take_back(now, price)
