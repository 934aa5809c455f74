"""Joins a pool's choice to the local guards of the target that it chose. Under the lock."""

import math
from collections.abc import Collection, Hashable, Iterable
from typing import Any

from ..._runtime import EPSILON
from ..gate import Debit
from ..machine import Machine
from ..protocol import InnerCaller, InnerGuard, Ticket
from .balancer import Balancer
from .history import History, Pick
from .tier import Member

Tiers = tuple[tuple[Hashable, ...], ...]

# How often to look at a guard that is held up by calls from outside the pool.
RECHECK_INTERVAL = 0.1


class Guards:
    """One target's limiters and bulkhead. `every` has the local ones first."""

    def __init__(self, guards: Collection[InnerGuard]) -> None:
        self.local = [each for each in guards if isinstance(each, Debit) and not each.is_remote]
        self.remote = [each for each in guards if each not in self.local]
        self.every = (*self.local, *self.remote)


class Lease:
    """One attempt's use of a target, and its tickets at the first so many of its guards."""

    __slots__ = ("began", "guards", "history", "is_answered", "pick", "target", "tickets")

    def __init__(self, pick: Pick, history: History, began: float) -> None:
        self.pick, self.history, self.began = pick, history, began
        self.target = pick[0].target
        self.guards: tuple[InnerGuard, ...] = pick[0].guards.every
        self.tickets: list[Ticket] = []
        self.is_answered = False

    def held(self) -> Iterable[tuple[InnerGuard, Ticket]]:
        return zip(self.guards, self.tickets, strict=False)


class Claim(float):
    """A cost of 1 that carries its caller through the queue, and the choice back."""

    __slots__ = ("caller", "history", "patient_until", "pick")

    caller: InnerCaller
    history: History
    patient_until: float
    pick: Pick


class PoolMachine(Machine):
    def __init__(self) -> None:
        self.tiers: Tiers = ()
        self._guards: dict[Hashable, Guards] = {}
        self.restart()

    def __getstate__(self) -> dict[str, Any]:
        return {"tiers": self.tiers, "_guards": self._guards}  # its queue restarts a copy

    def restart(self) -> None:
        self.balancer = Balancer()
        self.update(0, self.tiers, self._guards)
        self.in_flight = 0
        self._recheck_at = math.inf

    def update(self, now: float, tiers: Tiers, guards: dict[Hashable, Guards]) -> None:
        self.tiers, self._guards = tiers, guards
        self.balancer.update(now, tiers)
        for target, member in self.balancer.members.items():
            member.guards = guards[target]

    def _delay_at(self, member: Member, caller: InnerCaller) -> float:
        guards: Guards = member.guards
        longest = 0.0
        for guard in guards.local:
            queue = guard.gate.queue
            machine, now = queue.machine, queue.now()
            machine.has_waiters = self.has_waiters or bool(queue.lanes)
            delay = RECHECK_INTERVAL if queue.line else machine.delay(now, guard.cost)
            if (
                delay == math.inf
            ):  # until a call ends, which the pool hears of only if it is its own
                delay = machine.recheck_in(now) if member.health.in_flight else RECHECK_INTERVAL
            if delay > longest:
                longest = delay
        for remote in guards.remote:
            longest = max(longest, remote.ready_in(caller))
        return longest

    def delay(self, now: float, cost: Any) -> float:
        claim: Claim = cost
        balancer = self.balancer
        while pick := balancer.choose(now, claim.history, claim.patient_until):
            if not (delay := self._delay_at(pick[0], claim.caller)):
                claim.pick = pick
                return 0.0
            balancer.keep_busy(now, pick[0], now + max(delay, 1e-6))
        self._recheck_at = balancer.next_change(now, claim.history)
        if claim.patient_until - now > EPSILON:
            self._recheck_at = min(self._recheck_at, claim.patient_until)
        return math.inf if balancer.is_waiting_for_a_slot() else self._recheck_at - now

    def recheck_in(self, now: float) -> float:
        return max(0.0, self._recheck_at - now)

    def debit(self, now: float, cost: Any) -> Lease:
        lease, member = Lease(cost.pick, cost.history, now), cost.pick[0]
        for guard in member.guards.local:
            queue = guard.gate.queue
            lease.tickets.append(guard.admitted(queue.machine.debit(queue.now(), guard.cost)))
        self.in_flight += 1
        self.balancer.begin(now, lease.pick, lease.history)
        if member.guards.remote:
            # One caller at a time asks a server, or every waiter would ask it for the same token.
            self.balancer.keep_busy(now, member, math.inf)
        return lease

    def available(self, now: float) -> float:
        return sum(len(tier.rotation) for tier in self.balancer.tiers)

    def forecast(self, now: float, cost: float, ahead: float) -> float:
        return self.balancer.ready_in(now, History())

    def holders(self) -> Collection[Any]:
        held = [
            [slot for guard in guards.local for slot in guard.gate.machine.holders()]
            for guards in self._guards.values()
        ]
        return [slot for slots in held for slot in slots] if all(held) else ()

    def in_use(self) -> Iterable[Member]:
        """The members that a waiter may get: those that are not down, if there are any."""
        tiers = self.balancer.tiers
        if not any(tier.up for tier in tiers):
            return self.balancer.members.values()
        return (
            member for tier in tiers for group in (tier.rotation, tier.busy) for member in group
        )

    def refusal(self, now: float, caller: InnerCaller) -> float | None:
        """A caller is turned away if it would be by each target."""
        least = math.inf
        for member in self.in_use():
            if (seconds := self._refusal_by(now, member, caller)) is None:
                return None
            least = min(least, seconds)
        return least

    def _refusal_by(self, now: float, member: Member, caller: InnerCaller) -> float | None:
        if member.busy_until - now <= EPSILON:
            return None
        is_long = member.hinted_until - now > caller.max_retry_after + EPSILON
        if is_long and member.paused_until > now:
            return member.hinted_until - now
        for guard in member.guards.local:
            queue = guard.gate.queue
            if (seconds := queue.machine.refusal(queue.now(), caller)) is not None:
                return float(seconds)
        return None
