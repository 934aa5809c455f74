"""Estimates of what is left of one count, between replies that come late and out of order.

A reply gives the count as it was when its call arrived. So a meter subtracts the calls that the
count cannot include yet, each at its weight. The weight is how far the count falls for each of our
calls: 1 for a lone client, about 4 for one of four that share the quota, and the mean size of a
call for a quota of tokens.

A server's counts may also lag. So a meter of calls keeps a tally of its own, and obeys the lower.
"""

import math

from .readings import Reading

# Calls that are sent within this many seconds may reach the server in any order.
OVERTAKING = 0.1
# The weight follows about this many of the latest calls.
_WEIGHED_CALLS = 100
# A reset in whole seconds, read against a `Date` in whole seconds, may be this much too long.
_ROUNDING = 2.0
# After a reset, wait this long for a reply to tell the new count before assuming the whole limit.
_RESET_GRACE = 1.0
# When the tally is spent and the count is not, ask the server again after this long.
_LONGEST_LAG = 2.0
# The share of a bucket that is kept for other clients' calls and for calls of unknown size. It is
# the same for all clients, or the one that keeps least would take everything.
_RESERVE = 0.03
_SHARED_WEIGHT = 1.5


class Call:
    """One call at a quota. `number` counts the quota's calls from 1; 0 if it was not debited."""

    __slots__ = ("at", "number")

    def __init__(self, at: float, number: int) -> None:
        self.at = at
        self.number = number


class Weight:
    def __init__(self, guess: float) -> None:
        self.per_call = self._fall = guess
        self._calls = 1.0
        self._number = 0  # of the call whose count was taken last

    def restart(self, call: Call) -> None:
        self._number = call.number

    def add(self, fall: float, call: Call) -> None:
        """The count that `call` was given is `fall` below the last one."""
        if self._number and call.number:
            calls = max(0, call.number - self._number)
            kept = math.exp(-calls / _WEIGHED_CALLS)
            self._fall = self._fall * kept + fall
            self._calls = self._calls * kept + calls
            if calls:
                self.per_call = max(1.0, self._fall / self._calls)
        self._number = max(self._number, call.number)


class WindowMeter:
    """A count that only falls until its reset, so the lowest one of a window is the latest."""

    def __init__(self, reading: Reading) -> None:
        self.limit = reading.limit
        self._weight = Weight(1)
        self._length = reading.reset  # of a window, as far as resets have shown
        self._began_at = self._ends_at = self._sent_at = -math.inf
        self._left = 0.0
        self._is_guess = True  # no reply has told of this window yet
        self._tally = 0.0  # our own calls in this window
        self._may_have_free_calls = True  # such as GitHub's 304s, which only the tally counts
        self._checked_at = math.inf  # when a call went past the tally, to see if it was right

    def delay(self, now: float, unseen: int) -> float:
        if now >= self._ends_at:
            self._roll_over(now)
        until_reset = self._ends_at - now
        weight = 1.5 * self._weight.per_call - 0.5  # with a margin on other clients' calls
        if self._is_guess:
            # A reset need not bring the whole limit back: a sliding window's frees one call.
            if self._tally < max(1.0, self._left):
                return 0.0
            if self._tally * weight < self.limit:
                return min(max(0.0, self._began_at + _RESET_GRACE - now), until_reset)
        elif self._left - unseen * weight >= 1:
            if self._tally < self.limit:
                return 0.0
            if self._may_have_free_calls and not unseen:
                return min(max(0.0, self._sent_at + _LONGEST_LAG - now), until_reset)
        return until_reset

    def debit(self, now: float) -> None:
        if self._tally >= self.limit:
            self._checked_at = now
        self._sent_at = now
        self._tally += 1

    def refund(self) -> None:
        self._tally = max(0.0, self._tally - 1)

    def read(self, now: float, call: Call, reading: Reading, unseen: int) -> None:
        if call.at < self._began_at:
            return
        self._tally += not call.number
        self._length = max(self._length, reading.reset)
        ends_by = now + reading.reset
        if self._is_guess or call.at + reading.reset - _ROUNDING > self._ends_at:
            if not self._is_guess:
                self._began_at, self._tally = call.at - OVERTAKING, unseen + 1
            self._left, self._ends_at, self._is_guess = reading.remaining, ends_by, False
            self._weight.restart(call)
            return
        if reading.remaining < self._left:
            self._weight.add(self._left - reading.remaining, call)
            self._left = reading.remaining
        self._ends_at = min(self._ends_at, ends_by)
        if call.at >= self._checked_at:
            self._checked_at, self._tally = math.inf, self.limit - reading.remaining
            self._may_have_free_calls = reading.remaining > 0

    def _roll_over(self, now: float) -> None:
        self._began_at = now - (now - self._ends_at) % self._length
        self._ends_at = self._began_at + self._length
        self._is_guess, self._tally, self._checked_at = True, 0.0, math.inf


class BucketMeter:
    """A count that refills steadily, so the call that was sent last has the latest."""

    def __init__(self, reading: Reading) -> None:
        self.limit = reading.limit
        self._counts_calls = reading.counts_calls
        self._weight = Weight(1 if reading.counts_calls else reading.limit / 100)
        # The refill per second, and the most that it can be. A reset will show them.
        self._rate, self._highest_rate = reading.limit / 60, reading.limit
        self._deepest = 0.0  # the greatest deficit that the rate was read from
        self._reported, self._reported_at = reading.remaining, -math.inf
        self._level = self._tally = reading.limit  # as of `_filled_at`
        self._filled_at = -math.inf
        self._needs_reserve = not reading.counts_calls
        self._too_little = 0.0  # the greatest count at which a call was refused

    def delay(self, now: float, unseen: int) -> float:
        self._refill(now)
        needed = 1 + self._rate * OVERTAKING
        if self._needs_reserve:
            reserve = _RESERVE * self.limit + self._weight.per_call / 2
            needed += max(reserve, 1.5 * self._too_little)
        level = min(self._level, self._tally) if self._counts_calls else self._level
        return max(0.0, min(needed, self.limit) - level) / self._rate

    def debit(self, now: float) -> None:
        self._refill(now)
        self._level -= self._weight.per_call
        self._tally -= 1

    def refund(self) -> None:
        self._level += self._weight.per_call
        self._tally += 1

    def read(self, now: float, call: Call, reading: Reading, unseen: int) -> None:
        self._refill(now)
        self._tally -= not call.number
        deficit, reset = self.limit - reading.remaining, reading.reset
        # Counts and resets are rounded, which matters least to the greatest deficit.
        if reset and deficit > self._deepest:
            self._rate, self._deepest = deficit / reset, deficit
            self._highest_rate = deficit / max(reset - _ROUNDING * (reset % 1 == 0), reset / 10)
        since = call.at - self._reported_at
        if since < -OVERTAKING:
            return
        expected = min(self.limit, self._reported + self._rate * since)
        if since > OVERTAKING or reading.remaining < expected:
            self._weight.add(expected - reading.remaining, call)
            self._reported, self._reported_at = reading.remaining, call.at
            self._needs_reserve |= self._weight.per_call > _SHARED_WEIGHT
        level = self._reported + self._rate * (now - self._reported_at)
        self._level = min(self.limit, level - self._weight.per_call * unseen)

    def refused(self, reading: Reading) -> None:
        if reading.is_spent():
            self._too_little = max(self._too_little, reading.remaining)
        self._needs_reserve = True

    def _refill(self, now: float) -> None:
        elapsed, self._filled_at = now - self._filled_at, now
        self._level = min(self.limit, self._level + self._rate * elapsed)
        self._tally = min(self.limit, self._tally + self._highest_rate * elapsed)
