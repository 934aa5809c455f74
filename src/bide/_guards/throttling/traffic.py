"""A limiter's recent calls in the order they were sent, and which of them were refused.

Replies come in another order: a refusal takes milliseconds where a success may take a minute. So
a call counts as admitted by the server until it is known to have been refused.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..quotas.meters import Call
    from ..quotas.quota import Quota

_KEPT_SECONDS = 4.0
_FEWEST_KEPT, _MOST_KEPT = 64, 4096
# No question looks at more calls than this, apart from the rates.
_SAMPLE = 200


class Sent:
    """One call. `number` counts the limiter's calls from 1."""

    # Most calls need none of these, so they stay the class's until they are set.
    is_refused = False
    is_held = False  # a hold explains its refusal, so it says nothing about the pace
    attempt = 0  # its number among its call's attempts, once it is refused
    is_echo = False  # refused straight after the same call's last attempt, which is no news
    is_read = False  # its reply's headers
    debit: "tuple[Quota, Call] | None" = None  # at a quota that headers announced
    # Set if its reply says that a quota is spent. Called on a refusal, it gives the stall's age.
    spent: Callable[[], float] | None = None

    def __init__(self, at: float, cost: float, number: int) -> None:
        self.at = at
        self.cost = cost
        self.number = number


class Traffic:
    def __init__(self) -> None:
        self._calls: deque[Sent] = deque(maxlen=_MOST_KEPT)
        self.count = 0
        self.refusal_latency = 0.0

    def add(self, now: float, cost: float) -> Sent:
        self.count += 1
        calls, sent = self._calls, Sent(now, cost, self.count)
        calls.append(sent)
        while calls[0].at < now - _KEPT_SECONDS and len(calls) > _FEWEST_KEPT:
            calls.popleft()
        return sent

    def mark_refused(self, now: float, sent: Sent, attempt: int) -> None:
        sent.is_refused, sent.attempt = True, attempt
        before = self.back_from(sent.number - 1, sent.number - 2)
        sent.is_echo = any(0 < call.attempt == attempt - 1 for call in before)
        self.refusal_latency = max(now - sent.at, 0.8 * self.refusal_latency)

    def verdict_time(self) -> float:
        """The seconds after which a call that has not been refused will hardly be."""
        return 2 * self.refusal_latency + 0.02

    def back_from(self, number: int, after: int) -> list[Sent]:
        """The calls from `number` backwards, as far as the one that followed call `after`."""
        skipped = self.count - number
        length = max(0, min(_SAMPLE, number - after))
        return list(itertools.islice(reversed(self._calls), skipped, skipped + length))

    def run_of(self, sent: Sent, after: int) -> list[Sent]:
        """The unbroken run of refusals that `sent` is in, latest first. Empty if it is too old."""
        calls, last = self._calls, sent.number
        if last < calls[0].number:
            return []
        end = min(self.count, last + _SAMPLE // 2)
        while last < end and calls[last - self.count].is_refused:
            last += 1
        return list(itertools.takewhile(lambda call: call.is_refused, self.back_from(last, after)))

    def refused_share(self, calls: list[Sent]) -> float:
        """The share of `calls` that was refused outside a hold. A few calls show little."""
        verdicts = [call.is_refused for call in calls if not (call.is_held or call.is_echo)]
        return sum(verdicts) / (len(verdicts) + 3)

    def age(self, now: float) -> float:
        """The seconds since the oldest call that is kept. A full log counts as old."""
        return now - self._calls[0].at if len(self._calls) < _MOST_KEPT else _KEPT_SECONDS

    def is_first_burst(self, now: float) -> bool:
        return self.age(now) < 1

    def sending_rate(self, now: float) -> float:
        """The cost sent per second, over the last second or all that is kept, whichever is more."""
        calls = self._calls
        span = max(now - calls[0].at, 1.0 if len(calls) < _MOST_KEPT else 0.01)
        last_second = sum(call.cost for call in calls if call.at > now - 1)
        return max(last_second, sum(call.cost for call in calls) / span)

    def latest_rate(self, now: float) -> float:
        """The cost sent per second over the last few calls, which follows a changing rate."""
        latest = self.back_from(self.count, self.count - 30)
        return sum(call.cost for call in latest) / max(now - latest[-1].at, 1e-3)

    def admitted_rate(self, now: float) -> float:
        """The cost per second that was not refused of late."""
        recent = self.back_from(self.count, self.count - 20)
        span = max(1.0, now - recent[-1].at)
        return self.admitted_between(now - span, math.inf) / span

    def admitted_between(self, start: float, end: float) -> float:
        return sum(c.cost for c in self._calls if start <= c.at < end and not c.is_refused)
