"""Joins a pool's choice to the local guards of the target that it chose. Under the lock."""

import math
from collections.abc import Hashable
from typing import Any

from ..._runtime import EPSILON
from ..gate import Debit
from ..machine import Machine
from ..protocol import InnerCaller, InnerGuard, Ticket
from .balancer import Balancer, History, Pick
from .tier import Member

Tiers = tuple[tuple[Hashable, ...], ...]

# How often to look at a guard that is held up by calls from outside the pool.
RECHECK_INTERVAL = 0.1


class Lease:
    """One attempt's use of a target, and its tickets at that target's guards."""

    __slots__ = ("began", "guards", "history", "pick", "target", "tickets")

    def __init__(self, pick: Pick, history: History, guards: list[InnerGuard]) -> None:
        self.pick, self.history, self.guards = pick, history, guards
        self.target = pick.member.target
        self.tickets: dict[InnerGuard, Ticket] = {}
        self.began = 0.0


class Claim(float):
    """A cost of 1 that carries its caller through the queue, and the choice back."""

    caller: InnerCaller
    history: History
    patient_until: float
    lease: Lease


class PoolMachine(Machine):
    def __init__(self) -> None:
        self.tiers: Tiers = ()
        self.guards: dict[Hashable, tuple[InnerGuard, ...]] = {}
        self.restart()

    def __getstate__(self) -> dict[str, Any]:
        return {"tiers": self.tiers, "guards": self.guards}  # its queue restarts a copy

    def restart(self) -> None:
        self.balancer = Balancer()
        self.balancer.update(0, self.tiers)
        self.in_flight = 0
        self._recheck_at = math.inf

    def _guards_of(self, member: Member, caller: InnerCaller) -> list[InnerGuard]:
        guards = self.guards[member.target]
        if caller.route is None:
            return list(guards)
        return [part for guard in guards for part in guard.parts(caller)]

    def _delay_at(self, guard: InnerGuard, caller: InnerCaller) -> float:
        if not isinstance(guard, Debit):
            return guard.ready_in(caller)
        queue = guard.gate.queue
        return math.inf if queue.line else queue.machine.delay(queue.now(), guard.cost)

    def delay(self, now: float, cost: Any) -> float:
        claim: Claim = cost
        balancer, caller = self.balancer, claim.caller
        while pick := balancer.choose(now, claim.history, claim.patient_until):
            guards = self._guards_of(pick.member, caller)
            delay = max([self._delay_at(guard, caller) for guard in guards], default=0.0)
            if not delay:
                claim.lease = Lease(pick, claim.history, guards)
                return 0.0
            if delay == math.inf and not pick.member.health.in_flight:
                delay = RECHECK_INTERVAL
            balancer.keep_busy(now, pick.member, now + max(delay, 1e-6))
        self._recheck_at = balancer.next_change(now, claim.history)
        if claim.patient_until - now > EPSILON:
            self._recheck_at = min(self._recheck_at, claim.patient_until)
        return math.inf if balancer.is_waiting_for_a_slot() else self._recheck_at - now

    def recheck_in(self, now: float) -> float:
        return max(0.0, self._recheck_at - now)

    def debit(self, now: float, cost: Any) -> Lease:
        lease: Lease = cost.lease
        for guard in lease.guards:
            if isinstance(guard, Debit):
                queue = guard.gate.queue
                lease.tickets[guard] = guard.admitted(queue.machine.debit(queue.now(), guard.cost))
        lease.began = now
        self.in_flight += 1
        self.balancer.begin(now, lease.pick, lease.history)
        if len(lease.tickets) < len(lease.guards):
            # One caller at a time asks a server, or every waiter would ask it for the same token.
            self.balancer.keep_busy(now, lease.pick.member, math.inf)
        return lease

    def available(self, now: float) -> float:
        return sum(len(tier.rotation) for tier in self.balancer.tiers)

    def forecast(self, now: float, cost: float, ahead: float) -> float:
        return self.balancer.ready_in(now, History())

    def refusal(self, now: float, caller: InnerCaller) -> float | None:
        """A caller is turned away if it would be by each target that is not down."""
        least = None
        for tier in self.balancer.tiers:
            if tier.rotation:
                return None
            for member in tier.busy:
                if (seconds := self._refusal_by(now, member, caller)) is None:
                    return None
                least = seconds if least is None else min(least, seconds)
        return least

    def _refusal_by(self, now: float, member: Member, caller: InnerCaller) -> float | None:
        if member.hinted_until - now > caller.max_retry_after + EPSILON:
            return member.hinted_until - now
        for guard in self._guards_of(member, caller):
            if isinstance(guard, Debit):
                queue = guard.gate.queue
                if (seconds := queue.machine.refusal(queue.now(), caller)) is not None:
                    return seconds
        return None
