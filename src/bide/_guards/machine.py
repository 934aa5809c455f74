"""A local guard's arithmetic: no I/O, no lock and no clock. A `Gate` supplies the rest."""

import math
from collections.abc import Collection
from typing import Any

from .protocol import InnerCaller, InnerOutcome, Ticket, Verdict


class Machine:
    """Every method runs under the lock. The first five are the ones that each kind must write."""

    def delay(self, now: float, cost: float) -> float:
        """Seconds until `cost` can be debited: 0 if now, infinity if it depends on another call."""
        raise NotImplementedError

    def debit(self, now: float, cost: float) -> Ticket:
        """Admit a call. `delay` has just returned 0."""
        raise NotImplementedError

    def available(self, now: float) -> float:
        """About how much could be debited now."""
        raise NotImplementedError

    def record(self, now: float, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> None:
        """Hear how an admitted call ended."""
        raise NotImplementedError

    def restart(self) -> None:
        """Forget all state that refers to a time, as the clock has changed."""
        raise NotImplementedError

    def try_debit(self, now: float, cost: float) -> Ticket | None:
        return None if self.delay(now, cost) else self.debit(now, cost)

    def forecast(self, now: float, cost: float, ahead: float) -> float:
        """The least that a caller must wait behind `ahead` of queued cost."""
        delay = self.delay(now, cost)
        return 0.0 if delay == math.inf else delay

    def refusal(self, now: float, caller: InnerCaller) -> float | None:
        """If `caller` is turned away however patient it is, the seconds to tell it."""
        return None

    def recovery(self, cost: float) -> float:
        """About how long it would set a waiter back to let someone else take `cost`."""
        return 0.0

    def recheck_in(self, now: float) -> float:
        """When to look again, without being woken, during an infinite `delay`."""
        return math.inf

    def holders(self) -> Collection[Any]:
        """The tickets of which one must be exited to end an infinite `delay`, if that is known.

        Each has a `thread`, which is that of its event loop or 0.
        """
        return []

    def contested_for(self, now: float) -> float:
        """For how much longer a recent refusal suggests that the server has nothing to spare."""
        return 0.0

    def stalled_for(self, now: float) -> float:
        """For how long nothing at all has got through. 0 if calls do."""
        return 0.0

    # Kept up to date by the queue: whether anybody is waiting, and whether for this machine.
    has_waiters = is_awaited = False
    waiters = 0
    first_attempts = 0  # among the waiters
    # The calls that are admitted and not yet exited, if it counts them.
    in_flight = 0
