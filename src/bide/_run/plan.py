"""A policy's checked settings."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from .._args import UNSET, Duration, Unset
from .._guards.protocol import Rules
from .._guards.shells import Shell
from .._match import Matcher
from .._runtime.stopping import Stop
from .._timing.backoff import DEFAULT_BACKOFF
from ..events import RetryScheduled
from .admission import Lineup
from .budget import RetryBudget
from .hedge import Hedge
from .operation import ORDINARY, Operation

DEFAULT_ATTEMPTS = 5


class Plan(Rules):
    """Filled in by `retrying()`, and never changed. A limit that is off holds infinity.

    Policies are often made for one call, so an instance holds only the arguments that were given.
    """

    attempts: float | Unset = UNSET
    backoff: Iterable[Duration] = DEFAULT_BACKOFF
    attempt_timeout = math.inf
    total_timeout = math.inf
    until: Callable[[Any], object] | None = None
    max_retry_after: float | Unset = UNSET
    breaker: Shell[Any] | None = None
    limiter: tuple[Shell[Any], ...] = ()
    bulkhead: Shell[Any] | None = None
    guards: tuple[Shell[Any], ...] = ()
    pool: Shell[Any] | None = None
    budget: RetryBudget | None = None
    hedge: Hedge | None = None
    stop: Stop | None = None
    retry_exhausted = True
    before_retry: Callable[[RetryScheduled], object] | None = None
    name: str | None = None

    # These follow from the arguments.
    lineup: Lineup | None = None
    is_timed = False
    is_plain = True  # whether a first attempt is only the call itself
    # What a kind of dependency adds, such as which of a database's errors prove a rollback.
    operation: Operation = ORDINARY

    def add_throttled(self, throttled: Matcher) -> None:
        self.throttled, self.throttling = throttled, (*self.throttling, *throttled)

    @property
    def most_attempts(self) -> float:
        return DEFAULT_ATTEMPTS if self.attempts is UNSET else self.attempts

    def shells(self) -> list[Shell[Any]]:
        """The public guards."""
        every = (self.breaker, self.bulkhead, *self.limiter, *self.guards, self.pool)
        return [each for each in every if each is not None]
