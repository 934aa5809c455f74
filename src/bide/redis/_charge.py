"""One weighted call at a shared bucket."""

from typing import TYPE_CHECKING, Any

from .._args import number
from .._errors import RateLimitedError
from .._guards.base import (
    SUCCESS,
    UNUSED,
    Activity,
    Context,
    LimiterGuard,
    Pending,
    Ticket,
    Verdict,
)
from .._lock import LOCK
from .._runtime import Runtime

if TYPE_CHECKING:
    from ._bucket import TokenBucket


class Charge(LimiterGuard):
    """A guard for one weighted call, from a shared bucket's `take(cost)`."""

    _rejected_error = RateLimitedError
    _is_remote = True

    def __init__(self, limiter: "TokenBucket", cost: float) -> None:
        # Made for every call, so it skips the checks and the registry of `Guard.__init__`.
        self._limiter, self._cost = limiter, cost
        self._unsettled: Ticket | None = None
        self._earlier: Ticket | None = None  # the latest again, if this attempt is never made
        self._blocks = {}
        self.name, self._on, self._max_wait = limiter.name, limiter._on, limiter._max_wait

    def settle(self, actual: float) -> Any:
        """Refund or charge the difference to the real cost of the successful or latest attempt."""
        actual = number("actual", actual)
        with LOCK:
            ticket, self._unsettled = self._unsettled, None
        if ticket is None:
            raise RuntimeError("nothing to settle: call settle() once, after the call is admitted")
        ticket.is_settled = True
        return self._limiter._settle(ticket, actual)

    def _try_enter(self, runtime: Runtime) -> None:
        self._limiter._try_enter(runtime)

    async def _enter(self, runtime: Runtime, patience: float) -> Ticket:
        ticket = await self._limiter._enter(runtime, patience, self._cost)
        self._earlier, self._unsettled = self._unsettled, ticket
        return ticket

    def _judge(self, error: Exception, context: Context) -> Verdict:
        return self._limiter._judge(error, context)

    def _exit(self, ticket: Ticket, verdict: Verdict) -> Pending:
        if verdict is SUCCESS and not ticket.is_settled:
            self._unsettled = ticket  # a hedge may have been admitted since
        elif verdict is UNUSED and self._unsettled is ticket:
            self._unsettled = self._earlier
        return self._limiter._exit(ticket, verdict)

    def _ready_in(self) -> float:
        return self._limiter._ready_in(self._cost)

    def _activity(self) -> Activity:
        return self._limiter._activity()

    def _describe(self) -> str:
        return f"{self._cost:g} of {self._limiter!r}"
