"""One weighted call at a limiter, whose cost can be corrected afterwards."""

from typing import Any

from .._args import number
from .._errors import RateLimitedError
from .._runtime import Runtime
from .._runtime.lock import LOCK
from .base import SUCCESS, UNUSED, Activity, Context, LimiterGuard, Pending, Ticket, Verdict


class BaseCharge(LimiterGuard):
    """Passes the protocol on to a local or shared limiter, with a cost."""

    _rejected_error = RateLimitedError

    def __init__(self, limiter: Any, cost: float) -> None:
        # Made for every call, so it skips the checks and the registry of `Guard.__init__`.
        self._limiter = limiter
        self._cost = cost
        self._unsettled: Ticket | None = None
        self._earlier: Ticket | None = None  # the latest again, if this attempt is never made
        self._blocks = {}
        self.name, self._on, self._max_wait = limiter.name, limiter._on, limiter._max_wait

    def _is_settled(self, ticket: Ticket) -> bool:
        raise NotImplementedError

    def _claim(self, actual: float) -> tuple[Ticket, float]:
        """Take the ticket that is to be settled, and check its real cost."""
        actual = number("actual", actual)
        with LOCK:
            ticket, self._unsettled = self._unsettled, None
        if ticket is None:
            raise RuntimeError("nothing to settle: call settle() once, after the call is admitted")
        return ticket, actual

    def _admitted(self, ticket: Ticket | None) -> Ticket | None:
        if ticket is not None:
            self._earlier, self._unsettled = self._unsettled, ticket
        return ticket

    def _try_enter(self, runtime: Runtime) -> Ticket | None:
        return self._admitted(self._limiter._try_enter(runtime, self._cost))

    async def _enter(self, runtime: Runtime, patience: float) -> Ticket:
        return self._admitted(await self._limiter._enter(runtime, patience, self._cost))

    def _judge(self, error: Exception, context: Context) -> Verdict:
        verdict: Verdict = self._limiter._judge(error, context)
        return verdict

    def _exit(self, ticket: Ticket, verdict: Verdict) -> Pending:
        if verdict is SUCCESS and not self._is_settled(ticket):
            self._unsettled = ticket  # a hedge may have been admitted since
        elif verdict is UNUSED and self._unsettled is ticket:
            self._unsettled = self._earlier
        pending: Pending = self._limiter._exit(ticket, verdict)
        return pending

    def _ready_in(self) -> float:
        return float(self._limiter._ready_in(self._cost))

    def _activity(self) -> Activity:
        return Activity(self._limiter._activity())

    def _describe(self) -> str:
        return f"{self._cost:g} of {self._limiter!r}"


class Charge(BaseCharge):
    """A guard for one weighted call, from a limiter's `take(cost)`. Each attempt pays `cost`."""

    def settle(self, actual: float) -> None:
        """Refund or charge the difference to the real cost of the successful or latest attempt."""
        ticket, actual = self._claim(actual)
        self._limiter._settle(ticket, actual)
        ticket.append("settled")

    def _is_settled(self, ticket: Ticket) -> bool:
        return "settled" in ticket
