"""The protocol that every guard follows.

A guard is entered, which gives a ticket or raises a `RejectedError`, and is later exited exactly
once with that ticket and a verdict. All state of a single call lives in its ticket.
"""

import math
from collections.abc import Coroutine
from enum import Enum, IntEnum, auto
from typing import Any, ClassVar, Protocol, TypeAlias

from .._args import UNSET, Duration, Unset, label, time_limit
from .._errors import GuardKind, MisuseError, RejectedError, is_signed_by, sign
from .._match import Matcher, matches
from .._runtime import Runtime, context, current_clock, read_clock
from .._runtime.cancellation import ASYNCIO, BLOCKING, TRIO
from .._runtime.clock import library
from .._runtime.context import Priority, Situation
from .._timing.hints import HintReader, is_throttling, read_hint, retry_after

Ticket: TypeAlias = Any  # never None
# What is left to do when a guard's state is on a server. Local guards finish at once.
Pending: TypeAlias = Coroutine[Any, Any, None] | None

MAX_RETRY_AFTER = 120
# Two timers that are set for one deadline fire within this many seconds of each other.
TIMER_ERROR = 0.002


class Verdict(Enum):
    """What a call showed about the dependency, in one guard's judgement.

    `NEUTRAL` means that it showed nothing, as when it was cancelled. `UNUSED` means that it never
    ran, and so should get back what it paid.
    """

    SUCCESS = auto()
    FAILURE = auto()
    NEUTRAL = auto()
    UNUSED = auto()


SUCCESS, FAILURE, NEUTRAL, UNUSED = Verdict


class Rules:
    """What guards take from their policy to judge a call. These are a lone guard's values."""

    on: Matcher = ()
    # What the policy and its limiters call throttling, beyond the statuses that always are.
    throttling: Matcher = ()
    throttled: Matcher = ()  # the policy's own part of that
    retry_after: HintReader | None = staticmethod(retry_after)


class Outcome:
    """How a call ended. It is read-only.

    Attributes:
        result: What it returned. `None` in a `with` block.
        error: What it raised. `None` if it returned, was cancelled or never ran.
    """

    result: object = None
    error: Exception | None = None
    _rules = Rules()
    _hint: float | Unset | None = UNSET

    @property
    def hint(self) -> float | None:
        """The seconds that the server asked us to wait, if it did."""
        if self._hint is UNSET:
            reader = self._rules.retry_after
            self._hint = None if self.error is None else read_hint(reader, self.error)
        return self._hint

    @property
    def is_retryable(self) -> bool:
        """Whether the policy's `on` accepts the error. Never true for a guard that is alone."""
        return self.error is not None and matches(self._rules.on, self.error)

    @property
    def is_throttling(self) -> bool:
        """Whether the error means "slow down"."""
        tests = (is_throttling, *self._rules.throttling)
        return self.error is not None and matches(tests, self.error)


class InnerOutcome(Outcome):
    """An outcome as bide's own guards see it."""

    # Whether a deadline or `total_timeout` ended the call, and after how many seconds if known.
    is_cut_short = False
    elapsed = 0.0
    # The seconds that the call had spent before this try, in queues and earlier attempts.
    spent_before = 0.0
    # The kinds of guard that judged it a failure.
    failed_at: tuple[GuardKind, ...] = ()
    # A guard's `exit` may change these. The share of an unset `attempts` that the failure uses:
    weight = 1.0
    # Whether it concerns one target only, and another is ready: the retry then goes at once.
    fails_over = False

    def __init__(self, caller: "InnerCaller", error: Exception | None = None) -> None:
        self.caller, self.rules, self.error = caller, caller.rules, error
        self._rules = caller.rules

    def replace_hint(self, hint: float | None) -> None:
        self._hint = hint


class Caller(Protocol):
    """The call that asks to enter a guard.

    Attributes:
        is_async: False in blocking code, where nothing but `sleep` may be awaited.
    """

    is_async: bool

    @property
    def priority(self) -> Priority:
        """What `bide.priority` set."""

    @property
    def notes(self) -> dict[object, Any]:
        """Where a guard can remember things between the attempts of one call."""

    def now(self) -> float:
        """The time on bide's clock, which is virtual under `bide.testing`."""

    def time_left(self) -> float:
        """How long the call may still wait, in seconds. `math.inf` if it has no limit."""

    async def sleep(self, seconds: float) -> None:
        """Wait, in async and in blocking code."""


class InnerCaller:
    """A caller as bide's own guards see it. As it is, it stands for any user of a lone guard."""

    rules = Rules()
    number = 1  # of the attempt
    may_wait = True  # not a hedge's copy, for one
    may_retry = False
    route: Any = None  # what an adapter knows of where the call goes, such as its credential

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.is_async = runtime, runtime.is_async

    @property
    def situation(self) -> Situation:
        return context.situation()

    @property
    def priority(self) -> Priority:
        return context.situation().priority

    @property
    def notes(self) -> dict[object, Any]:
        return {}

    @property
    def max_retry_after(self) -> float:
        """The longest that it will wait because a server said so."""
        batch = self.situation.batch
        return MAX_RETRY_AFTER if batch is None else max(MAX_RETRY_AFTER, batch.max_wait)

    def waited_for(self, guard: "InnerGuard") -> float:
        """The seconds that this call's earlier waits at `guard` took."""
        return float(self.notes.get((guard, "waited"), 0.0))

    def now(self) -> float:
        return read_clock()

    def time_left(self) -> float:
        if not self.may_wait:
            return 0.0
        limit = context.limit_for(self.is_async)
        return math.inf if limit is None else limit.time_left()

    async def sleep(self, seconds: float) -> None:
        clock = current_clock()
        await self.runtime.sleep_until(clock, clock() + seconds)


BLOCKING_CALLER = InnerCaller(BLOCKING)
ASYNCIO_CALLER, TRIO_CALLER = InnerCaller(ASYNCIO), InnerCaller(TRIO)
# For a call that succeeded, was cancelled or never ran, if no guard reads its result.
NO_OUTCOME = InnerOutcome(BLOCKING_CALLER)


def async_caller() -> InnerCaller:
    return TRIO_CALLER if library.name == "trio" else ASYNCIO_CALLER


class Activity(IntEnum):
    """What would be lost if a guard were thrown away."""

    AT_REST = 0
    REMEMBERS = 1
    IN_USE = 2


class InnerGuard:
    """What a public guard holds, and what policies and shells talk to.

    The first five methods are those of the public `Guard`, which documents them.
    """

    kind: ClassVar[GuardKind]
    rejected_error: ClassVar[type[RejectedError]] = RejectedError
    # Whether entering and exiting may go to a server, and so have to be awaited.
    is_remote = False
    # Whether it admits nobody in a cancelled scope, and makes a tight loop yield now and then.
    is_checkpoint = True
    # Whether `exit` does anything after a success, and whether it then reads the result.
    hears_success = True
    reads_result = False
    # Whether `exit` reads its ticket. If not, a `with` block need not keep it, and passes None.
    reads_ticket = True
    # If set, a `period.Pass`: a ticket that anyone may take without asking while it has some spare.
    free_ticket: Ticket | None = None
    # The errors that it was told to react to.
    on: Matcher | None = None
    max_waiters = math.inf

    def __init__(self, name: str | None, max_wait: Duration | None) -> None:
        self.name = label(name)
        self.max_wait = time_limit("max_wait", max_wait)

    def try_enter(self, caller: InnerCaller) -> Ticket | None:
        return None

    async def enter(self, caller: InnerCaller) -> Ticket:
        """May raise `OutOfTime`, as well as a rejection."""
        raise NotImplementedError

    def judge(self, outcome: InnerOutcome) -> Verdict:
        """Asked only about a call that raised."""
        return NEUTRAL

    def exit(self, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> Pending:
        raise NotImplementedError

    def ready_in(self, caller: InnerCaller) -> float:
        """Infinity if it would refuse `caller` however long that waited."""
        return 0.0

    def wait_left(self, caller: InnerCaller, waited: float) -> float:
        """How much longer `caller` may queue here, having done so for `waited` seconds."""
        return self.max_wait - waited

    def parts(self, caller: InnerCaller) -> tuple["InnerGuard", ...]:
        """The guards to enter in place of this one, at one instant, for a caller with a `route`."""
        return (self,)

    async def answered(self, ticket: Ticket) -> Ticket:
        """Hear that a call got its answer but goes on, as a stream. Return its ticket from now."""
        return ticket

    def observe(self, ticket: Ticket, reply: object, caller: InnerCaller) -> None:
        """Hear what `attempt.observe` was given."""

    def owns(self, rejection: RejectedError) -> bool:
        return is_signed_by(rejection, self)

    def rejection(self, wait: float) -> RejectedError:
        return sign(self.rejected_error(self.name, wait if 0 < wait < math.inf else None), self)

    def activity(self) -> Activity:
        return Activity.AT_REST

    def gauges(self) -> dict[str, Any]:
        """Its present figures, as `_telemetry.metrics` names them. It must not change the clock."""
        return {}

    def after_fork(self) -> None:
        """Forget callers: the other threads do not exist in the child."""

    def describe(self) -> str:
        """The settings and state, for `repr`."""
        raise NotImplementedError


class InnerBreaker(InnerGuard):
    """A policy checks its breaker before the other guards, and takes the permit after them."""

    kind = "breaker"
    is_checkpoint = False

    def is_passable(self) -> bool:
        """Whether `check` is sure to pass at once. No I/O."""
        raise NotImplementedError

    async def check(self, caller: InnerCaller) -> None:
        """Like `enter`, but take nothing."""
        raise NotImplementedError

    async def permit(self, caller: InnerCaller) -> Ticket | None:
        """Admit a caller that passed `check`, ahead of the queue. None if it must check again."""
        raise NotImplementedError


def judge(guard: InnerGuard, outcome: InnerOutcome) -> Verdict:
    """A rejection further in, or a mistake in calling bide, says nothing about the dependency."""
    if outcome.error is None or matches((RejectedError, MisuseError), outcome.error):
        return NEUTRAL
    return guard.judge(outcome)
