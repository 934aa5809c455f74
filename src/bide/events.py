"""What `bide.subscribe` delivers. Events are frozen, and suit `match`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from ._errors import GuardKind
from ._timing.scheduler import Cause, Reason

__all__ = [
    "BreakerState",
    "BreakerStateChanged",
    "DelayScheduled",
    "Event",
    "FallbackUsed",
    "GaveUp",
    "HedgeStarted",
    "HedgeWon",
    "LimitChanged",
    "LimiterPaused",
    "LimiterResumed",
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

    `cause` is what set the delay: `"backoff"`, the server's `"hint"`, a `"budget"` that could not
    pay, or the known wait at the `"breaker"` or `"limiter"`. If `until` refused a result, `error`
    is a `TryAgain` and `result` is that result. `args` and `kwargs` are those of a decorated or
    called function.
    """

    attempt: int
    delay: float
    cause: Cause
    error: Exception
    # Not in the repr, since they may hold secrets.
    result: Any = field(default=None, repr=False, compare=False)
    args: tuple[Any, ...] = field(default=(), repr=False, compare=False)
    kwargs: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True)
class DelayScheduled(Event):
    """A `delays()` loop finished step number `step`, and sleeps for `delay` seconds."""

    step: int
    delay: float
    cause: Cause


@dataclass(frozen=True)
class GaveUp(Event):
    """A policy stopped retrying, `elapsed` seconds into the call, and raises `error`.

    `reason` is what ran out (`"attempts"`, `"backoff"`, `"total_timeout"`, `"deadline"`,
    `"budget"`), the kind of guard that refused a retry, `"max_retry_after"`, `"stop"`, or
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
    limit: Literal["attempt_timeout", "total_timeout", "deadline"]
    seconds: float


@dataclass(frozen=True)
class BreakerStateChanged(Event):
    """A breaker changed state. `open_for` is set when it opens, unless it was forced open.

    `reason` says which rule opened it.
    """

    old: BreakerState
    new: BreakerState
    open_for: float | None
    reason: str | None = field(default=None, compare=False)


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
    """A limiter's rate per second, or a limit on concurrency, changed. Unlimited is `math.inf`."""

    guard: GuardKind
    old: float
    new: float


@dataclass(frozen=True)
class LimiterPaused(Event):
    """An adaptive limiter holds its callers, for `seconds` if it knows how long.

    `reason` is `"spent"` after a run of refusals, or `"quota"` if the headers say so.
    """

    reason: Literal["spent", "quota"]
    seconds: float | None


@dataclass(frozen=True)
class LimiterResumed(Event):
    """Calls get through again, after a pause of `paused_for` seconds."""

    paused_for: float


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
