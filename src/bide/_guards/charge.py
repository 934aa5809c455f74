"""One weighted call at a limiter, whose cost can be corrected afterwards."""

from typing import Any

from .._args import number
from .._errors import RejectedError
from .._runtime.lock import LOCK
from .gate import Debit
from .protocol import (
    SUCCESS,
    UNUSED,
    Activity,
    InnerCaller,
    InnerGuard,
    InnerOutcome,
    Pending,
    Ticket,
    Verdict,
)
from .shells import OwnGuard, Shell


class InnerCharge(InnerGuard):
    """Passes the protocol on to a local or shared limiter, with a cost.

    The limiter's `try_enter`, `enter` and `ready_in` take the cost as a second argument. Its
    tickets are lists, and it has a `settle(ticket, actual)`.
    """

    kind = "limiter"

    def __init__(self, limiter: Any, cost: float) -> None:
        # Made for every call, so it skips the checks of `InnerGuard.__init__`.
        self.limiter, self.cost = limiter, cost
        self.name, self.on, self.is_remote = limiter.name, limiter.on, limiter.is_remote
        self.max_wait, self.max_waiters = limiter.max_wait, limiter.max_waiters
        self._unsettled: Ticket | None = None
        self._earlier: Ticket | None = None  # the latest again, if this attempt is never made

    def settle(self, actual: float) -> Any:
        actual = number("actual", actual)
        with LOCK:
            ticket, self._unsettled = self._unsettled, None
        if ticket is None:
            raise RuntimeError("nothing to settle: call settle() once, after the call is admitted")
        ticket.append("settled")
        return self.limiter.settle(ticket, actual)

    def admitted(self, ticket: Ticket | None) -> Ticket | None:
        if ticket is not None:
            self._earlier, self._unsettled = self._unsettled, ticket
        return ticket

    def try_enter(self, caller: InnerCaller) -> Ticket | None:
        return self.admitted(self.limiter.try_enter(caller, self.cost))

    async def enter(self, caller: InnerCaller) -> Ticket:
        return self.admitted(await self.limiter.enter(caller, self.cost))

    def judge(self, outcome: InnerOutcome) -> Verdict:
        verdict: Verdict = self.limiter.judge(outcome)
        return verdict

    def exit(self, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> Pending:
        if verdict is SUCCESS and "settled" not in ticket:
            self._unsettled = ticket  # a hedge may have been admitted since
        elif verdict is UNUSED and self._unsettled is ticket:
            self._unsettled = self._earlier
        pending: Pending = self.limiter.exit(ticket, verdict, outcome)
        return pending

    def ready_in(self, caller: InnerCaller) -> float:
        return float(self.limiter.ready_in(caller, self.cost))

    def wait_left(self, caller: InnerCaller, waited: float) -> float:
        return float(self.limiter.wait_left(caller, waited))

    def observe(self, ticket: Ticket, reply: object, caller: InnerCaller) -> None:
        self.limiter.observe(ticket, reply, caller)

    def owns(self, rejection: RejectedError) -> bool:
        return bool(self.limiter.owns(rejection))

    def activity(self) -> Activity:
        return Activity(self.limiter.activity())

    def describe(self) -> str:
        return f"{self.cost:g}"


class LocalCharge(InnerCharge, Debit):
    def __init__(self, gate: Any, cost: float) -> None:
        super().__init__(gate, cost)
        self.gate = gate


class Charge(OwnGuard[InnerCharge]):
    """A guard for one weighted call, from a limiter's `take(cost)`. Each attempt pays `cost`."""

    def __init__(self, limiter: Shell[Any], inner: InnerCharge) -> None:
        super().__init__(inner, is_listed=False)
        self._limiter = limiter  # kept alive, so that a `Keyed` knows that it is in use

    def settle(self, actual: float) -> Any:
        """Refund or charge the difference to the real cost of the successful or latest attempt."""
        return self._inner.settle(actual)

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        return f"<Charge{name}: {self._inner.cost:g} of {self._limiter!r}>"
