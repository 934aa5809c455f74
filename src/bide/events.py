"""What `bide.subscribe` delivers. Events are frozen, and suit `match`."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from ._errors import GuardKind
from ._timing.scheduler import Cause, Reason

__all__ = [
    "BreakerState",
    "BreakerStateChanged",
    "Event",
    "FallbackUsed",
    "GaveUp",
    "HedgeStarted",
    "HedgeWon",
    "LimitChanged",
    "Rejected",
    "RetryScheduled",
    "SucceededAfterRetries",
    "TimedOut",
    "Waited",
]


class BreakerState(StrEnum):
    """The state of a circuit breaker."""

    CLOSED = "closed"
    OPEN = "open"
    HALF_OPEN = "half_open"


@dataclass(frozen=True)
class Event:
    """The base of all events. `name` is that of the policy or guard, if it has one."""

    name: str | None


@dataclass(frozen=True)
class RetryScheduled(Event):
    """Attempt number `attempt` failed, and the next starts in `delay` seconds.

    `cause` is what set the delay: `"backoff"`, the server's `"hint"`, or the known wait at the
    `"breaker"` or `"limiter"`. `error` is a `TryAgain` if `until` refused the result.
    """

    attempt: int
    delay: float
    cause: Cause
    error: Exception


@dataclass(frozen=True)
class GaveUp(Event):
    """A policy stopped retrying, `elapsed` seconds into the call, and raises `error`.

    `reason` is what ran out (`"attempts"`, `"backoff"`, `"total_timeout"`, `"budget"`), the guard
    that refused a retry (`"breaker"`, `"limiter"`, `"bulkhead"`), `"max_retry_after"`, or
    `"exhausted"` if an inner policy had already given up.
    """

    attempts: int
    elapsed: float
    reason: Reason
    error: Exception


@dataclass(frozen=True)
class SucceededAfterRetries(Event):
    """A call succeeded, though not at its first attempt."""

    attempts: int
    elapsed: float


@dataclass(frozen=True)
class TimedOut(Event):
    """A policy's `limit`, which is `seconds` long, cut short attempt number `attempt`."""

    attempt: int
    limit: Literal["attempt_timeout", "total_timeout"]
    seconds: float


@dataclass(frozen=True)
class BreakerStateChanged(Event):
    """A breaker changed state. `open_for` is set when it opens, unless it was forced open."""

    old: BreakerState
    new: BreakerState
    open_for: float | None


@dataclass(frozen=True)
class Rejected(Event):
    """A guard refused a call."""

    guard: GuardKind
    retry_after: float | None


@dataclass(frozen=True)
class Waited(Event):
    """A guard admitted a call that had queued for `seconds`."""

    guard: GuardKind
    seconds: float


@dataclass(frozen=True)
class LimitChanged(Event):
    """A limiter's rate per second, or a bulkhead's limit, changed. Unlimited is `math.inf`."""

    guard: GuardKind
    old: float
    new: float


@dataclass(frozen=True)
class HedgeStarted(Event):
    """Extra copy number `copy`, from 1, of a slow attempt started."""

    copy: int


@dataclass(frozen=True)
class HedgeWon(Event):
    """Extra copy number `copy` succeeded first."""

    copy: int


@dataclass(frozen=True)
class FallbackUsed(Event):
    """The function `name` raised `error`, and its fallback supplies the result."""

    error: Exception
