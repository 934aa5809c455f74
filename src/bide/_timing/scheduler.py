"""The one decision: may the next try start, and when? No I/O and no clock: it is given `now`.

The rules, in order:

1. Stop when the attempts or the backoff schedule are used up.
2. Wait for the longest of the backoff, the server's hint, and each guard's known wait.
3. Stop rather than retry before a hint, or wait longer for a guard than its `max_wait`.
4. Stop rather than begin a wait that cannot end before the deadline.
"""

import math
from collections.abc import Iterable
from typing import Literal, TypeAlias

from .._args import Duration, duration
from .._errors import GuardKind
from .backoff import default_rng

Cause: TypeAlias = Literal["backoff", "hint", "budget"] | GuardKind
Reason: TypeAlias = (
    Literal["attempts", "backoff", "total_timeout", "deadline", "max_retry_after", "budget"]
    | Literal["exhausted", "stop"]
    | GuardKind
)
# A guard's kind, the seconds for which it is known to admit nobody, and its `max_wait`.
KnownWait: TypeAlias = tuple[GuardKind, float, float]

MOST_HINT_JITTER = 10.0
# The mean wait of a retry that the budget could not pay for.
_DEFERRAL = 1.0
# A guard that is late by less than this is late only through rounding.
_ROUNDING = 1e-9


class Scheduler:
    """The schedule of one series of tries."""

    __slots__ = ("_attempts", "_backoff", "_delays", "deadline", "max_hint")

    def __init__(
        self,
        backoff: Iterable[Duration],
        attempts: float,
        deadline: float,
        max_hint: float = math.inf,
    ) -> None:
        self._backoff = backoff
        self._delays = iter(backoff)
        self._attempts = attempts
        self.deadline = deadline
        self.max_hint = max_hint

    def rewind(self) -> None:
        """Start the backoff again from its first delay."""
        self._delays = iter(self._backoff)

    def deferral(self, now: float) -> float:
        """How long a retry waits that the budget could not pay for."""
        return min(_DEFERRAL * (0.5 + self._random()), (self.deadline - now) / 2)

    def _random(self) -> float:
        return (getattr(self._backoff, "rng", None) or default_rng).random()

    def decide(
        self,
        now: float,
        tries: float,
        hint: float | None = None,
        known_waits: Iterable[KnownWait] = (),
        *,
        spread_hint: bool = True,
        skip_backoff: bool = False,
    ) -> tuple[float, Cause] | Reason:
        """After `tries` tries, return the wait and what set its length, or the reason to stop."""
        if tries >= self._attempts:
            return "attempts"
        try:
            delay = 0.0 if skip_backoff else next(self._delays)
        except StopIteration:
            return "backoff"
        if type(delay) is not float or not 0 <= delay < math.inf:
            delay = duration("each delay of backoff", delay)
        cause: Cause = "backoff"
        time_left = self.deadline - now

        if hint is not None:
            if hint > self.max_hint:
                return "max_retry_after"
            if spread_hint:
                # Callers that got the same hint must not all come back at the same instant.
                room = max(0.0, min(hint, MOST_HINT_JITTER, (time_left - hint) / 2))
                hint += room * self._random()
            if hint > delay:
                delay, cause = hint, "hint"

        own_delay = delay
        for kind, wait, max_wait in known_waits:
            if wait - own_delay > max_wait + _ROUNDING or wait == math.inf:
                return kind
            if wait > delay:
                delay, cause = wait, kind

        return "total_timeout" if delay >= time_left else (delay, cause)
